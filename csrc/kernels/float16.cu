#include "kernels/instantiate.cuh"

namespace fusednorm {

const void* float16_kernel(int variant) { return find_kernel<DType::kFloat16>(variant); }

}  // namespace fusednorm
