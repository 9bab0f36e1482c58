// Whatever is read from a message here is checked before it serves as an index.
#include "dispatch.h"

namespace deep_ep {
namespace {

// Collects copies of rows, and makes them several at a time. The last are made when it goes out of scope.
class RowCopier {
 public:
  RowCopier(const RowKernels& rows, Word row_bytes, bool bypass_cache)
      : rows_(rows), row_bytes_(row_bytes), bypass_cache_(bypass_cache) {}
  ~RowCopier() { flush(); }

  void copy(char* to, const char* from) {
    to_[size_] = to, from_[size_] = from;
    if (++size_ == kCopyRows) flush();
  }

 private:
  void flush() {
    if (size_) rows_.copy(to_, from_, size_, row_bytes_, bypass_cache_);
    size_ = 0;
  }

  const RowKernels& rows_;
  const Word row_bytes_;
  const bool bypass_cache_;
  char* to_[kCopyRows];
  const char* from_[kCopyRows];
  Word size_ = 0;
};

}  // namespace

bool DispatchStep::receive(int phases, int ticket, Word round, const DispatchArgs& args) {
  const Word sequence = lane_.sequence_of(ticket);
  if (!lane_.await_messages(sequence, args.wait_stats) || !lane_.await_holders(sequence, args.wait_stats)) return false;
  Word rows_needed = 0;
  if (route_.rows == kPadded || (phases & kPeek)) keep_headers(sequence, args);
  if (round == 0 && !read_headers(args, rows_needed)) return false;
  if (!(phases & kReceive)) return true;
  if (args.only_counts) return lane_.give_credit(sequence), true;
  if (rows_needed > args.num_rows) return peers_.fail(kTooManyRows, rows_needed, args.num_rows);
  const Word num_entries = args.sent[route_.rank_ends_at + num_ranks_ - 1];
  if (num_entries > args.num_entries) return peers_.fail(kTooManyRows, num_entries, args.num_entries);

  moves_.clear();
  for (int source = 0; source < num_ranks_; ++source) {
    if (!place_records(source, sequence, args)) return peers_.fail(kCorrupt, source);
  }
  copy_payloads(args);
  if (args.scale_stride) transpose_scales(args);
  lane_.give_credit(sequence);

  if (round == 0 && args.zero_padding) zero_gaps(args);
  if (round == 0 && args.expert_stats) {
    for (Word expert = 0; expert < route_.num_local_experts; ++expert) {
      args.expert_stats[expert] += args.sent[route_.expert_counts_at + expert];
    }
  }
  return true;
}

int32_t* DispatchStep::kept_header(int source, const DispatchArgs& args) {
  return (route_.rows == kPadded ? headers_.data() : args.sent + route_.headers_at) + source * header_words_;
}

// The headers fix every row's place. A rank that is masked later keeps its rows, also when the routing is repeated.
void DispatchStep::keep_headers(Word sequence, const DispatchArgs& args) {
  for (int source = 0; source < num_ranks_; ++source) {
    int32_t* header = kept_header(source, args);
    if (!peers_.is_masked(source)) {
      std::memcpy(header, header_in(rank_, source, sequence, args), 4 * header_words_);
    } else if (args.origin) {
      std::copy_n(args.origin + (header - args.sent), header_words_, header);
    } else {
      std::fill_n(header, header_words_, 0);
    }
  }
}

// Fills the route's counts, and points each source's cursors at its first rows.
bool DispatchStep::read_headers(const DispatchArgs& args, Word& num_rows) {
  const Word num_local = route_.num_local_experts;
  int32_t* const route = args.sent;
  int32_t* const counts = route + route_.expert_counts_at;
  std::fill_n(counts, num_local, 0);
  Word max_tokens = 0, num_entries = 0;
  for (int source = 0; source < num_ranks_; ++source) {
    const uint32_t* header = reinterpret_cast<uint32_t*>(kept_header(source, args));
    const uint32_t num_tokens = header[0], top = *std::max_element(header, header + header_words_);
    if (top > num_tokens || num_tokens > (route_.rows == kPadded ? args.round_tokens : INT32_MAX / num_ranks_)) {
      return peers_.fail(kCorrupt, source);
    }
    max_tokens = std::max<Word>(max_tokens, num_tokens);
    route[route_.cursors_at + source * (num_local + 1) + num_local] = num_entries;
    route[route_.rank_ends_at + source] = num_entries += header[1 + rank_];
    for (Word expert = 0; expert < num_local; ++expert) counts[expert] += header[1 + num_ranks_ + expert];
    if (route_.rows == kPadded) continue;
    int32_t* sums = route + route_.matrix_at + source * num_ranks_;
    for (int peer = 0; peer < num_ranks_; ++peer)
      sums[peer] = header[1 + peer] + (source ? sums[peer - num_ranks_] : 0);
  }
  route[route_.max_tokens_at] = max_tokens;

  Word start = 0;
  for (Word expert = 0; expert < num_local; ++expert) {
    Word within = 0;
    for (int source = 0; source < num_ranks_; ++source) {
      const Word count = kept_header(source, args)[1 + num_ranks_ + expert];
      route[route_.cursors_at + source * (num_local + 1) + expert] = start + within;
      if (args.layout_range) args.layout_range[expert * num_ranks_ + source] = within << 32 | count;
      within += count;
    }
    const Word room = route_.rows == kPadded ? num_ranks_ * args.round_tokens : align(within, args.alignment);
    route[route_.expert_ends_at + expert] = start + (route_.rows == kByRank ? room : within);
    start += room;
  }
  num_rows = route_.rows == kByRank ? num_entries : start;
  return true;
}

// Makes an entry for each head from `source`, and notes in `moves_` where its payload goes.
bool DispatchStep::place_records(int source, Word sequence, const DispatchArgs& args) {
  const Word count = lane_.count(source, sequence);
  int32_t* cursors = args.sent + route_.cursors_at + source * (route_.num_local_experts + 1);
  int32_t& next_entry = cursors[route_.num_local_experts];
  const Word end = std::min<Word>(args.sent[route_.rank_ends_at + source], args.num_entries);
  if (count < 0 || count > args.round_tokens || count > end - next_entry) return false;

  char* const header = header_in(rank_, source, sequence, args);
  char* const holders_header = header_in(peers_.way(source).holder, source, sequence, args);
  for (Word i = 0; i < count; ++i) {
    const int32_t* head = head_of(header, i);
    Move move{nullptr, nullptr, next_entry++, 0};
    int32_t* entry = args.received + move.row * route_.entry_words;
    const Word token = entry[kTokenAt] = head[kTokenAt];
    entry[kReturnRowAt] = head[kReturnRowAt];
    if (format_.fingerprint.has_weights) {
      std::memcpy(entry + kPicksAt + num_topk_, head + kPicksAt + num_topk_, 4 * num_topk_);
    }
    if (skips_slot(source, args)) {
      if (token < 0 || token >= args.num_tokens) return false;
      move.payload = args.x + token * format_.token_bytes;
      move.scales = args.scales + token * format_.fingerprint.scale_bytes;
    } else {
      const Word body = head[format_.body_at];
      if (body < 0 || body >= args.round_tokens) return false;
      move.scales = body_of(holders_header, body);
      move.payload = move.scales + format_.payload_offset;
    }
    if (!place_picks(head, entry, cursors, move, args)) return false;
  }
  return true;
}

// `move.row` comes in as the entry's number, which is also its row when rows go by rank.
bool DispatchStep::place_picks(const int32_t* head, int32_t* entry, int32_t* cursors, Move move,
                               const DispatchArgs& args) {
  int32_t* rows = entry + kPicksAt;
  const int32_t* weights = rows + num_topk_;
  if (route_.rows == kByRank) {
    for (Word k = 0; k < num_topk_; ++k) {
      const int32_t expert = head[kPicksAt + k];
      if (expert < -1 || expert >= route_.num_local_experts) return false;
      const Word at = move.row * num_topk_ + k;
      rows[k] = expert < 0 ? -1 : move.row;
      if (args.recv_topk_idx) args.recv_topk_idx[at] = expert;
      if (args.recv_topk_weights) args.recv_topk_weights[at] = expert < 0 ? 0 : as_float(weights[k]);
    }
    moves_.push_back(move);
    return true;
  }
  const size_t first_move = moves_.size();
  for (Word k = 0; k < num_topk_; ++k) {
    rows[k] = -1;
    if ((move.expert = head[kPicksAt + k]) == -1) continue;
    if (move.expert < 0 || move.expert >= route_.num_local_experts) return false;
    const auto earlier = std::find_if(moves_.begin() + first_move, moves_.end(),
                                      [&](const Move& other) { return other.expert == move.expert; });
    if (earlier != moves_.end()) {
      rows[k] = flip_repeat(earlier->row);
      if (args.recv_topk_weights) args.recv_topk_weights[earlier->row] += as_float(weights[k]);
      continue;
    }
    rows[k] = move.row = cursors[move.expert]++;
    if (move.row < 0 || move.row >= args.num_rows) return false;
    if (args.src_info) args.src_info[move.row] = entry[kTokenAt];
    if (args.recv_topk_weights) args.recv_topk_weights[move.row] = as_float(weights[k]);
    moves_.push_back(move);
  }
  return true;
}

void DispatchStep::copy_payloads(const DispatchArgs& args) const {
  const Word row_bytes = format_.payload_bytes, scale_bytes = args.scale_stride ? 0 : format_.fingerprint.scale_bytes;
  const Word num_moves = moves_.size();
  const bool bypass_cache = (route_.rows == kPadded ? num_moves : args.num_rows) * row_bytes > kStreamBytes;
  parallel_for(num_moves, num_moves * row_bytes, args.max_workers, [&](Word from, Word to) {
    RowCopier copier(rows_, row_bytes, bypass_cache);
    for (Word i = from; i < to; ++i) {
      const Move& move = moves_[i];
      copier.copy(args.recv_x + move.row * row_bytes, move.payload);
      if (scale_bytes) std::memcpy(args.recv_scales + move.row * scale_bytes, move.scales, scale_bytes);
    }
  });
}

// Where the first scale of `row` goes, when scales are column-major.
char* DispatchStep::scales_of(Word row, const DispatchArgs& args) const {
  const Word expert = route_.rows == kPadded ? row / args.scale_stride : 0;
  return args.recv_scales + expert * args.scale_stride * (format_.fingerprint.scale_bytes - 4) + 4 * row;
}

// Each scale of a row is on a cache line of its own, and the lines compete for a few cache sets. So rows are sorted
// by expert, which makes neighbours of them, and each line is then filled at one go.
void DispatchStep::transpose_scales(const DispatchArgs& args) {
  tally_.assign(route_.num_local_experts + 2, 0);
  for (const Move& move : moves_) ++tally_[move.expert + 1];
  for (Word expert = 0; expert < route_.num_local_experts; ++expert) tally_[expert + 1] += tally_[expert];
  sorted_moves_.resize(moves_.size());
  for (const Move& move : moves_) sorted_moves_[tally_[move.expert]++] = move;

  const Word scale_bytes = format_.fingerprint.scale_bytes, stride = args.scale_stride;
  parallel_for(moves_.size(), moves_.size() * scale_bytes * 16, args.max_workers, [&](Word from, Word to) {
    for (Word size; from < to; from += size) {
      const Move* run = &sorted_moves_[from];
      for (size = 1; size < 16 && from + size < to; ++size) {
        if (run[size].row != run[0].row + size || run[size].expert != run[0].expert) break;
      }
      char* out = scales_of(run[0].row, args);
      for (Word at = 0; at < scale_bytes; at += 4) {
        for (Word i = 0; i < size; ++i) std::memcpy(out + at * stride + 4 * i, run[i].scales + at, 4);
      }
    }
  });
}

// Zeroes the rows between one expert's last and the next expert's first.
void DispatchStep::zero_gaps(const DispatchArgs& args) const {
  const Word scale_bytes = format_.fingerprint.scale_bytes;
  for (Word expert = 0; expert < route_.num_local_experts; ++expert) {
    const Word begin = args.sent[route_.expert_ends_at + expert], size = align(begin, args.alignment) - begin;
    if (size == 0) continue;
    std::memset(args.recv_x + begin * format_.payload_bytes, 0, size * format_.payload_bytes);
    if (args.recv_topk_weights) std::fill_n(args.recv_topk_weights + begin, size, 0.0f);
    if (args.scale_stride) {
      for (Word at = 0; at < scale_bytes; at += 4) {
        std::memset(scales_of(begin, args) + at * args.scale_stride, 0, 4 * size);
      }
    } else if (scale_bytes) {
      std::memset(args.recv_scales + begin * scale_bytes, 0, size * scale_bytes);
    }
  }
}

}  // namespace deep_ep
