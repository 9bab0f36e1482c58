// What the dispatch and combine steps share.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "rows.h"
#include "signals.h"

namespace deep_ep {

// Past this many bytes a call's output would only push its inputs out of the cache. Messages never bypass it,
// as they are read at once.
constexpr Word kStreamBytes = 4 << 20;

// Calls `body(begin, end)` on equal shares of [0, size), using a thread for each share that is worth waking one.
template <class Body>
void parallel_for(Word size, Word num_bytes, Word max_threads, const Body& body) {
  constexpr Word kBytesPerThread = 256 << 10;
  const int num_threads = std::min({max_threads, size, num_bytes / kBytesPerThread});
  if (num_threads <= 1) {
    body(0, size);
    return finish_streams();
  }
#pragma omp parallel num_threads(num_threads)
  {
    const Word thread = omp_get_thread_num(), team = omp_get_num_threads();
    body(size * thread / team, size * (thread + 1) / team);
    finish_streams();
  }
}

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

inline Word read_id(const void* ids, Word id_bytes, Word index) {
  return id_bytes == 8 ? static_cast<const int64_t*>(ids)[index] : static_cast<const int32_t*>(ids)[index];
}

inline float as_float(int32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// A route marks the second pick of one expert with `-2 - row`. This turns a row into that mark, and back.
inline Word flip_repeat(Word row) { return -2 - row; }

inline Word sequence_of_route(const int32_t* sent) {
  Word sequence;
  std::memcpy(&sequence, sent, sizeof sequence);
  return sequence;
}

// One kind of call on one lane. The caller's lock keeps a step's scratch vectors to one call at a time.
class Step {
 protected:
  Step(const Peers& peers, const LaneLayout& layout, const RowKernels& rows, const RouteFormat& route)
      : peers_(peers),
        lane_(peers, layout),
        rows_(rows),
        route_(route),
        rank_(peers.rank()),
        num_ranks_(peers.size()),
        num_topk_(route.num_topk) {
    const Word each = route.num_experts / num_ranks_, extra = route.num_experts % num_ranks_;
    for (int rank = 0; rank < num_ranks_; ++rank) {
      first_expert_.push_back(owner_.size());
      owner_.insert(owner_.end(), each + (rank < extra), rank);
    }
    first_expert_.push_back(owner_.size());
  }

  // The ids of a token of this rank. Its weights follow them.
  template <class Int>
  Int* picks_of(Int* sent, Word token) const {
    return sent + route_.tokens_at + 2 * num_topk_ * token;
  }

  // Where the rows that each rank returns by pick begin: ranks in order, and within a rank, picks in order.
  void find_return_rows(const int32_t* sent, Word num_tokens, std::vector<int32_t>& first) const {
    first.assign(num_ranks_ + 1, 0);
    for (Word token = 0; token < num_tokens; ++token) {
      const int32_t* ids = picks_of(sent, token);
      for (Word k = 0; k < num_topk_; ++k) {
        if (ids[k] >= 0) ++first[owner_[ids[k]] + 1];
      }
    }
    for (int rank = 0; rank < num_ranks_; ++rank) first[rank + 1] += first[rank];
  }

  const Peers& peers_;
  const Lane lane_;
  const RowKernels& rows_;
  const RouteFormat route_;
  const int rank_, num_ranks_;
  const Word num_topk_;
  std::vector<int32_t> owner_, first_expert_;
};

}  // namespace deep_ep
