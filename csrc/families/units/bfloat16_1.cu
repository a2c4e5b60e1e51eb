// Compiles one unit of one format's kernels. The units build in parallel (core/variants.h).
#include "families/instantiate.cuh"

template const void* fusednorm::find_kernel<fusednorm::DType::kBFloat16, 1>(int, int);
