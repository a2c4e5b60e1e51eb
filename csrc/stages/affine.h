// The host half of the norm itself, with its weight and bias. Every call has it, even one
// whose option `normalises` switches it off.
#pragma once

#include "stages/host.h"

namespace fusednorm {

// A row without a norm is cut into segments, one for each row of the grid.
constexpr int64_t kMaxWidthWithoutNorm = int64_t{1} << 25;

struct AffineHost : HostHooks {
  static const char* fault(const Outline& call) {
    const Options& options = call.options;
    if (options.normalises) return nullptr;
    if (call.has.weight || call.has.bias || call.has.positions || options.centre ||
        options.groups || options.head_size || options.gate_first || options.dim != -1)
      return "a call without a norm takes no option of a norm's";
    return call.width > kMaxWidthWithoutNorm ? "without a norm, the limit of the width is 33554432"
                                             : nullptr;
  }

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
    needs.add(kNoNorm, !p.options.normalises);
    needs.add(kCentre, p.options.centre);
    // Adding minus zero changes no bit, so kernels that skip the addition agree with the rest.
    if (p.options.weight_offset == 0 || !p.weight) p.options.weight_offset = -0.f;
  }
};

}  // namespace fusednorm
