// LogFMT: ten bits a value, for groups whose magnitudes are below 1. docs/architecture.md defines the format.
#pragma once

#include "lanes.h"

namespace deep_ep {
namespace {

constexpr float kLogSteps = 510;         // levels 1 to 511 span the range, and level 0 is zero
constexpr Word kLowBitsAt = kGroup;      // the upper 8 bits of each code come first, then 16 words of low bits
constexpr Word kBands = 16 / kLanes;     // vectors that one row of those words takes
constexpr int32_t kTooSmall = 37 << 23;  // 2^-90: below it, the range would reach subnormal floats
constexpr int32_t kOne = 127 << 23;

// The format is defined by these two polynomials, as no two maths libraries agree to the last bit.
inline Floats log2_of(Ints size) {
  const Floats m = (Floats)((size & 0x7fffff) | kOne) - 1.0f;
  const Floats fraction = m * (1.4419656f + m * (-0.7096632f + m * (0.4175958f + m * (-0.1962697f + m * 0.0463854f))));
  return __builtin_convertvector((size >> 23) - 127, Floats) + fraction;
}

inline Floats exp2_of(Floats exponent) {
  const Ints whole = __builtin_convertvector(exponent + 127.0f, Ints);
  const Floats f = exponent - __builtin_convertvector(whole - 127, Floats);
  return (Floats)(whole << 23) * (1.0f + f * (0.6930448f + f * (0.2412802f + f * (0.0522425f + f * 0.0134267f))));
}

inline Bits to_code(Floats value, float low, float per_step) {
  const Floats level = (log2_of(magnitude(value)) - low) * per_step + 1.5f;
  const Ints whole = __builtin_convertvector(level > 0 ? level : Floats{}, Ints);
  return (Bits)smaller(whole, Ints{} + 511) | ((Bits)value >> 31 << 9);
}

inline Floats from_code(Bits code, float low, float step) {
  const Ints level = (Ints)(code & 511);
  const Bits size = (Bits)exp2_of(__builtin_convertvector(level - 1, Floats) * step + low);
  return (Floats)((level == 0 ? Bits{} : size) | (code >> 9 << 31));
}

// Each group's lowest logarithm and its step. A step of 0 says that the group is sent as it is.
template <class Type>
inline void find_ranges(const char* x, Word num_groups, Floats& lows, Floats& steps) {
  const Ints top = extreme_of_each<Type>(x, num_groups);
  const Floats high = log2_of(top), lowest = log2_of(extreme_of_each<Type, true>(x, num_groups));
  const Floats low = lowest > high - 32 ? lowest : high - 32;
  const Ints is_coded = (top < kOne) & (top >= kTooSmall) & (low < high);
  lows = is_coded ? low : Floats{};
  steps = is_coded ? (high - low) / kLogSteps : Floats{};
}

template <class Type>
void encode_logfmt(const char* x, Word hidden, char* payload, float* ranges) {
  constexpr Word kGroupBytes = kGroup * Type::kBytes;
  Floats lows{}, steps{}, per_steps{};
  for (Word group = 0; group < hidden / kGroup; ++group, x += kGroupBytes, payload += kGroupBytes, ranges += 2) {
    if (group % kLanes == 0) {
      find_ranges<Type>(x, hidden / kGroup - group, lows, steps);
      per_steps = 1.0f / steps;
    }
    for (Word i = 0; i < kGroupBytes; i += 64) prefetch(x, 16 * kGroupBytes + i);
    ranges[0] = lows[group % kLanes], ranges[1] = steps[group % kLanes];
    if (ranges[1] == 0) {
      std::memcpy(payload, x, kGroupBytes);
      continue;
    }
    const float low = ranges[0], per_step = per_steps[group % kLanes];
    Bits low_bits[kBands] = {};
    for (Word i = 0; i < kGroupPairs; ++i) {
      const Pair pair = Type::read(x + i * kPairBytes<Type>);
      const Bits even = to_code(pair.even, low, per_step), odd = to_code(pair.odd, low, per_step);
      store_low_halves(payload + i * kPairChannels, (even >> 2) | (odd >> 2 << 8));
      low_bits[i % kBands] |= ((even & 3) | (odd & 3) << 2) << static_cast<int>(i / kBands * 4);
    }
    for (Word i = 0; i < kBands; ++i) store_low_halves(payload + kLowBitsAt + i * sizeof(Shorts), low_bits[i]);
  }
  std::memcpy(payload, x, hidden % kGroup * Type::kBytes);
}

template <class Type>
void decode_logfmt(const char* payload, const float* ranges, Word hidden, char* out) {
  constexpr Word kGroupBytes = kGroup * Type::kBytes;
  for (Word group = 0; group < hidden / kGroup; ++group, out += kGroupBytes, payload += kGroupBytes, ranges += 2) {
    for (Word i = 0; i < 3 * 64; i += 64) prefetch(payload, 8 * kGroupBytes + i);
    const float low = ranges[0], step = ranges[1];
    if (step == 0) {
      std::memcpy(out, payload, kGroupBytes);
      continue;
    }
    for (Word i = 0; i < kGroupPairs; ++i) {
      const Bits high_bits = load_low_halves(payload + i * kPairChannels);
      const Bits low_bits =
          load_low_halves(payload + kLowBitsAt + i % kBands * sizeof(Shorts)) >> static_cast<int>(i / kBands * 4);
      Type::write(out + i * kPairBytes<Type>, {from_code((high_bits & 0xff) << 2 | (low_bits & 3), low, step),
                                               from_code(high_bits >> 8 << 2 | (low_bits >> 2 & 3), low, step)});
    }
  }
  std::memcpy(out, payload, hidden % kGroup * Type::kBytes);
}

}  // namespace
}  // namespace deep_ep
