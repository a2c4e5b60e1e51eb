#include "binding/binder.h"
#include "core/runtime.h"

namespace fusednorm {
namespace {

using at::Tensor;

void check_operand(const char* name, Role role, const Tensor& tensor, const Call& call) {
  if (!tensor.defined()) return;
  const Tensor& x = call.in.x;
  TORCH_CHECK(tensor.device() == x.device(), "fusednorm: ", name, " is on ", tensor.device(),
              ", but the input is on ", x.device());
  TORCH_CHECK(role == Role::kSeed || is_supported(tensor.scalar_type()), "fusednorm: ", name,
              " has dtype ", tensor.scalar_type(),
              ", but the kernels take float16, bfloat16 and float32");
  // Sharded training frees a parameter's storage and keeps its shape.
  TORCH_CHECK(tensor.numel() == 0 || (tensor.has_storage() && tensor.storage().nbytes() > 0),
              "fusednorm: ", name, " has no storage");
  bool fits = tensor.dim() >= 1 &&
              tensor.dim() <= (call.options.dim == -1 || call.options.groups ? x.dim() : 1);
  if (role == Role::kFullSize) {
    fits = tensor.sizes() == x.sizes();
  } else if (role >= Role::kScalar) {
    fits = tensor.numel() == 1 &&
           tensor.scalar_type() == (role == Role::kSeed ? at::kLong : at::kFloat);
  } else if (fits) {
    for (int64_t d = -2; d >= -tensor.dim(); --d) {
      const bool may_vary = !call.options.groups || d == -x.dim();
      fits &= tensor.size(d) == 1 || (may_vary && tensor.size(d) == x.size(d));
    }
    const int64_t columns = tensor.size(-1), width = x.size(call.options.dim);
    fits &= role == Role::kTable ? columns > 0 && columns % 2 == 0 && columns <= width
                                 : columns == width || (role == Role::kFactor && columns == 1);
  }
  TORCH_CHECK(fits, "fusednorm: ", name, " has shape ", tensor.sizes(), " and dtype ",
              tensor.scalar_type(), ", which do not fit an input of shape ", x.sizes());
}

// The planner refuses the other combinations of stages that no kernel has.
void check_call(const Call& call, bool adds) {
  const Tensors& in = call.in;
  const Options& options = call.options;
  const Tensor& x = in.x;
  TORCH_CHECK(x.defined() && x.device().type() == kernel_device_type(),
              "fusednorm: the input must be a ", runtime::kDeviceType, " tensor");
  TORCH_CHECK(options.dim < 0 && options.dim >= -x.dim(), "fusednorm: dim is ", options.dim,
              ", but the input has shape ", x.sizes());
  for (int id = 0; id < Id::kCount; ++id) {
    check_operand(kOperands[id].name, kOperands[id].role, in[id], call);
  }
  const int64_t width = x.size(options.dim);
  TORCH_CHECK(x.numel() == 0 || width <= kMaxWidth, "fusednorm: the width is ", width,
              ", but the limit is ", kMaxWidth);
  TORCH_CHECK(x.numel() == 0 || x.numel() / width <= kMaxRows, "fusednorm: there are ",
              x.numel() / width, " rows, but the limit is ", kMaxRows);
  TORCH_CHECK(!rounds_biased(options) ||
                  (in.pre_bias.defined() && options.biased_dtype == torch_dtype(x.scalar_type())),
              "fusednorm: only x + pre_bias can be rounded, and only to x's dtype");
  TORCH_CHECK(
      in.seed.defined() ? options.dropout_p >= 0 && options.dropout_p <= 1 : options.dropout_p == 0,
      "fusednorm: dropout needs a seed, and a probability from 0 to 1");
  TORCH_CHECK(!options.l2 || !options.centre, "fusednorm: an L2 norm is not centred");
  TORCH_CHECK(options.out_activation != Activation::kSigmoid,
              "fusednorm: out_activation cannot be sigmoid, which only a gate has");
  TORCH_CHECK(!in.gate.defined() || options.activation == Activation::kSilu ||
                  options.activation == Activation::kSigmoid,
              "fusednorm: a gate's activation must be silu or sigmoid, not ",
              kActivationNames[static_cast<int>(options.activation)]);
  if (options.groups) {
    TORCH_CHECK(options.groups > 0 && options.dim == 1 - x.dim() && width % options.groups == 0,
                "fusednorm: ", options.groups, " groups do not divide dimension 1 of ", x.sizes());
    TORCH_CHECK(
        !adds && options.centre && options.weight_offset == 0 &&
            call.has_only({Id::x, Id::weight, Id::bias, Id::pre_bias, Id::scale, Id::shift}),
        "fusednorm: a group norm takes only pre_bias, a weight, a bias and modulation");
    return;
  }
  TORCH_CHECK(!in.pre_bias.defined() || in.pre_bias.dim() == 1,
              "fusednorm: pre_bias must be a vector, unless there are groups");
  TORCH_CHECK(
      options.dim == -1 || (!adds && call.has_only({Id::x, Id::weight, Id::bias, Id::pre_bias})),
      "fusednorm: only plain norms can normalise a dimension other than the last");
  TORCH_CHECK(
      !in.gate.defined() || (!adds && call.has_only({Id::x, Id::weight, Id::bias, Id::gate})),
      "fusednorm: a gate can be combined only with a weight and a bias");
  if (!in.cos.defined() && !in.sin.defined()) return;
  TORCH_CHECK(in.cos.defined() && in.sin.defined() && in.cos.size(-1) == in.sin.size(-1),
              "fusednorm: a rotation needs both cos and sin, of one width");
  TORCH_CHECK(call.has_only({Id::x, Id::weight, Id::bias, Id::cos, Id::sin}),
              "fusednorm: a rotation can follow only a norm, its weight and its bias");
  TORCH_CHECK(!options.head_size ||
                  (options.head_size >= in.cos.size(-1) && width % options.head_size == 0),
              "fusednorm: heads must divide the row, and be as wide as the tables");
}

}  // namespace

void check_forward(const Call& call, const Outputs& given) {
  const Tensors& in = call.in;
  const Options& options = call.options;
  check_call(call, in.residual.defined());
  TORCH_CHECK(
      in.residual.defined() ? options.summed_dtype != TorchDType::kNone : !call.scales_branch(),
      "fusednorm: branch_scale and dropout need a residual, and that a dtype for the sum");
  TORCH_CHECK(!options.exact_sum ||
                  (in.residual.defined() && !call.scales_branch() && !given.summed.defined()),
              "fusednorm: only a plain sum can be normalised before it is rounded");
  TORCH_CHECK(!in.shift.defined() || (in.scale.defined() && in.shift.sizes() == in.scale.sizes()),
              "fusednorm: shift needs a scale of the same shape");
  TORCH_CHECK(!options.fp8_group || (!in.fp8_scale.defined() && options.fp8_group == kScaleGroup &&
                                     in.x.size(-1) % kScaleGroup == 0),
              "fusednorm: scales per group need no given scale, and rows made of groups of ",
              kScaleGroup);
  TORCH_CHECK(options.fp8_column_multiple >= 0 && options.fp8_column_multiple <= 4,
              "fusednorm: scales are padded to at most 4 rows");
  for (const auto& [tensor, dtype] :
       {std::pair{&given.out, options.out_dtype}, {&given.summed, options.summed_dtype}}) {
    check_operand("an output", Role::kFullSize, *tensor, call);
    TORCH_CHECK(
        !tensor->defined() || (torch_dtype(tensor->scalar_type()) == dtype && !options.groups),
        "fusednorm: this call cannot write to the output that it was given");
  }
}

void check_backward(const Backward& b) {
  const Tensors& in = b.call.in;
  check_call(b.call, b.grad_summed.defined() || b.call.scales_branch() || b.wanted.residual);
  TORCH_CHECK(b.grad_out.defined(), "fusednorm: backward needs the output's gradient");
  check_operand("the output's gradient", Role::kFullSize, b.grad_out, b.call);
  check_operand("the sum's gradient", Role::kFullSize, b.grad_summed, b.call);
  check_operand("the branch", Role::kFullSize, b.branch, b.call);
  for (int id = 0; id < Id::kCount; ++id) {
    TORCH_CHECK(
        !b.wanted[id] || (in[kOperands[id].kept].defined() && kOperands[id].role < Role::kTable),
        "fusednorm: the kernels cannot give ", kOperands[id].name, " a gradient here");
  }
  TORCH_CHECK(!b.wanted.branch_scale || b.branch.defined(),
              "fusednorm: branch_scale's gradient needs the branch");
  TORCH_CHECK(b.stats.defined() && b.stats.scalar_type() == at::kFloat &&
                  b.stats.device() == in.x.device() &&
                  b.stats.sizes() == at::IntArrayRef(stats_sizes(in.x, b.call.options)),
              "fusednorm: the statistics do not belong to this input");
}

}  // namespace fusednorm
