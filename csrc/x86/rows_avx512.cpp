#define DEEP_EP_VECTOR_BYTES 64
#define DEEP_EP_TARGET "avx512f,avx512bw,avx512dq,avx512vl"
#include "../vector/table.h"

const deep_ep::RowKernels deep_ep::kAvx512Rows = deep_ep::kRowKernels;
