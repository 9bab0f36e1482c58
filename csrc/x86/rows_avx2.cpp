#define DEEP_EP_VECTOR_BYTES 32
#define DEEP_EP_TARGET "avx2,f16c"
#include "../vector/table.h"

const deep_ep::RowKernels deep_ep::kAvx2Rows = deep_ep::kRowKernels;
