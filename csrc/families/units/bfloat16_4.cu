#include "families/instantiate.cuh"

template const void* fusednorm::find_kernel<fusednorm::DType::kBFloat16, 4>(int, int);
