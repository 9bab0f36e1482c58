// Copying rows, and summing them with weights.
#pragma once

#include "lanes.h"

namespace deep_ep {
namespace {

// One core hides the latency of memory only with many loads in flight. So rows are read side by side, and together
// they are fetched this far ahead.
constexpr Word kPrefetchBytes = 4096;

template <bool kStream>
inline void copy_lines(char* const* to, const char* const* from, Word num_rows, Word num_bytes) {
  const Word ahead = kPrefetchBytes / num_rows / 64 * 64;
  for (Word at = 0; at < num_bytes; at += 64) {
    for (Word row = 0; row < num_rows; ++row) {
      if (at + ahead < num_bytes) prefetch(from[row], at + ahead);
      for (Word i = at; i < at + 64; i += kVectorBytes) store<kStream>(to[row] + i, load<Bits>(from[row] + i));
    }
  }
}

void copy(char* const* to, const char* const* from, Word num_rows, Word num_bytes, bool bypass_cache) {
  // Each row's first bytes, up to where its destination starts a cache line, go on their own. So do its last.
  char* line_to[kCopyRows] = {};
  const char* line_from[kCopyRows] = {};
  Word middle = num_bytes / 64 * 64;
  for (Word row = 0; row < num_rows; ++row) {
    const Word head = num_bytes < 64 ? 0 : -reinterpret_cast<uintptr_t>(to[row]) % 64;
    if (head) std::memcpy(to[row], from[row], head);
    if (head + middle > num_bytes) middle -= 64;
    line_to[row] = to[row] + head, line_from[row] = from[row] + head;
  }
  (bypass_cache ? copy_lines<true> : copy_lines<false>)(line_to, line_from, num_rows, middle);
  for (Word row = 0; row < num_rows; ++row) {
    const Word tail = to[row] + num_bytes - line_to[row] - middle;
    if (tail) std::memcpy(line_to[row] + middle, line_from[row] + middle, tail);
  }
}

inline void accumulate(Pair& total, Pair pair, float weight) {
  total.even += pair.even * weight;
  total.odd += pair.odd * weight;
}

// Sums blocks of `kPairs` pairs from byte `at` on, while whole ones are left. Returns where it stopped.
template <class Type, Word kPairs, bool kStream>
inline Word sum_blocks(char* out, const char* const* rows, const float* weights, Word num_rows, Word at, Word end) {
  constexpr Word kStep = kPairBytes<Type>;
  const Word ahead = kPrefetchBytes / (num_rows + !num_rows) / 64 * 64;
  for (; at + kPairs * kStep <= end; at += kPairs * kStep) {
    Pair totals[kPairs] = {};
    for (Word row = 0; row < num_rows; ++row) {
      for (Word i = 0; i < kPairs * kStep; i += 64) prefetch(rows[row], at + ahead + i);
      for (Word i = 0; i < kPairs; ++i) accumulate(totals[i], Type::read(rows[row] + at + i * kStep), weights[row]);
    }
    for (Word i = 0; i < kPairs; ++i) Type::template write<kStream>(out + at + i * kStep, totals[i]);
  }
  return at;
}

template <class Type>
void sum(char* out, const char* const* rows, const float* weights, Word num_rows, Word hidden, bool bypass_cache) {
  const Word end = hidden * Type::kBytes;
  Word at = bypass_cache && reinterpret_cast<uintptr_t>(out) % 64 == 0
                ? sum_blocks<Type, 4, true>(out, rows, weights, num_rows, 0, end)
                : sum_blocks<Type, 4, false>(out, rows, weights, num_rows, 0, end);
  at = sum_blocks<Type, 1, false>(out, rows, weights, num_rows, at, end);
  if (at == end) return;
  char padded[kPairBytes<Type>] = {};
  Pair total{};
  for (Word row = 0; row < num_rows; ++row) {
    std::memcpy(padded, rows[row] + at, end - at);
    accumulate(total, Type::read(padded), weights[row]);
  }
  Type::write(padded, total);
  std::memcpy(out + at, padded, end - at);
}

}  // namespace
}  // namespace deep_ep
