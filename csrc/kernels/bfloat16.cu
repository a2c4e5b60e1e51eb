#include "kernels/instantiate.cuh"

namespace fusednorm {

const void* bfloat16_kernel(int variant) { return find_kernel<DType::kBFloat16>(variant); }

}  // namespace fusednorm
