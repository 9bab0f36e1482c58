// What the dispatch and combine steps share.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "router.h"
#include "rows.h"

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

// The lines of a slot are in the cache of the core that last read them. memcpy's string moves overwrite whole lines
// without fetching them first, as vector stores would, which matters most where the two cores share no cache.
inline void write_message(char* to, const char* from, Word num_bytes) { std::memcpy(to, from, num_bytes); }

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

// One kind of call on one lane.
class Step : protected Router {
 public:
  bool reclaim(int ticket) const { return lane_.await_borrowers(lane_.sequence_of(ticket)); }

 protected:
  Step(const Peers& peers, const LaneLayout& layout, const RowKernels& rows, const RouteFormat& route)
      : Router(peers, route), lane_(peers, layout), rows_(rows), extents_(num_ranks_) {}

  const Lane lane_;
  const RowKernels& rows_;
  std::vector<Extent> extents_;
};

}  // namespace deep_ep
