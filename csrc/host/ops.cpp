#include "host/ops.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include "host/binder.h"
#include "host/dispatch.h"

namespace fusednorm {
namespace {

using at::Tensor;

// Where the eager expressions round, torch's type promotion included.
Rounding stepwise_rounding(const Tensors& in, const Formula& formula, at::ScalarType step) {
  const auto promote = [](DType dtype, const Tensor& tensor) {
    return !tensor.defined() || kernel_dtype(tensor.scalar_type()) == dtype ? dtype
                                                                            : DType::kFloat32;
  };
  const DType rounded = kernel_dtype(step);
  Rounding r;
  r.branch = promote(kernel_dtype(in[kX].scalar_type()), in[kBranchScale]);
  if (in[kScale].defined()) {
    r.affine = r.result = rounded;
    if (formula.scale_offset != 0) r.factor = kernel_dtype(in[kScale].scalar_type());
    r.modulated = promote(rounded, in[kScale]);
    return r;
  }
  const DType weighted = promote(rounded, in[kWeight]);
  const DType affine = promote(weighted, in[kBias]);
  r.normed = rounded;
  if (in[kBias].defined()) r.weighted = weighted;
  if (in[kCos].defined()) {
    r.weighted = weighted;
    r.cosine = promote(weighted, in[kCos]);
    r.sine = promote(weighted, in[kSin]);
    r.result = promote(r.cosine, in[kSin]);
  } else if (in[kGateInput].defined() && !formula.gate_first) {
    r.affine = affine;
    r.result = rounded;
  } else {
    r.result = affine;
  }
  return r;
}

void check_parameters(const Tensor& x, int64_t dim, const Tensor& weight, const Tensor& bias,
                      const Tensor& branch_scale, const Tensor& gate, const Tensor& scale,
                      bool adds) {
  check_input(x, dim);
  check_broadcasts("weight", weight, x, dim);
  check_broadcasts("bias", bias, x, dim);
  check_broadcasts("branch_scale", branch_scale, x, dim, true);
  check_full_size("gate", gate, x);
  check_broadcasts("scale", scale, x, dim);
  TORCH_CHECK(!gate.defined() || !(adds || scale.defined()),
              "fusednorm: a gate cannot be combined with a residual or a scale");
  const auto is_vector = [](const Tensor& tensor) {
    return !tensor.defined() || tensor.dim() == 1;
  };
  TORCH_CHECK(dim == -1 || (!adds && !gate.defined() && !scale.defined() && is_vector(weight) &&
                            is_vector(bias)),
              "fusednorm: only plain norms can normalise a dimension other than the last");
}

void check_only_rotates(const Formula& formula, const Tensor& weight, bool other_stages) {
  TORCH_CHECK(
      !other_stages && !formula.centre && formula.dim == -1 &&
          (!weight.defined() || weight.dim() == 1),
      "fusednorm: a rotation can follow only an RMSNorm of the last dimension and its weight");
}

void check_forward(const Tensors& in, const Formula& formula) {
  check_parameters(in[kX], formula.dim, in[kWeight], in[kBias], in[kBranchScale], in[kGateInput],
                   in[kScale], in[kResidual].defined());
  check_full_size("residual", in[kResidual], in[kX]);
  check_broadcasts("shift", in[kShift], in[kX], formula.dim);
  TORCH_CHECK(!in[kBranchScale].defined() || in[kResidual].defined(),
              "fusednorm: branch_scale needs a residual");
  TORCH_CHECK(
      !in[kShift].defined() || (in[kScale].defined() && in[kShift].sizes() == in[kScale].sizes()),
      "fusednorm: shift needs a scale of the same shape");
  if (in[kCos].defined() || in[kSin].defined()) {
    check_rotation(in[kCos], in[kSin], in[kX]);
    check_only_rotates(formula, in[kWeight],
                       in[kBias].defined() || in[kResidual].defined() || in[kGateInput].defined() ||
                           in[kScale].defined());
  }
}

bool bind_forward(Binder& binder, ForwardParams& p, const Tensors& in, const ForwardResult& out) {
  binder.input(p.x, in[kX]);
  binder.input(p.residual, in[kResidual]);
  binder.input(p.gate, in[kGateInput]);
  binder.trailing(p.weight, in[kWeight]);
  binder.trailing(p.bias, in[kBias]);
  const auto factor = [&](Operand& operand, const Tensor& tensor) {
    // A sample's own factor is full-size when the sample has one token. Staged, an fp32 one would
    // take the mixed format, and that token's bits would differ from those in a sequence.
    const bool per_sample = tensor.defined() && (tensor.dim() < 2 || tensor.size(-2) == 1);
    if (per_sample && tensor.scalar_type() != in[kX].scalar_type()) {
      binder.trailing(operand, tensor);
    } else {
      binder.either(operand, tensor);
    }
  };
  factor(p.branch_scale, in[kBranchScale]), factor(p.scale, in[kScale]),
      factor(p.shift, in[kShift]);
  binder.table(p.cos, in[kCos]);
  binder.table(p.sin, in[kSin]);
  if (!p.quantisation.values) binder.output(p.out, out.out);
  binder.output(p.summed, out.summed);
  binder.trailing(p.stats, out.stats);
  return binder.layout().collapse(p.shape);
}

bool bind_backward(Binder& binder, BackwardParams& p, SharedGradients& shared,
                   const Tensor& grad_out, const Tensor& grad_summed, const Saved& saved,
                   const Tensors& grads) {
  binder.input(p.x, saved.normalised);
  binder.input(p.grad_out, grad_out);
  binder.input(p.grad_summed, grad_summed);
  binder.input(p.gate, saved.gate);
  binder.trailing(p.stats, saved.stats);
  binder.trailing(p.weight, saved.weight, true);
  binder.trailing(p.bias, saved.bias, true);
  binder.either(p.scale, saved.scale, true);
  binder.either(p.branch_scale, saved.branch_scale, grads[kBranchScale].defined());
  if (grads[kBranchScale].defined()) binder.input(p.branch, saved.branch);
  binder.table(p.cos, saved.cos);
  binder.table(p.sin, saved.sin);

  binder.output(p.grad_x, grads[kX]);
  if (!grads[kResidual].is_same(grads[kX])) binder.output(p.grad_residual, grads[kResidual]);
  binder.output(p.grad_gate, grads[kGateInput]);
  binder.trailing(shared.weight, grads[kWeight]);
  binder.trailing(shared.bias, grads[kBias]);
  binder.trailing(p.scale.staged() ? p.grad_scale : shared.scale, grads[kScale]);
  binder.trailing(p.scale.staged() ? p.grad_shift : shared.shift, grads[kShift]);
  binder.trailing(p.branch_scale.staged() ? p.grad_branch_scale : shared.branch_scale,
                  grads[kBranchScale]);
  return binder.layout().collapse(p.shape);
}

// Calls attempt(out, conform) until it finds rows that it can address: in place, then with the
// inputs copied to out's layout, then through a stand-in for `out` with contiguous rows.
template <class Attempt>
void with_addressable_rows(const Tensor& out, int64_t dim, bool written, Attempt attempt) {
  if (attempt(out, false) || attempt(out, true)) return;
  const Tensor stand_in = at::empty(out.movedim(dim, -1).sizes(), out.options()).movedim(-1, dim);
  TORCH_CHECK(attempt(stand_in, true), "fusednorm: the operands broadcast in too many patterns");
  if (written) out.copy_(stand_in);
}

void check_backward(const Tensor& grad_out, const Tensor& grad_summed, const Saved& saved,
                    const Formula& formula, const GradientDtypes& wanted) {
  const Tensor& x = saved.normalised;
  const bool adds = grad_summed.defined() || saved.branch_scale.defined() || wanted[kResidual];
  check_parameters(x, formula.dim, saved.weight, saved.bias, saved.branch_scale, saved.gate,
                   saved.scale, adds);
  if (saved.cos.defined() || saved.sin.defined()) {
    check_rotation(saved.cos, saved.sin, x);
    check_only_rotates(
        formula, saved.weight,
        adds || saved.bias.defined() || saved.gate.defined() || saved.scale.defined());
  }
  TORCH_CHECK(!wanted[kCos] && !wanted[kSin],
              "fusednorm: the kernels give cos and sin no gradient");
  TORCH_CHECK(grad_out.defined(), "fusednorm: backward needs the output's gradient");
  check_full_size("the output's gradient", grad_out, x);
  check_full_size("the sum's gradient", grad_summed, x);
  check_full_size("the branch", saved.branch, x);
  TORCH_CHECK(!wanted[kBranchScale] || saved.branch.defined(),
              "fusednorm: branch_scale's gradient needs the branch");
  const Tensor& stats = saved.stats;
  TORCH_CHECK(stats.defined() && stats.scalar_type() == at::kFloat &&
                  stats.device() == x.device() &&
                  stats.sizes() == at::IntArrayRef(stats_sizes(x, formula)),
              "fusednorm: the statistics do not belong to this input");
}

Tensors empty_gradients(const Tensor& grad_out, const Saved& saved, int64_t dim,
                        const GradientDtypes& wanted, bool in_place) {
  const Tensor& x = saved.normalised;
  const Tensor* const shapes[] = {&x,          &saved.weight, &saved.bias, &x, &saved.branch_scale,
                                  &saved.gate, &saved.scale,  &saved.scale};
  Tensors grads;
  for (int i = 0; i < kCos; ++i) {
    if (!wanted[i]) continue;
    TORCH_CHECK(shapes[i]->defined(), "fusednorm: a gradient is wanted for an absent operand");
    kernel_dtype(*wanted[i]);
    if (i == kX) {
      // A rotation reads columns of grad_out that other threads own.
      const bool reuse = in_place && !saved.cos.defined() && grad_out.scalar_type() == *wanted[i] &&
                         (dim == -1 ? grad_out.is_contiguous()
                                    : grad_out.is_non_overlapping_and_dense() &&
                                          grad_out.strides() == x.strides());
      if (reuse) grad_out.mutable_data_ptr();  // Gives a copy-on-write tensor its own memory.
      grads[i] = reuse ? grad_out : empty_output(x, dim, *wanted[i]);
    } else if (i == kResidual && wanted[kX] == wanted[i] && !saved.branch_scale.defined()) {
      grads[i] = grads[kX];
    } else {
      grads[i] = allocate(shapes[i]->sizes(), *wanted[i], x);
    }
  }
  return grads;
}

// `quantise(out)` completes the description of an FP8 output, or returns an empty one. With an
// `explanation` to fill in, nothing is launched.
template <class Quantise>
ForwardResult run_checked(const Tensors& in, const Formula& formula, const ForwardDtypes& dtypes,
                          bool keep_stats, Quantise quantise, std::string* explanation = nullptr) {
  const Tensor& x = in[kX];
  const Rounding rounding = dtypes.step ? stepwise_rounding(in, formula, *dtypes.step) : Rounding{};
  const c10::DeviceGuard guard(x.device());
  ForwardResult result;
  result.out = empty_output(x, formula.dim, dtypes.out);
  if (in[kResidual].defined()) {
    TORCH_CHECK(dtypes.summed, "fusednorm: a residual needs a dtype for the sum");
    result.summed = empty_output(x, formula.dim, *dtypes.summed);
  }
  if (keep_stats) result.stats = empty_stats(result.out, formula);
  if (x.numel() == 0) {
    if (keep_stats) result.stats.zero_();
    return result;
  }

  with_addressable_rows(result.out, formula.dim, true, [&](const Tensor& out, bool conform) {
    ForwardParams params;
    params.quantisation = quantise(out);
    Binder binder(out, formula.dim, conform);
    if (!bind_forward(binder, params, in, {out, result.summed, result.stats})) return false;
    params.options = kernel_options(formula, in[kCos]);
    params.rounding = rounding;
    const Plan plan = plan_forward(params, binder.has_contiguous_rows(), x.get_device());
    if (explanation) {
      *explanation = describe(plan) + (binder.copied() ? ", after a copy of the input" : "");
    } else {
      launch_forward(params, plan, x.get_device());
    }
    return true;
  });
  return result;
}

}  // namespace

ForwardResult forward(const Tensors& in, const Formula& formula, const ForwardDtypes& dtypes,
                      bool keep_stats) {
  check_forward(in, formula);
  return run_checked(in, formula, dtypes, keep_stats, [](const Tensor&) { return Quantisation{}; });
}

QuantisedResult quantised_forward(const Tensors& in, const Formula& formula,
                                  const ForwardDtypes& dtypes, const Tensor& scale,
                                  std::optional<int64_t> group_size) {
  const Tensor& x = in[kX];
  check_forward(in, formula);
  check_given_scale(scale, x);
  const bool e5m2 = dtypes.out == at::kFloat8_e5m2;
  TORCH_CHECK(e5m2 || dtypes.out == at::kFloat8_e4m3fn,
              "fusednorm: FP8 output is float8_e4m3fn or float8_e5m2, not ", dtypes.out);
  TORCH_CHECK(!group_size ||
                  (!scale.defined() && *group_size == kScaleGroup && x.size(-1) % kScaleGroup == 0),
              "fusednorm: scales per group need no given scale, and rows made of groups of ",
              kScaleGroup);

  Tensor scales = scale;
  if (!scale.defined()) {
    at::DimVector sizes(x.sizes());
    sizes.back() = group_size ? sizes.back() / kScaleGroup : 1;
    scales = at::empty(sizes, x.options().dtype(at::kFloat));
    if (x.numel() == 0) scales.fill_(kLeastScale);
  }
  const Scaling scaling = scale.defined() ? Scaling::kGiven
                          : group_size    ? Scaling::kPerGroup
                                          : Scaling::kPerRow;
  ForwardResult result = run_checked(in, formula, dtypes, false, [&](const Tensor& out) {
    return Quantisation{static_cast<char*>(out.mutable_data_ptr()),
                        const_cast<float*>(scales.const_data_ptr<float>()), scaling, e5m2};
  });
  return {std::move(result.out), std::move(scales), std::move(result.summed)};
}

Tensors backward(const Tensor& grad_out, const Tensor& grad_summed, const Saved& given,
                 const Formula& formula, const GradientDtypes& wanted, bool in_place) {
  check_backward(grad_out, grad_summed, given, formula, wanted);
  const Tensor& x = given.normalised;
  const c10::DeviceGuard guard(x.device());
  Tensors grads = empty_gradients(grad_out, given, formula.dim, wanted, in_place);
  if (x.numel() == 0) {
    for (const Tensor& grad : grads) {
      if (grad.defined()) grad.zero_();
    }
    return grads;
  }

  Saved saved = given;
  // A pair of statistics is read in one access.
  if (!saved.stats.is_non_overlapping_and_dense() || saved.stats.stride(-1) != 1 ||
      saved.stats.storage_offset() % 2 != 0) {
    saved.stats = saved.stats.clone(at::MemoryFormat::Contiguous);
  }
  // The kernels sum over rows only, so a scale with one column gets its gradient per column first.
  Tensors targets = grads;
  const bool sums_columns = wanted[kBranchScale] && saved.branch_scale.size(-1) != x.size(-1);
  if (sums_columns) {
    at::DimVector sizes(saved.branch_scale.sizes());
    sizes.back() = x.size(-1);
    saved.branch_scale = saved.branch_scale.expand(sizes);
    targets[kBranchScale] = allocate(sizes, at::kFloat, x);
  }

  // With no input gradient to write, only the layout that it would have matters.
  const Tensor order =
      wanted[kX]
          ? grads[kX]
          : empty_output(at::empty_strided(x.sizes(), x.strides(), x.options().device(at::kMeta)),
                         formula.dim, x.scalar_type());
  with_addressable_rows(
      order, formula.dim, wanted[kX].has_value(), [&](const Tensor& out, bool conform) {
        BackwardParams params;
        SharedGradients shared;
        Binder binder(out, formula.dim, conform);
        if (wanted[kX] && !out.is_same(order)) targets[kX] = out;
        if (!bind_backward(binder, params, shared, grad_out, grad_summed, saved, targets)) {
          return false;
        }
        params.options = kernel_options(formula, saved.cos);
        BackwardLaunch launch(params, shared, binder.layout().group_rows(),
                              binder.has_contiguous_rows(), x.get_device());
        const int64_t floats = launch.scratch_floats();
        const Tensor scratch = floats ? allocate({floats}, at::kFloat, x) : Tensor();
        launch.run(floats ? scratch.mutable_data_ptr<float>() : nullptr);
        return true;
      });
  if (sums_columns) {
    grads[kBranchScale] = targets[kBranchScale].sum(-1, true).to(*wanted[kBranchScale]);
  }
  if (grads[kX].is_same(grad_out) && !grad_out.is_inference()) {
    grad_out.unsafeGetTensorImpl()->bump_version();
  }
  return grads;
}

std::string explain(const Tensors& in, const Formula& formula, const ForwardDtypes& dtypes) {
  check_forward(in, formula);
  std::string text = "no kernel: the input is empty";
  run_checked(in, formula, dtypes, false, [](const Tensor&) { return Quantisation{}; }, &text);
  return text;
}

}  // namespace fusednorm
