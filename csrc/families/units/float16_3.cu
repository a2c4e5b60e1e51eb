#include "families/instantiate.cuh"

template const void* fusednorm::find_kernel<fusednorm::DType::kFloat16, 3>(int, int);
