// Quantising to e4m3, with one scale per group of channels.
#pragma once

#include "lanes.h"

namespace deep_ep {
namespace {

// Rounds to nearest even. Scaling leaves no value that would round past 448.
inline Bits to_e4m3(Floats value) {
  constexpr int32_t kSmallestNormal = (127 - 6) << 23;
  const Ints size = magnitude(value);
  const Ints exponent = larger(size & kInfinity, Ints{} + kSmallestNormal);
  // Adding 2^20 times the leading power of two leaves three fraction bits, rounded, at the bottom of the sum.
  const Ints steps = (Ints)((Floats)size + (Floats)(exponent + (20 << 23))) & 0xff;
  return (Bits)(steps + ((exponent - kSmallestNormal) >> 20)) | (((Bits)value >> 24) & 0x80);
}

template <class Type>
inline void quantize_groups(const char* x, Word num_groups, Word first, Word cast, char* payload, char* scales) {
  // The factors of several groups come first, so that their long chains of dependent steps overlap.
  float factors[8];
  for (Word group = 0; group < num_groups; ++group) {
    for (Word i = 0; i < kGroup * Type::kBytes; i += 64) prefetch(x, (group + 16) * kGroup * Type::kBytes + i);
    const int32_t top = group_amax<Type>(x + group * kGroup * Type::kBytes);
    const float amax = bit_cast<float>(top) > 1e-4f ? bit_cast<float>(top) : 1e-4f;
    int32_t scale = bit_cast<int32_t>(amax * (1.0f / 448.0f));
    if (cast == kFp8) {
      factors[group] = 448.0f / amax;
    } else {
      scale = (scale + 0x7fffff) & kInfinity;
      factors[group] = bit_cast<float>((254 << 23) - scale);
    }
    if (top >= kInfinity) scale = 0x7fc00000, factors[group] = 0;
    if (cast == kFp8Ue8m0) {
      scales[first + group] = static_cast<char>(scale >> 23);
    } else {
      __builtin_memcpy(scales + 4 * (first + group), &scale, 4);
    }
  }
  for (Word group = 0; group < num_groups; ++group, x += kGroup * Type::kBytes, payload += kGroup) {
    const float factor = factors[group];
    if (factor == 0) {  // a group with an infinity or a NaN becomes all NaN
      __builtin_memset(payload, 0x7f, kGroup);
      continue;
    }
    for (Word i = 0; i < kGroupPairs; ++i) {
      const Pair pair = Type::read(x + i * kPairBytes<Type>);
      store_low_halves(payload + i * kPairChannels, to_e4m3(pair.even * factor) | (to_e4m3(pair.odd * factor) << 8));
    }
  }
}

template <class Type>
void quantize(const char* x, Word hidden, Word cast, char* payload, char* scales) {
  const Word whole = hidden / kGroup, rest = hidden % kGroup;
  if (cast == kFp8Ue8m0) __builtin_memset(scales + (hidden - 1) / (4 * kGroup) * 4, 0, 4);
  for (Word group = 0; group < whole; group += 8) {
    quantize_groups<Type>(x + group * kGroup * Type::kBytes, whole - group < 8 ? whole - group : 8, group, cast,
                          payload + group * kGroup, scales);
  }
  if (rest) {
    char padded[kGroup * Type::kBytes] = {}, codes[kGroup];
    std::memcpy(padded, x + whole * kGroup * Type::kBytes, rest * Type::kBytes);
    quantize_groups<Type>(padded, 1, whole, cast, codes, scales);
    std::memcpy(payload + whole * kGroup, codes, rest);
  }
}

}  // namespace
}  // namespace deep_ep
