#include "families/instantiate.cuh"

template const void* fusednorm::find_kernel<fusednorm::DType::kBFloat16, 1>(int, int);
