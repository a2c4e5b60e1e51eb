// Refuses a call that the kernels could misread, before anything is launched. This file looks at
// the tensors, and asks each stage about its own options.
#include "binding/binder.h"
#include "families/plan.h"
#include "stages/all.h"

namespace fusednorm {
namespace {

using at::Tensor;

// Checks that a tensor's device, dtype and shape suit its role beside the call's x.
void check_operand(const char* name, Role role, const Tensor& tensor, const Call& call) {
  if (!tensor.defined()) return;
  const Tensor& x = call.in.x;
  TORCH_CHECK(tensor.device() == x.device(), "fusednorm: ", name, " is on ", tensor.device(),
              ", but the input is on ", x.device());
  TORCH_CHECK(holds_integers(role) || is_supported(tensor.scalar_type()), "fusednorm: ", name,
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
  } else if (role == Role::kTable && call.in.positions.defined()) {
    fits = tensor.dim() == 2 && tensor.size(1) > 0;
  } else if (fits) {
    for (int64_t d = -2; d >= -tensor.dim(); --d) {
      const bool may_vary = !call.options.groups || d == -x.dim();
      fits &= tensor.size(d) == 1 || (may_vary && tensor.size(d) == x.size(d));
    }
    const int64_t columns = tensor.size(-1), width = x.size(call.options.dim);
    if (role == Role::kTable) {
      fits &= columns > 0;
    } else if (role == Role::kIndex) {
      fits &=
          columns == 1 && (tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong);
    } else {
      fits &= columns == width || (role == Role::kFactor && columns == 1);
    }
  }
  TORCH_CHECK(fits, "fusednorm: ", name, " has shape ", tensor.sizes(), " and dtype ",
              tensor.scalar_type(), ", which do not fit an input of shape ", x.sizes());
}

void check_given_output(const Tensor& tensor, TorchDType dtype, const Call& call) {
  if (!tensor.defined()) return;
  check_operand("an output", Role::kFullSize, tensor, call);
  TORCH_CHECK(torch_dtype(tensor.scalar_type()) == dtype && !call.options.groups,
              "fusednorm: this call cannot write to the output that it was given");
}

// Checks all that forward and backward both require of the operands.
void check_tensors(const Call& call) {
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
  TORCH_CHECK(!rounds_biased(options) || options.biased_dtype == torch_dtype(x.scalar_type()),
              "fusednorm: x + pre_bias can be rounded only to x's dtype");
  if (in.cos.defined() && in.sin.defined()) {
    TORCH_CHECK(in.cos.size(-1) == in.sin.size(-1),
                "fusednorm: a rotation needs both cos and sin, of one width");
    TORCH_CHECK(!in.positions.defined() || in.cos.size(0) == in.sin.size(0),
                "fusednorm: cos and sin must have the same number of positions");
  }
  if (options.groups) {
    TORCH_CHECK(options.groups > 0 && options.dim == 1 - x.dim() && width % options.groups == 0,
                "fusednorm: ", options.groups, " groups do not divide dimension 1 of ", x.sizes());
    TORCH_CHECK(options.centre && options.weight_offset == 0,
                "fusednorm: a group norm is centred, and has no weight offset");
  } else {
    TORCH_CHECK(!in.pre_bias.defined() || in.pre_bias.dim() == 1,
                "fusednorm: pre_bias must be a vector, unless there are groups");
  }
}

// Summarises a call for the stages and the planner, which cannot see tensors.
Outline outline_of(const Call& call, bool is_forward) {
  const Options& options = call.options;
  const at::ScalarType out_dtype = scalar_type(options.out_dtype);
  Outline outline{options, is_forward};
  for (int id = 0; id < Id::kCount; ++id) outline.has[id] = call.in[id].defined();
  outline.width = call.in.x.size(options.dim);
  outline.table_columns = outline.has.cos ? call.in.cos.size(-1) : 0;
  if (outline.has.positions && outline.has.cos && outline.has.sin) {
    outline.table_rows = call.in.cos.size(0);
    outline.cos_stride = call.in.cos.stride(0);
    outline.sin_stride = call.in.sin.stride(0);
  }
  if (!is_forward) return outline;
  outline.has_fp8_output = out_dtype == at::kFloat8_e4m3fn || out_dtype == at::kFloat8_e5m2;
  if (options.step_dtype != TorchDType::kNone)
    outline.step_dtype = kernel_dtype(scalar_type(options.step_dtype));
  return outline;
}

// Checks each stage's options, and that some kernel has all of the stages that the call uses.
void check_stages(const Outline& call) {
  unsigned used = 0;
  HostStages().each([&](auto& stage) {
    const char* fault = stage.fault(call);
    TORCH_CHECK(!fault, "fusednorm: ", fault);
    used |= stage.used_by(call);
  });
  const Extent extent = !call.options.normalises ? Extent::kNothing
                        : call.options.groups    ? Extent::kGroups
                        : call.options.dim == -1 ? Extent::kLastDimension
                                                 : Extent::kOtherDimension;
  constexpr const char* kNorms[] = {"the last dimension", "another dimension than the last",
                                    "groups", "nothing"};
  const auto has_them = [&](const Combination& combination) {
    return combination.extent == extent && !(used & ~combination.stages);
  };
  TORCH_CHECK(std::any_of(std::begin(kCombinations), std::end(kCombinations), has_them),
              "fusednorm: no kernel combines these stages with a norm over ",
              kNorms[static_cast<int>(extent)], ":", feature_words(used, " "));
}

}  // namespace

Outline check_forward(const Call& call, const Outputs& given) {
  const Tensors& in = call.in;
  const Options& options = call.options;
  check_tensors(call);
  const Outline outline = outline_of(call, /*is_forward=*/true);
  check_stages(outline);
  TORCH_CHECK(
      !options.exact_sum || !given.summed.defined(),
      "fusednorm: a sum that is normalised before it is rounded cannot be written in place");
  TORCH_CHECK(
      !in.shift.defined() || in.shift.sizes() == (options.normalises ? in.scale : in.x).sizes(),
      "fusednorm: shift needs a scale of the same shape, or without a norm the input's shape");
  check_given_output(given.out, options.out_dtype, call);
  check_given_output(given.summed, options.summed_dtype, call);
  return outline;
}

Outline check_backward(const Backward& b) {
  const Tensors& in = b.call.in;
  check_tensors(b.call);
  Outline outline = outline_of(b.call, /*is_forward=*/false);
  // Forward does not keep the residual, so its presence is told from what it left behind.
  outline.has.residual = b.grad_summed.defined() || b.call.scales_branch() || b.wanted.residual;
  check_stages(outline);
  TORCH_CHECK(b.grad_out.defined(), "fusednorm: backward needs the output's gradient");
  check_operand("the output's gradient", Role::kFullSize, b.grad_out, b.call);
  check_operand("the sum's gradient", Role::kFullSize, b.grad_summed, b.call);
  check_operand("the branch", Role::kFullSize, b.branch, b.call);
  for (int id = 0; id < Id::kCount; ++id) {
    TORCH_CHECK(
        !b.wanted[id] || (in[kOperands[id].kept].defined() && kOperands[id].role < Role::kTable),
        "fusednorm: the kernels cannot give ", kOperands[id].name, " a gradient here");
  }
  TORCH_CHECK(!b.wanted.shift || b.call.options.normalises,
              "fusednorm: without a norm, the shift's gradient is the output's own");
  TORCH_CHECK(!b.wanted.branch_scale || b.branch.defined(),
              "fusednorm: branch_scale's gradient needs the branch");
  TORCH_CHECK(b.stats.defined() && b.stats.scalar_type() == at::kFloat &&
                  b.stats.device() == in.x.device() &&
                  b.stats.sizes() == at::IntArrayRef(stats_sizes(in.x, b.call.options)),
              "fusednorm: the statistics do not belong to this input");
  return outline;
}

}  // namespace fusednorm
