#include "kernels/instantiate.cuh"

namespace fusednorm {

const void* mixed_kernel(int variant) { return find_kernel<kMixed>(variant); }

}  // namespace fusednorm
