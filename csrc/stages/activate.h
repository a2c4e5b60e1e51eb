// The host half of the activation on the output.
#pragma once

#include "stages/host.h"

namespace fusednorm {

struct ActivateHost : HostHooks {
  static unsigned used_by(const Outline& call) {
    return call.options.out_activation != Activation::kNone ? kActivate : 0u;
  }

  static const char* fault(const Outline& call) {
    return call.options.out_activation == Activation::kSigmoid
               ? "out_activation cannot be sigmoid, which only a gate has"
               : nullptr;
  }

  void set_up_forward(const Outline&, ForwardBase&, Needs& needs) { needs.features |= kActivate; }
  void set_up_backward(const Outline&, BackwardBase&, Needs& needs) { needs.features |= kActivate; }
};

}  // namespace fusednorm
