// The row kernels for any processor: SSE2 on x86-64, NEON on Arm.
#define DEEP_EP_VECTOR_BYTES 16
#include "vector/table.h"

const deep_ep::RowKernels deep_ep::kBaselineRows = deep_ep::kRowKernels;
