// Copies between layouts. PyTorch's copy reads a transposed tensor one sector to an element.
#include <ATen/TensorIterator.h>

#include "binding/binder.h"
#include "families/dispatch.h"

namespace fusednorm {

at::Tensor copy_into(const at::Tensor& target, const at::Tensor& source) {
  // Narrower matrices leave most of a tile empty.
  constexpr int64_t kLeastLength = 16;
  // It merges what dimensions it can, and puts the target's innermost first.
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
  launch_transpose({side(1, from[0], sizes[1]), side(0, to[1], sizes[0])}, batched ? sizes[2] : 1,
                   size, target.get_device());
  return target;
}

}  // namespace fusednorm
