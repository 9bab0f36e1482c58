// Vectors, and how each token dtype is loaded into them and stored from them.
#pragma once

namespace deep_ep {
namespace {

constexpr Word kVectorBytes = DEEP_EP_VECTOR_BYTES;
constexpr Word kLanes = kVectorBytes / 4;
typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Shorts __attribute__((vector_size(kVectorBytes / 2)));
typedef int16_t Halves __attribute__((vector_size(kVectorBytes)));

// Neighbouring channels, split by parity. 16-bit types then widen and narrow within a lane, with no shuffles.
struct Pair {
  Floats even, odd;
};
constexpr Word kPairChannels = 2 * kLanes;
constexpr Word kGroupPairs = kGroup / kPairChannels;
constexpr int32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;

template <class To>
inline To load(const void* from) {
  To value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class To, class From>
inline To bit_cast(From from) {
  return load<To>(&from);
}

// The address may lie past the end of `base`'s object, where a prefetch does no harm.
inline void prefetch(const char* base, Word offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// With `kStream`, `to` must be aligned to a vector.
template <bool kStream = false>
inline void store(char* to, Bits value) {
#if defined(__x86_64__)
  if constexpr (kStream) {
#if DEEP_EP_VECTOR_BYTES == 64
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), (__m512i)value);
#elif DEEP_EP_VECTOR_BYTES == 32
    return _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)value);
#else
    return _mm_stream_si128(reinterpret_cast<__m128i*>(to), (__m128i)value);
#endif
  }
#endif
  __builtin_memcpy(to, &value, sizeof value);
}

// GCC converts between vector widths in pieces, where x86 has an instruction or two for it.
inline void store_low_halves(char* to, Bits value) {
#if DEEP_EP_VECTOR_BYTES == 64
  const auto halves = _mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)value);
#elif DEEP_EP_VECTOR_BYTES == 32
  const __m256i low = (__m256i)(value & 0xffff);
  const auto halves = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#elif defined(__x86_64__)
  const __m128i extended = (__m128i)((Ints)(value << 16) >> 16);
  const auto halves = _mm_cvtsi128_si64(_mm_packs_epi32(extended, extended));
#else
  const Shorts halves = __builtin_convertvector(value, Shorts);
#endif
  __builtin_memcpy(to, &halves, sizeof halves);
}

inline Bits load_low_halves(const char* from) {
#if DEEP_EP_VECTOR_BYTES == 64
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
#elif DEEP_EP_VECTOR_BYTES == 32
  return (Bits)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<Shorts>(from), Bits);
#endif
}

// Non-negative floats order as their bits do, and a NaN comes out on top.
inline Ints magnitude(Floats value) { return (Ints)value & kMagnitude; }
inline Ints larger(Ints a, Ints b) { return a > b ? a : b; }
inline Ints smaller(Ints a, Ints b) { return a < b ? a : b; }

// Lane i of the result is lane `Pick::at(i)` of a and b laid end to end.
template <class Pick, size_t... kLane>
inline Ints shuffle(Ints a, Ints b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::at(kLane)...});
#endif
}

template <class Pick>
inline Ints shuffle(Ints a, Ints b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanes>());
}

template <int kParity>
struct Unzip {
  static constexpr int at(int lane) { return 2 * lane + kParity; }
};
template <int kHalf>
struct Zip {
  static constexpr int at(int lane) { return kHalf * kLanes / 2 + lane / 2 + lane % 2 * kLanes; }
};

inline Pair unzip(Pair in_order) {
  const Ints low = (Ints)in_order.even, high = (Ints)in_order.odd;
  return {(Floats)shuffle<Unzip<0>>(low, high), (Floats)shuffle<Unzip<1>>(low, high)};
}

inline Pair zip(Pair pair) {
  const Ints even = (Ints)pair.even, odd = (Ints)pair.odd;
  return {(Floats)shuffle<Zip<0>>(even, odd), (Floats)shuffle<Zip<1>>(even, odd)};
}

// A dtype reads and writes pairs. Its `AnyOrder` may deal the channels out in another way, which a sum does not mind.
template <class InOrder>
struct Unzipped {
  static constexpr Word kBytes = InOrder::kBytes;
  using AnyOrder = InOrder;

  static Pair read(const char* from) { return unzip(InOrder::read(from)); }
  static void write(char* to, Pair pair) { InOrder::write(to, zip(pair)); }
};

struct Bfloat16 {
  static constexpr Word kBytes = 2;
  using AnyOrder = Bfloat16;

  static Pair read(const char* from) {
    const Bits both = load<Bits>(from);
    return {(Floats)(both << 16), (Floats)(both & 0xffff0000)};
  }
  // The upper half of the result is the value, rounded to nearest even.
  static Bits round(Floats value) {
    const Bits bits = (Bits)value;
    return value == value ? bits + 0x7fff + ((bits >> 16) & 1) : Bits{} + 0x7fc00000;
  }
  template <bool kStream = false>
  static void write(char* to, Pair pair) {
    store<kStream>(to, (round(pair.even) >> 16) | (round(pair.odd) & 0xffff0000));
  }
};

#if DEEP_EP_VECTOR_BYTES > 16
struct Float16InOrder {
  static constexpr Word kBytes = 2;

