#include "combine.h"

namespace deep_ep {
namespace {

// Writes the payloads of records. memcpy uses string moves only for long rows, so short ones are joined first.
class RecordWriter {
 public:
  explicit RecordWriter(const CombineFormat& format)
      : row_bytes_(format.token_bytes), joins_(format.record_bytes == row_bytes_ && 4 * row_bytes_ < kRunBytes) {}
  ~RecordWriter() { flush(); }

  void write(char* record, const char* row) {
    if (!joins_) return write_message(record, row, row_bytes_);
    if (size_ && (record != start_ + size_ || size_ + row_bytes_ > kRunBytes)) flush();
    if (!size_) start_ = record;
    std::memcpy(run_ + size_, row, row_bytes_);
    size_ += row_bytes_;
  }

 private:
  void flush() {
    if (size_) write_message(start_, run_, size_);
    size_ = 0;
  }

  static constexpr Word kRunBytes = 16 << 10;
  const Word row_bytes_;
  const bool joins_;
  char* start_ = nullptr;
  Word size_ = 0;
  alignas(64) char run_[kRunBytes];
};

}  // namespace

bool CombineStep::send(int ticket, Word round, const CombineArgs& args) {
  if (route_.rows == kPadded && !match_picks(args)) return false;
  const Word sequence = lane_.next_sequence();
  if ((args.loan && !lane_.offer(sequence, *args.loan)) || !lane_.await_credit(sequence)) return false;

  // The caller may change its ids and weights before a hook sums the rows.
  if (format_.by_pick) std::copy(choices_.begin(), choices_.end(), saved_choices(sequence, args));
  sums_.clear();
  counts_.assign(num_ranks_, 0);
  for (int i = 1; i <= num_ranks_; ++i) {
    const int peer = (rank_ + i) % num_ranks_;
    if (peers_.is_masked(peer)) continue;
    const bool lends = args.loan && lane_.loan_from(peer, sequence);
    if (!(lends ? lend_rows(peer, sequence, args) : plan_message(peer, sequence, round, args)))
      return peers_.fail(kCorrupt, peer);
  }
  write_messages(returns_copies(), args);
  post(sequence, ticket, format_.by_host ? kDirect : kEveryone, args);
  return true;
}

void CombineStep::post(Word sequence, int ticket, Audience audience, const CombineArgs& args) const {
  const Terms terms{sequence_of_route(args.sent), args.round_tokens, format_.fingerprint};
  lane_.post(sequence, ticket, counts_.data(), extents_.data(), terms, audience);
}

// Holds the combine's ids against the dispatch's. By pick, a token may drop its picks or reorder them. If the weights
// went out with the dispatch, it is too late to change either.
bool CombineStep::match_picks(const CombineArgs& args) {
  choices_.resize(args.num_tokens * num_topk_);
  for (Word token = 0; token < args.num_tokens; ++token) {
    const int32_t* ids = picks_of(args.sent, token);
    for (Word k = 0, at = token * num_topk_; k < num_topk_; ++k, ++at) {
      const Word id = read_id(args.topk_idx, args.id_bytes, at);
      Word column = k;
      if (!format_.by_pick) {
        if (id != ids[k] || (id >= 0 && std::memcmp(ids + num_topk_ + k, args.topk_weights + at, 4))) {
          return peers_.fail(kWeightChanged, token, k);
        }
      } else if (id == -1) {
        column = -1;
      } else if (id != ids[k] && (column = std::find(ids, ids + num_topk_, id) - ids) == num_topk_) {
        return peers_.fail(kNotDispatched, token, id);
      }
      choices_[at] = {static_cast<int32_t>(column), args.topk_weights[at]};
    }
  }
  return true;
}

bool CombineStep::plan_message(int peer, Word sequence, Word round, const CombineArgs& args) {
  const Word begin = find_entry(peer, round * args.round_tokens, args);
  const Word count = counts_[peer] = find_entry(peer, (round + 1) * args.round_tokens, args) - begin;
  if (count < 0 || count > args.round_tokens) return false;
  const size_t first_sum = sums_.outs.size();
  char* const pick_rows = lane_.pick_rows(peer, rank_, sequence);
  char* records = lane_.part(peer, rank_, sequence);
  if (format_.by_host && peers_.way(peer).is_gathered) {
    int32_t* index = waiting_index(rank_, peer, sequence, args);
    std::fill_n(index, args.round_tokens, -1);
    for (Word i = 0; i < count; ++i) {
      const Word token = entry_of(begin + i, args)[kTokenAt] - round * args.round_tokens;
      if (token < 0 || token >= args.round_tokens) return false;
      index[token] = i;
    }
    records = waiting_records(index, args);
  }
  for (Word i = 0; i < count; ++i) {
    char* record = records + i * format_.record_bytes;
    if (!skips_slot(peer, args) && !plan_entry(begin + i, pick_rows, record, args)) return false;
    if (!returns_weights()) continue;
    const int32_t* rows = entry_of(begin + i, args) + kPicksAt;
    float* weights = weights_in(record);
    for (Word k = 0; k < num_topk_; ++k) {
      if (route_.rows == kByRank) {
        weights[k] = args.row_weights[(begin + i) * num_topk_ + k];
      } else {
        weights[k] = row_of(rows[k], args) ? args.row_weights[rows[k] < 0 ? flip_repeat(rows[k]) : rows[k]] : 0;
      }
    }
  }
  extents_[peer] = {lane_.part_offset(rank_), count * format_.record_bytes};
  if (format_.by_pick && first_sum < sums_.outs.size()) {
    const auto [low, high] = std::minmax_element(sums_.outs.begin() + first_sum, sums_.outs.end());
    extents_[peer] = {*low - lane_.slot(peer, sequence), *high - *low + format_.record_bytes};
  }
  return true;
}

// Where the peer expects its first row, it gets each row's offset in the loan.
bool CombineStep::lend_rows(int peer, Word sequence, const CombineArgs& args) {
  const Word begin = find_entry(peer, 0, args), end = find_entry(peer, args.round_tokens, args);
  const Word first = begin < end ? entry_of(begin, args)[kReturnRowAt] : 0;
  if (first < 0) return false;
  Word* offsets = reinterpret_cast<Word*>(lane_.pick_rows(peer, rank_, sequence) + first * format_.record_bytes);
  Word count = 0;
  for (Word index = begin; index < end; ++index) {
    const int32_t* rows = entry_of(index, args) + kPicksAt;
    for (Word k = 0; k < num_topk_; ++k) {
      if (rows[k] == -1) continue;
      const char* row = row_of(rows[k], args);
      if (!row || first + count >= args.round_tokens * num_topk_) return false;
      offsets[count++] = row - args.x;
    }
  }
  extents_[peer] = {first * format_.record_bytes, count * format_.record_bytes};  // what the peer will read
  return true;
}

// Lists what one received token sends back: each pick's row into `pick_rows`, or one row into `record`.
bool CombineStep::plan_entry(Word index, char* pick_rows, char* record, const CombineArgs& args) {
  if (route_.rows == kByRank) {
    if (index >= args.num_rows) return false;
    sums_.add(row_of(index, args), 1);
    sums_.close(record);
    return true;
  }
  const int32_t* entry = entry_of(index, args);
  const int32_t* rows = entry + kPicksAt;
  Word return_row = entry[kReturnRowAt];
  for (Word k = 0; k < num_topk_; ++k) {
    // An unweighted sum counts a repeated pick once, as its one row already stands for both.
    if (rows[k] == -1 || (rows[k] < 0 && route_.rows == kPacked)) continue;
    const char* row = row_of(rows[k], args);
    if (!row) return false;
    sums_.add(row, route_.rows == kPadded && !format_.by_pick ? as_float(rows[num_topk_ + k]) : 1);
    if (!format_.by_pick) continue;
    if (return_row < 0 || return_row >= args.round_tokens * num_topk_) return false;
    sums_.close(pick_rows + return_row++ * format_.record_bytes);
  }
  if (!format_.by_pick) sums_.close(record);
  return true;
}

void CombineStep::write_messages(bool are_copies, const CombineArgs& args) const {
  const Fingerprint& kind = format_.fingerprint;
  const TypedRowKernels& typed = rows_.of[kind.dtype];
  parallel_for(sums_.outs.size(), sums_.rows.size() * format_.token_bytes, args.max_workers, [&](Word from, Word to) {
    std::vector<char> total(are_copies ? 0 : format_.token_bytes);
    RecordWriter writer(format_);
    for (Word i = from; i < to; ++i) {
      const Word first = sums_.ends[i], size = sums_.ends[i + 1] - first;
      char* record = sums_.outs[i];
      if (!are_copies) {
        typed.sum(total.data(), sums_.rows.data() + first, sums_.weights.data() + first, size, kind.hidden, false);
      }
      const char* row = are_copies ? sums_.rows[first] : total.data();
      if (kind.use_logfmt) {
        typed.encode_logfmt(row, kind.hidden, record, reinterpret_cast<float*>(record + format_.extras_offset));
      } else {
        writer.write(record, row);
      }
    }
  });
}

}  // namespace deep_ep
