// The host half of the norm itself, with its weight and bias. Every call has it.
#pragma once

#include "stages/host.h"

namespace fusednorm {

struct AffineHost : HostHooks {
  void set_up_forward(const Outline& call, ForwardBase& p, Needs& needs) {
    set_up(p, needs);
    needs.add(kWeightOffset, p.options.weight_offset != 0);
    needs.add(kBias, call.has.bias);
    if (!call.step_dtype) return;
    // The eager expression is `weight * n.to(step_dtype) + bias`, under torch's type promotion.
    const DType weighted = promoted(*call.step_dtype, p.weight);
    needs.features |= kStepwise;
    needs.allows_packed = *call.step_dtype == p.x.dtype;
    p.rounding.normed = *call.step_dtype;
    if (p.bias) p.rounding.weighted = weighted;
    p.rounding.result = promoted(weighted, p.bias);
  }

  void set_up_backward(const Outline&, BackwardBase& p, Needs& needs) { set_up(p, needs); }

  static void list_gradients(const BackwardBase& p, SummedGradients& gradients) {
    gradients.add(p.grad.weight, {kNormedSum});
    gradients.add(p.grad.bias, {kGradSum});
  }

 private:
  static void set_up(KernelParams& p, Needs& needs) {
    needs.add(kCentre, p.options.centre);
    // Adding minus zero changes no bit, so kernels that skip the addition agree with the rest.
    if (p.options.weight_offset == 0 || !p.weight) p.options.weight_offset = -0.f;
  }
};

}  // namespace fusednorm
