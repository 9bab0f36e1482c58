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

inline void store_low_halves(char* to, Bits value) {
  const Shorts halves = __builtin_convertvector(value, Shorts);
  __builtin_memcpy(to, &halves, sizeof halves);
}

inline Bits load_low_halves(const char* from) { return __builtin_convertvector(load<Shorts>(from), Bits); }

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

template <int kDistance>
struct Swap {
  static constexpr int at(int lane) { return lane ^ kDistance; }
};
template <int kParity>
struct Unzip {
  static constexpr int at(int lane) { return 2 * lane + kParity; }
};
template <int kHalf>
struct Zip {
  static constexpr int at(int lane) { return kHalf * kLanes / 2 + lane / 2 + lane % 2 * kLanes; }
};

template <int kDistance = kLanes / 2>
inline int32_t largest(Ints value) {
  if constexpr (kDistance == 0) {
    return value[0];
  } else {
    return largest<kDistance / 2>(larger(value, shuffle<Swap<kDistance>>(value, value)));
  }
}

struct Bfloat16 {
  static constexpr Word kBytes = 2;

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

struct Float16 {
  static constexpr Word kBytes = 2;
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

struct Float32 {
  static constexpr Word kBytes = 4;

  static Pair read(const char* from) {
    const Ints low = load<Ints>(from), high = load<Ints>(from + kVectorBytes);
    return {(Floats)shuffle<Unzip<0>>(low, high), (Floats)shuffle<Unzip<1>>(low, high)};
  }
  template <bool kStream = false>
  static void write(char* to, Pair pair) {
    store<kStream>(to, (Bits)shuffle<Zip<0>>((Ints)pair.even, (Ints)pair.odd));
    store<kStream>(to + kVectorBytes, (Bits)shuffle<Zip<1>>((Ints)pair.even, (Ints)pair.odd));
  }
};

template <class Type>
constexpr Word kPairBytes = kPairChannels * Type::kBytes;

// The bits of the largest magnitude among the 128 channels at `x`.
template <class Type>
inline int32_t group_amax(const char* x) {
  Ints top{};
  for (Word i = 0; i < kGroupPairs; ++i) {
    const Pair pair = Type::read(x + i * kPairBytes<Type>);
    top = larger(top, larger(magnitude(pair.even), magnitude(pair.odd)));
  }
  return largest(top);
}

}  // namespace
}  // namespace deep_ep
