// Arithmetic on whole rows. vector/ holds the one implementation, which is built once per instruction set.
#pragma once

#include "contract.h"

namespace deep_ep {

constexpr Word kCopyRows = 8;

struct TypedRowKernels {
  // Writes `hidden` e4m3 bytes, and the scales as `cast` stores them.
  void (*quantize)(const char* x, Word hidden, Word cast, char* payload, char* scales);
  // out = 0 + weights[0] * rows[0] + weights[1] * rows[1] + ..., in float32 and in that order, rounded once.
  // With `bypass_cache`, the caller must call finish_streams() before others read `out`.
  void (*sum)(char* out, const char* const* rows, const float* weights, Word num_rows, Word hidden, bool bypass_cache);
  void (*encode_logfmt)(const char* x, Word hidden, char* payload, float* ranges);
  void (*decode_logfmt)(const char* payload, const float* ranges, Word hidden, char* out);
};

struct RowKernels {
  TypedRowKernels of[3];  // by Dtype
  // Copies 1 to kCopyRows rows of one length.
  void (*copy)(char* const* to, const char* const* from, Word num_rows, Word num_bytes, bool bypass_cache);
};

extern const RowKernels kBaselineRows;
#if defined(__x86_64__)
extern const RowKernels kAvx2Rows, kAvx512Rows;
#endif

// Stores that bypass the cache are not ordered by a release, so each thread fences its own.
inline void finish_streams() {
#if defined(__x86_64__)
  __builtin_ia32_sfence();
#endif
}

}  // namespace deep_ep