  static Floats canonical(Floats value) { return value == value ? value : (Floats)(Ints{} + 0x7fc00000); }
#if DEEP_EP_VECTOR_BYTES == 64
  static Floats widen(const char* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }
  static Bits narrow(Floats low, Floats high) {
    const __m512i first = _mm512_castsi256_si512(_mm512_maskz_cvtps_ph(0xffff, low, 0));
    return (Bits)_mm512_maskz_inserti64x4(0xff, first, _mm512_maskz_cvtps_ph(0xffff, high, 0), 1);
  }
#else
  static Floats widen(const char* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
  static Bits narrow(Floats low, Floats high) {
    return (Bits)_mm256_set_m128i(_mm256_cvtps_ph(high, 0), _mm256_cvtps_ph(low, 0));
  }
#endif
  static Pair read(const char* from) { return {widen(from), widen(from + kVectorBytes / 2)}; }
  template <bool kStream = false>
  static void write(char* to, Pair pair) {
    store<kStream>(to, narrow(canonical(pair.even), canonical(pair.odd)));
  }
};
using Float16 = Unzipped<Float16InOrder>;
#else
struct Float16 {
  static constexpr Word kBytes = 2;
  using AnyOrder = Float16;
  static constexpr int32_t kRebias = (127 - 15) << 23, kSmallestNormal = (127 - 14) << 23;

  // `half` is in the upper 16 bits.
  static Floats widen(Bits half) {
    const Ints shifted = (Ints)((half & 0x7fff0000) >> 3);
    const Ints normal = shifted + (shifted >= (31 << 23) ? Ints{} + 2 * kRebias : Ints{} + kRebias);
    const Ints subnormal = (Ints)((Floats)(shifted + kSmallestNormal) - 0x1p-14f);
    return (Floats)((Bits)(shifted < (1 << 23) ? subnormal : normal) | (half & 0x80000000));
  }
  static Bits narrow(Floats value) {
    const Ints size = magnitude(value);
    const Ints finite = smaller(size, Ints{} + kInfinity);
    const Ints normal = smaller((finite - kRebias + 0xfff + ((finite >> 13) & 1)) >> 13, Ints{} + 0x7c00);
    // Floats next to 0.5 are 2^-24 apart, as float16's subnormals are, so the addition does the rounding.
    const Ints subnormal = (Ints)((Floats)size + 0.5f) - bit_cast<int32_t>(0.5f);
    const Bits signed_half = (Bits)(size < kSmallestNormal ? subnormal : normal) | (((Bits)value >> 16) & 0x8000);
    return size > kInfinity ? Bits{} + 0x7e00 : signed_half;
  }
  static Pair read(const char* from) {
    const Bits both = load<Bits>(from);
    return {widen(both << 16), widen(both)};
  }
  template <bool kStream = false>
  static void write(char* to, Pair pair) {
    store<kStream>(to, narrow(pair.even) | (narrow(pair.odd) << 16));
  }
};
#endif

struct Float32InOrder {
  static constexpr Word kBytes = 4;

  static Pair read(const char* from) { return {load<Floats>(from), load<Floats>(from + kVectorBytes)}; }
  template <bool kStream = false>
  static void write(char* to, Pair pair) {
    store<kStream>(to, (Bits)pair.even);
    store<kStream>(to + kVectorBytes, (Bits)pair.odd);
  }
};
using Float32 = Unzipped<Float32InOrder>;

template <class Type>
constexpr Word kPairBytes = kPairChannels * Type::kBytes;

// The bits of the largest magnitudes among the 128 channels at `x`, by lane. With `kSmallest`, it is the smallest that
// are not zero, negated modulo 2^31: that makes them the largest, and leaves zeros out.
template <class Type, bool kSmallest = false>
inline Ints group_extremes(const char* x) {
  const auto flipped = [](auto sizes, auto mask) { return kSmallest ? -(sizes & mask) & mask : sizes & mask; };
  if constexpr (Type::kBytes == 2) {  // compared as they are, which takes a third of the instructions
    const Halves mask = Halves{} + 0x7fff;
    Halves top{};
    for (Word i = 0; i < kGroupPairs; ++i) {
      const Halves sizes = flipped(load<Halves>(x + i * kVectorBytes), mask);
      top = top > sizes ? top : sizes;
    }
    top = flipped(top, mask);
    const Pair pair = Type::AnyOrder::read(reinterpret_cast<const char*>(&top));
    return larger(flipped((Ints)pair.even, kMagnitude), flipped((Ints)pair.odd, kMagnitude));
  } else {
    Ints top{};
    for (Word i = 0; i < 2 * kGroupPairs; ++i) top = larger(top, flipped(load<Ints>(x + i * kVectorBytes), kMagnitude));
    return top;
  }
}

// Lane i of the result is the largest lane of `vectors[i]`. It overwrites them.
template <Word kCount = kLanes>
inline Ints largest_of_each(Ints* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    for (Word i = 0; i < kCount / 2; ++i) {
      const Ints a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = larger(shuffle<Unzip<0>>(a, b), shuffle<Unzip<1>>(a, b));
    }
    return largest_of_each<kCount / 2>(vectors);
  }
}

// A lane for each of up to kLanes groups. Working on them together keeps long chains of scalar steps out of the loops.
template <class Type, bool kSmallest = false>
inline Ints extreme_of_each(const char* x, Word num_groups) {
  Ints vectors[kLanes];
  for (Word group = 0; group < kLanes; ++group) {
    vectors[group] = group < num_groups ? group_extremes<Type, kSmallest>(x + group * kGroup * Type::kBytes) : Ints{};
  }
  return kSmallest ? -largest_of_each(vectors) & kMagnitude : largest_of_each(vectors);
}

}  // namespace
}  // namespace deep_ep
