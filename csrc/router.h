// From ids to ranks and counts.
#pragma once

#include <algorithm>
#include <vector>

#include "signals.h"

namespace deep_ep {

inline Word read_id(const void* ids, Word id_bytes, Word index) {
  return id_bytes == 8 ? static_cast<const int64_t*>(ids)[index] : static_cast<const int32_t*>(ids)[index];
}

// The caller's lock keeps the scratch vectors, here and in the steps, to one call at a time.
class Router {
 public:
  Router(const Peers& peers, const RouteFormat& route)
      : peers_(peers), route_(route), rank_(peers.rank()), num_ranks_(peers.size()), num_topk_(route.num_topk) {
    const Word each = route.num_experts / num_ranks_, extra = route.num_experts % num_ranks_;
    for (int rank = 0; rank < num_ranks_; ++rank) {
      first_expert_.push_back(owner_.size());
      owner_.insert(owner_.end(), each + (rank < extra), rank);
    }
    first_expert_.push_back(owner_.size());
  }

  // Checks the ids, and counts the tokens for each rank and expert. A token counts once, however often it picks one.
  bool count(const CountArgs& args) {
    std::fill_n(args.per_rank, num_ranks_, 0);
    std::fill_n(args.per_expert, route_.num_experts, 0);
    if (args.in_rank) std::fill_n(args.in_rank, args.num_tokens * num_ranks_, false);
    last_seen_.assign(num_ranks_ + route_.num_experts, -1);
    for (int32_t token = 0; token < args.num_tokens; ++token) {
      for (Word k = 0; k < num_topk_; ++k) {
        const Word id = read_id(args.topk_idx, args.id_bytes, token * num_topk_ + k);
        if (id == -1) continue;
        if (id < 0 || id >= route_.num_experts) return peers_.fail(kBadId, token, id, route_.num_experts);
        const int rank = owner_[id];
        args.per_rank[rank] += last_seen_[rank] != token;
        args.per_expert[id] += last_seen_[num_ranks_ + id] != token;
        last_seen_[rank] = last_seen_[num_ranks_ + id] = token;
        if (args.in_rank) args.in_rank[Word{token} * num_ranks_ + rank] = true;
      }
    }
    return true;
  }

 protected:
  // The ids of a token of this rank, in its route. Its weights follow them.
  template <class Int>
  Int* picks_of(Int* sent, Word token) const {
    return sent + route_.tokens_at + 2 * num_topk_ * token;
  }

  // Where the rows that each rank returns by pick begin: ranks in order, and within a rank, picks in order.
  void find_return_rows(const int32_t* sent, Word num_tokens, std::vector<int32_t>& first) const {
    first.assign(num_ranks_ + 1, 0);
    if (peers_.can_shrink()) return;  // each rank has rows of its own
    for (Word token = 0; token < num_tokens; ++token) {
      const int32_t* ids = picks_of(sent, token);
      for (Word k = 0; k < num_topk_; ++k) {
        if (ids[k] >= 0) ++first[owner_[ids[k]] + 1];
      }
    }
    for (int rank = 0; rank < num_ranks_; ++rank) first[rank + 1] += first[rank];
  }

  const Peers& peers_;
  const RouteFormat route_;
  const int rank_, num_ranks_;
  const Word num_topk_;
  std::vector<int32_t> owner_, first_expert_, last_seen_;
};

}  // namespace deep_ep
