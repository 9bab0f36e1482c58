// Copying rows, and summing them with weights.
#pragma once

#include "lanes.h"

namespace deep_ep {
namespace {

void copy(char* to, const char* from, Word num_bytes, bool bypass_cache) {
  Word done = 0;
  if (bypass_cache && num_bytes >= 256) {
    done = -reinterpret_cast<uintptr_t>(to) % 64;
    if (done) std::memcpy(to, from, done);
    for (; done + 64 <= num_bytes; done += 64) {
      for (Word i = done; i < done + 64; i += kVectorBytes) store<true>(to + i, load<Bits>(from + i));
    }
  }
  if (done < num_bytes) std::memcpy(to + done, from + done, num_bytes - done);
}

inline void accumulate(Pair& total, Pair pair, float weight) {
  total.even += pair.even * weight;
  total.odd += pair.odd * weight;
}

// Sums blocks of `kPairs` pairs from byte `at` on, while whole ones are left. Returns where it stopped.
template <class Type, Word kPairs, bool kStream>
inline Word sum_blocks(char* out, const char* const* rows, const float* weights, Word num_rows, Word at, Word end) {
  constexpr Word kStep = kPairBytes<Type>;
  for (; at + kPairs * kStep <= end; at += kPairs * kStep) {
    Pair totals[kPairs] = {};
    for (Word row = 0; row < num_rows; ++row) {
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
