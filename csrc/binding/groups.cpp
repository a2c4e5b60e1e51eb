// Runs a GroupNorm or InstanceNorm call, forward or backward. It brings the tensors into a layout
// that the group kernels can read, describes them in GroupParams, and launches the plan.
#include <ATen/ops/empty.h>

#include "binding/binder.h"
#include "families/dispatch.h"

namespace fusednorm {
namespace {

using at::Tensor;

// Whether the tensor is dense, with dimension 1 innermost and the others in their usual order.
bool has_channels_last(const Tensor& tensor) {
  int64_t stride = tensor.size(1);
  bool fits = stride == 1 || tensor.stride(1) == 1;
  for (int64_t d = tensor.dim() - 1; d >= 0; stride *= d == 1 ? 1 : tensor.size(d), --d) {
    fits &= d == 1 || tensor.size(d) == 1 || tensor.stride(d) == stride;
  }
  return fits;
}

// Returns the tensor if it has the given layout, and otherwise a new one that does. If the kernels
// are to read it, the values are copied into the new one.
Tensor laid_out(const Tensor& tensor, bool channels_last, bool is_read) {
  if (!tensor.defined() || (channels_last ? has_channels_last(tensor) : tensor.is_contiguous()))
    return tensor;
  const Tensor fresh =
      channels_last ? at::empty(tensor.movedim(1, -1).sizes(), tensor.options()).movedim(-1, 1)
                    : at::empty(tensor.sizes(), tensor.options());
  return is_read ? copy_into(fresh, tensor) : fresh;
}

// Describes a tensor to the kernels. `rank` is x's, and a per-channel operand that has as many
// dimensions may differ from sample to sample.
Operand to_operand(const Tensor& tensor, int64_t rank) {
  Operand operand;
  if (!tensor.defined()) return operand;
  operand.data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  operand.placement = Placement::kShared;
  operand.dtype = kernel_dtype(tensor.scalar_type());
  operand.column_stride = tensor.stride(-1) * size_of(operand.dtype);
  if (tensor.dim() == rank && tensor.size(0) > 1) {
    operand.row_strides[kRowDims - 1] = tensor.stride(0) * size_of(operand.dtype);
  }
  return operand;
}

}  // namespace

void run_groups(const Call& call, const Tensor& stats, const Tensor& grad_out, const Tensor& out,
                const Tensors& grads, std::string* explanation) {
  const Tensors& in = call.in;
  const Tensor& model = out.defined() ? out : in.x;
  const int64_t rank = model.dim();
  GroupParams p;
  p.channels_last = !model.is_contiguous() && has_channels_last(model);
  const Tensor x = laid_out(in.x, p.channels_last, true),
               upstream = laid_out(grad_out, p.channels_last, true),
               target = laid_out(out, p.channels_last, false);
  p.x = to_operand(x, rank), p.grad_out = to_operand(upstream, rank),
  p.out = to_operand(target, rank);
  for (int id = Id::x + 1; id < Id::kCount; ++id) p[id] = to_operand(in[id], rank);
  p.options = call.options;
  p.samples = x.size(0), p.channels = x.size(1), p.positions = x.numel() / x.size(0) / x.size(1);
  p.group_channels = Divisor(p.channels / p.options.groups);
  p.stats = const_cast<float*>(stats.const_data_ptr<float>());
  if (!grad_out.defined() && p.options.step_dtype != TorchDType::kNone) {
    const DType step = kernel_dtype(scalar_type(p.options.step_dtype));
    p.modulate.round_stepwise(step, p.scale, p.options, p.rounding);
  }

  const Plan plan = plan_groups(p, device_facts(x.get_device()));
  if (explanation) {
    *explanation = describe(plan) + (x.is_same(in.x) ? "" : ", after a copy of the input");
    return;
  }
  const int64_t floats = place_scratch(p, nullptr);
  const Tensor scratch = floats ? allocate({floats}, at::kFloat, x) : Tensor();
  if (floats) place_scratch(p, scratch.mutable_data_ptr<float>());
  PerOperand<Operand> summed;
  for (int id = Id::x + 1; id < Id::kCount; ++id) summed[id] = to_operand(grads[id], rank);
  launch_groups(p, plan, summed, x.get_device());
  if (out.defined() && !target.is_same(out)) out.copy_(target);
}

}  // namespace fusednorm
