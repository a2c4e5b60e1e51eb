#include "families/instantiate.cuh"

template const void* fusednorm::find_kernel<fusednorm::DType::kFloat16, 4>(int, int);
