// The host half of the residual add: summed = residual + branch, where the branch is x after
// dropout (dropout.h), times branch_gain, times branch_scale. The sum is normalised in x's place.
#pragma once

#include "stages/host.h"

namespace fusednorm {

struct AddHost : HostHooks {
  // Stepwise rounding rounds the products with branch_gain and with branch_scale to these dtypes.
  DType gain_rounding = DType::kFloat32, scale_rounding = DType::kFloat32;
  Operand summed;       // Forward writes the sum here.
  Operand grad_summed;  // Backward adds this to the gradient that comes through the norm.
  Operand branch;       // This is forward's x, which only the gradient of branch_scale needs.

  static unsigned used_by(const Outline& call) {
    if (!call.has.residual) return 0;
    return kAdd | (call.options.branch_gain != 1 ? kBranchGain : 0u) |
           (call.options.exact_sum ? kExactSum : 0u);
  }

  static const char* fault(const Outline& call) {
    const Options& options = call.options;
    if (!call.is_forward) return nullptr;
    const bool scales = call.has.branch_scale || call.has.seed || options.branch_gain != 1;
    if (call.has.residual ? options.summed_dtype == TorchDType::kNone : scales)
      return "a factor of the branch needs a residual, and a residual needs a dtype for the sum";
    if (options.exact_sum && (!call.has.residual || scales))
      return "only a plain sum can be normalised before it is rounded";
    return nullptr;
  }

  void set_up_forward(const Outline& call, ForwardBase& p, Needs& needs) {
    needs.features |= used_by(call);
    needs.add(kBranchScale, call.has.branch_scale);
    needs.add(kRowScale, p.branch_scale.is_one_per_row());
    needs.main_streams = 2;
    if (!call.step_dtype) return;
    gain_rounding = p.x.dtype;
    scale_rounding = needs.round_to(promoted(p.x.dtype, p.branch_scale));
  }

  // A plain sum needs no feature in backward if only the norm read it. Then x and the residual
  // share one gradient, which the norm's own kernel writes.
  void set_up_backward(const Outline&, BackwardBase& p, Needs& needs) {
    needs.add(kAdd, grad_summed || p.grad.residual || p.branch_scale);
    needs.add(kAdd | kBranchGain, p.options.branch_gain != 1);
    needs.add(kRowScale, p.branch_scale.is_one_per_row());
    needs.add(kBranchGradient, bool(branch));
  }

  static void list_gradients(const BackwardBase& p, SummedGradients& gradients) {
    gradients.add(p.grad.branch_scale, {kBranchScaleSum});
  }

  template <class Visit>
  void for_each_input(Visit visit) {
    visit(grad_summed);
    visit(branch);
  }
  template <class Visit>
  void for_each_output(Visit visit) {
    visit(summed);
  }
};

}  // namespace fusednorm
