// The host half of modulation, as in adaLN: y * (scale + scale_offset) + shift, where y is the
// norm's output with its weight and bias. Without a norm it is a scaled residual add, and the shift
// is the residual.
#pragma once

#include "stages/host.h"

namespace fusednorm {

struct ModulateHost : HostHooks {
  DType factor_rounding = DType::kFloat32;   // For scale + scale_offset.
  DType product_rounding = DType::kFloat32;  // For y times that.

  static unsigned used_by(const Outline& call) { return call.has.scale ? kModulate : 0u; }

  static const char* fault(const Outline& call) {
    return call.is_forward && call.has.shift && !call.has.scale ? "shift needs a scale" : nullptr;
  }

  // The eager expression uses one of torch's norms, which rounds only once, after its bias.
  void round_stepwise(DType step, const Operand& scale, const Options& options, Rounding& of_norm) {
    of_norm = {};
    of_norm.affine = of_norm.result = step;
    if (scale && options.scale_offset != 0) factor_rounding = scale.dtype;
    if (scale && scale.dtype == step) product_rounding = step;
  }

  void set_up_forward(const Outline& call, ForwardBase& p, Needs& needs) {
    needs.features |= kModulate;
    if (!call.options.normalises) needs.main_streams = 2;  // The shift is then full-size.
    if (call.step_dtype) round_stepwise(*call.step_dtype, p.scale, call.options, p.rounding);
    needs.round_to(factor_rounding);
  }

  void set_up_backward(const Outline&, BackwardBase& p, Needs& needs) {
    // Without a norm, the other kernels have no gain for a shared scale either.
    needs.add(kFullScale, p.scale.is_full_size() || !p.options.normalises);
  }

  // The kernels leave a scale that rows share out of their column sums, so it is put back here.
  // With A the sum of g * n and B the sum of g over a cohort, and s its scale + scale_offset:
  //   weight: s A    bias: s B    scale: weight A + bias B    shift: B
  static void list_gradients(const BackwardBase& p, SummedGradients& gradients) {
    if (!p.scale || p.scale.is_full_size()) return;
    for (SummedGradient& of_affine : gradients) {
      of_affine.terms[0].factor = &p.scale;
      of_affine.terms[0].offset = p.options.scale_offset;
    }
    std::optional<SummedGradient::Term> through_bias;
    if (p.bias) through_bias = {kGradSum, &p.bias};
    gradients.add(p.grad.scale, {kNormedSum, &p.weight, p.options.weight_offset}, through_bias);
    gradients.add(p.grad.shift, {kGradSum});
  }
};

}  // namespace fusednorm
