// The host half of the bias that comes before the norm: x + pre_bias is normalised in x's place.
#pragma once

#include "stages/host.h"

namespace fusednorm {

// Whether x + pre_bias is rounded to x's dtype.
FUSEDNORM_INLINE bool rounds_biased(const Options& options) {
  return options.biased_dtype != TorchDType::kNone;
}

struct PreBiasHost : HostHooks {
  static unsigned used_by(const Outline& call) { return call.has.pre_bias ? kPreBias : 0u; }

  static const char* fault(const Outline& call) {
    return rounds_biased(call.options) && !call.has.pre_bias ? "biased_dtype needs a pre_bias"
                                                             : nullptr;
  }

  void set_up_forward(const Outline&, ForwardBase&, Needs& needs) { needs.features |= kPreBias; }
  void set_up_backward(const Outline&, BackwardBase&, Needs& needs) { needs.features |= kPreBias; }

  static void list_gradients(const BackwardBase& p, SummedGradients& gradients) {
    gradients.add(p.grad.pre_bias, {kPreBiasSum});
  }
};

}  // namespace fusednorm
