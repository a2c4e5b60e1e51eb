#include "families/instantiate.cuh"

template const void* fusednorm::find_kernel<fusednorm::kMixed, 3>(int, int);
