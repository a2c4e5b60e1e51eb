#include "families/instantiate.cuh"

template const void* fusednorm::find_kernel<fusednorm::kMixed, 4>(int, int);
