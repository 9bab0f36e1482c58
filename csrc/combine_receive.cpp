// Where each row lies follows from this rank's own ids. Only a loan's offsets come from a peer, and they are checked.
#include "combine.h"

namespace deep_ep {

bool CombineStep::receive(int, int ticket, Word round, const CombineArgs& args) {
  const Word sequence = lane_.sequence_of(ticket);
  if (!lane_.await_messages(sequence, args.wait_stats)) return false;
  if (!borrow_rows(sequence, args)) return false;
  sums_.clear();
  counts_.assign(num_ranks_, 0);
  if (!(format_.by_pick ? plan_by_pick(sequence, args) : plan_by_rank(sequence, round, args))) {
    return peers_.fail(kCorrupt, rank_);
  }
  for (int peer = 0; peer < num_ranks_; ++peer) {
    if (!format_.by_pick && counts_[peer] != lane_.count(peer, sequence)) return peers_.fail(kCorrupt, peer);
  }
  write_outputs(args);
  if (!borrow_rows(sequence, args)) return false;  // a lender that has failed meanwhile may have changed its rows
  lane_.give_credit(sequence);
  return true;
}

bool CombineStep::borrow_rows(Word sequence, const CombineArgs& args) {
  if (!args.loan) return true;
  __atomic_thread_fence(__ATOMIC_ACQUIRE);  // rows are read before the second look at their lender
  borrowed_.assign(num_ranks_, nullptr);
  for (int peer = 0; peer < num_ranks_; ++peer) {
    const Loan* loan = lane_.loan_from(peer, sequence);
    if (loan && !(borrowed_[peer] = peers_.borrow(peer, *loan))) return false;
  }
  return true;
}

bool CombineStep::plan_by_pick(Word sequence, const CombineArgs& args) {
  find_return_rows(args.sent, args.num_tokens, return_rows_);
  if (args.loan) first_rows_ = return_rows_;
  returned_.resize(num_topk_);
  const Choice* choices = saved_choices(sequence, args);
  Word own_entry = find_entry(rank_, 0, args);
  for (Word token = 0; token < args.num_tokens; ++token) {
    const int32_t* ids = picks_of(args.sent, token);
    bool has_own = false;
    for (Word k = 0; k < num_topk_; ++k) {
      returned_[k] = nullptr;
      if (ids[k] < 0) continue;
      const int peer = owner_[ids[k]];
      const char* pick_rows = lane_.pick_rows(rank_, peer, sequence);
      const Word row = return_rows_[peer]++;
      returned_[k] = pick_rows + row * format_.record_bytes;
      if (args.loan && borrowed_[peer]) {
        const Word first = first_rows_[peer];
        const Word offset = reinterpret_cast<const Word*>(pick_rows + first * format_.record_bytes)[row - first];
        if (offset < 0 || offset > lane_.loan_from(peer, sequence)->num_bytes - format_.token_bytes) return false;
        returned_[k] = borrowed_[peer] + offset;
      }
      if (!skips_slot(peer, args)) continue;
      if (own_entry >= args.num_entries) return false;
      returned_[k] = row_of(entry_of(own_entry, args)[kPicksAt + k], args);
      has_own = true;
    }
    own_entry += has_own;
    for (Word k = 0; k < num_topk_; ++k) {
      const Choice choice = *choices++;
      if (choice.column == -1) continue;
      if (choice.column < 0 || choice.column >= num_topk_ || !returned_[choice.column]) return false;
      if (!peers_.is_masked(owner_[ids[choice.column]])) sums_.add(returned_[choice.column], choice.weight);
    }
    sums_.close(args.out + token * format_.token_bytes);
  }
  return true;
}

// A token's sum starts with the biases, and goes on through its ranks in order.
bool CombineStep::plan_by_rank(Word sequence, Word round, const CombineArgs& args) {
  const Word begin = round * args.round_tokens, end = std::min(begin + args.round_tokens, args.num_tokens);
  const Word first_own_entry = find_entry(rank_, begin, args);
  for (Word token = begin; token < end; ++token) {
    const int32_t* ids = picks_of(args.sent, token);
    ranks_.clear();
    for (Word k = 0; k < num_topk_; ++k) {
      if (ids[k] < 0 || peers_.is_masked(owner_[ids[k]])) continue;
      ranks_.push_back(format_.by_host ? peers_.way(owner_[ids[k]]).via : owner_[ids[k]]);
    }
    std::sort(ranks_.begin(), ranks_.end());
    ranks_.erase(std::unique(ranks_.begin(), ranks_.end()), ranks_.end());

    for (const char* bias : args.biases) {
      if (bias) sums_.add(bias + token * format_.token_bytes, 1);
    }
    if (returns_weights()) std::fill_n(args.out_weights + token * num_topk_, num_topk_, 0.0f);
    for (const int peer : ranks_) {
      const Word index = counts_[peer]++;
      const char* record = lane_.part(rank_, peer, sequence) + index * format_.record_bytes;
      const char* row = skips_slot(peer, args) ? row_of(first_own_entry + index, args) : record;
      if (!row) return false;
      sums_.add(row, 1);
      if (!returns_weights()) continue;
      const float* weights = weights_in(record);
      for (Word k = 0; k < num_topk_; ++k) args.out_weights[token * num_topk_ + k] += weights[k];
    }
    sums_.close(args.out + token * format_.token_bytes);
  }
  return true;
}

void CombineStep::write_outputs(const CombineArgs& args) const {
  const Fingerprint& kind = format_.fingerprint;
  const TypedRowKernels& typed = rows_.of[kind.dtype];
  const bool bypass_cache = args.num_tokens * format_.token_bytes > kStreamBytes;
  parallel_for(sums_.outs.size(), sums_.rows.size() * format_.token_bytes, args.max_workers, [&](Word from, Word to) {
    std::vector<char> decoded(kind.use_logfmt ? num_topk_ * format_.token_bytes : 0);
    std::vector<const char*> decoded_rows(kind.use_logfmt ? num_topk_ : 0);
    for (Word i = from; i < to; ++i) {
      const Word first = sums_.ends[i], size = sums_.ends[i + 1] - first;
      const char* const* rows = sums_.rows.data() + first;
      if (kind.use_logfmt) {
        for (Word j = 0; j < size; ++j) {
          char* row = &decoded[j * format_.token_bytes];
          typed.decode_logfmt(rows[j], reinterpret_cast<const float*>(rows[j] + format_.extras_offset), kind.hidden,
                              row);
          decoded_rows[j] = row;
        }
        rows = decoded_rows.data();
      }
      typed.sum(sums_.outs[i], rows, sums_.weights.data() + first, size, kind.hidden, bypass_cache);
    }
  });
}

}  // namespace deep_ep
