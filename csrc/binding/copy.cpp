// Copies a tensor to another layout with our transpose kernel, where that applies. PyTorch's own
// copy of a transposed tensor is slow, because it fetches a 32-byte sector for each element.
#include <ATen/TensorIterator.h>

#include "binding/binder.h"
#include "families/dispatch.h"

namespace fusednorm {

at::Tensor copy_into(const at::Tensor& target, const at::Tensor& source) {
  // A narrower matrix would leave most of a tile empty, and is left to PyTorch.
  constexpr int64_t kLeastLength = 16;
  // The iterator merges the dimensions that it can, and lists the target's innermost one first.
  // Its strides are in bytes.
  const auto dims = at::TensorIteratorConfig().add_output(target).add_const_input(source).build();
  const at::IntArrayRef sizes = dims.shape(), to = dims.strides(0), from = dims.strides(1);
  const int size = static_cast<int>(target.element_size());
  const bool batched = dims.ndim() == 3;
  if ((dims.ndim() != 2 && !batched) || to[0] != size || from[1] != size ||
      std::min(sizes[0], sizes[1]) < kLeastLength || std::max(sizes[0], sizes[1]) > kMaxWidth) {
    return target.copy_(source);
  }
  const auto side = [&](int operand, int64_t line_stride, int64_t length) {
    return TransposeParams::Side{
        static_cast<char*>(dims.data_ptr(operand)), batched ? dims.strides(operand)[2] : 0,
        line_stride, static_cast<int>(length), Divisor(ceil_div(length, kTransposeSide))};
  };
  TransposeParams params;
  params.source = side(/*operand=*/1, /*line_stride=*/from[0], /*length=*/sizes[1]);
  params.target = side(/*operand=*/0, /*line_stride=*/to[1], /*length=*/sizes[0]);
  launch_transpose(params, /*matrices=*/batched ? sizes[2] : 1, size, target.get_device());
  return target;
}

}  // namespace fusednorm
