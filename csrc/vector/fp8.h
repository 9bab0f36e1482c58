// Quantising to e4m3, with one scale per group of channels.
#pragma once

#include "lanes.h"

namespace deep_ep {
namespace {

// The lowest byte of the result is the magnitude's code, rounded to nearest even. No scaled value rounds past 448.
inline Bits to_e4m3(Floats value) {
  constexpr uint32_t kSmallestNormal = (127 - 6) << 23;
  // Their lower halves are zero, and every processor has a maximum of 16-bit lanes.
  const Halves power = (Halves)((Ints)value & kInfinity), least = (Halves)(Bits{} + kSmallestNormal);
  const Bits exponent = (Bits)(power > least ? power : least);
  // Adding 2^20 times the leading power of two leaves three fraction bits, rounded, at the bottom of the sum. The
  // code's exponent rides along in the bits above them.
  const Bits addend = exponent + (exponent >> 20) + ((20 << 23) - (kSmallestNormal >> 20));
  return (Bits)((Floats)magnitude(value) + (Floats)addend);
}

// Two codes in the low half of each lane.
inline Bits to_e4m3(Pair pair, float factor) {
  const Bits signs = ((Bits)pair.even >> 24 & 0xff) | ((Bits)pair.odd >> 16 & ~0xff);
  return (to_e4m3(pair.even * factor) & 0xff) | to_e4m3(pair.odd * factor) << 8 | (signs & 0x8080);
}

template <class Type>
inline void quantize_groups(const char* x, Word num_groups, Word first, Word cast, char* payload, char* scales) {
  const Ints top = extreme_of_each<Type>(x, num_groups);
  const Floats amax = (Floats)top > 1e-4f ? (Floats)top : Floats{} + 1e-4f;
  Ints scale = top >= kInfinity ? Ints{} : (Ints)(amax * (1.0f / 448.0f));
  if (cast != kFp8) scale = (scale + 0x7fffff) & kInfinity;
  const Floats factors = top >= kInfinity ? Floats{} : cast == kFp8 ? 448.0f / amax : (Floats)((254 << 23) - scale);
  scale = top >= kInfinity ? Ints{} + 0x7fc00000 : scale;
  for (Word group = 0; group < num_groups; ++group, x += kGroup * Type::kBytes, payload += kGroup) {
    for (Word i = 0; i < kGroup * Type::kBytes; i += 64) prefetch(x, 16 * kGroup * Type::kBytes + i);
    const int32_t bits = scale[group];
    if (cast == kFp8Ue8m0) {
      scales[first + group] = static_cast<char>(bits >> 23);
    } else {
      __builtin_memcpy(scales + 4 * (first + group), &bits, 4);
    }
    const float factor = factors[group];
    if (factor == 0) {  // a group with an infinity or a NaN becomes all NaN
      __builtin_memset(payload, 0x7f, kGroup);
      continue;
    }
    for (Word i = 0; i < kGroupPairs; ++i) {
      const Pair pair = Type::read(x + i * kPairBytes<Type>);
      store_low_halves(payload + i * kPairChannels, to_e4m3(pair, factor));
    }
  }
}

template <class Type>
void quantize(const char* x, Word hidden, Word cast, char* payload, char* scales) {
  const Word whole = hidden / kGroup, rest = hidden % kGroup;
  if (cast == kFp8Ue8m0) __builtin_memset(scales + (hidden - 1) / (4 * kGroup) * 4, 0, 4);
  for (Word group = 0; group < whole; group += kLanes) {
    quantize_groups<Type>(x + group * kGroup * Type::kBytes, whole - group < kLanes ? whole - group : kLanes, group,
                          cast, payload + group * kGroup, scales);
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
