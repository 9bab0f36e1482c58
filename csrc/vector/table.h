// Builds the row kernels for the instruction set that the including file names.
#pragma once

// Library headers come before the target changes, or the linker could pick a copy of an inline function that this
// processor cannot run. For the same reason, all of vector/ is in an unnamed namespace.
#include <cstring>
#include <utility>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "../rows.h"

#define DEEP_EP_PRAGMA_TEXT(text) _Pragma(#text)
#define DEEP_EP_PRAGMA(text) DEEP_EP_PRAGMA_TEXT(text)
#if defined(DEEP_EP_TARGET) && defined(__clang__)
DEEP_EP_PRAGMA(clang attribute push(__attribute__((target(DEEP_EP_TARGET))), apply_to = function))
#elif defined(DEEP_EP_TARGET)
DEEP_EP_PRAGMA(GCC target(DEEP_EP_TARGET))
#endif

#include "fp8.h"
#include "logfmt.h"
#include "sum.h"

#if defined(DEEP_EP_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

namespace deep_ep {
namespace {

template <class Type>
constexpr TypedRowKernels kTyped = {quantize<Type>, sum<typename Type::AnyOrder>, encode_logfmt<Type>,
                                    decode_logfmt<Type>};
constexpr RowKernels kRowKernels = {{kTyped<Bfloat16>, kTyped<Float16>, kTyped<Float32>}, copy};

}  // namespace
}  // namespace deep_ep
