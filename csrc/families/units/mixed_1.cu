#include "families/instantiate.cuh"

template const void* fusednorm::find_kernel<fusednorm::kMixed, 1>(int, int);
