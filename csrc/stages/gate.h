// The host half of the gate: a factor of act(gate), on x if `gate_first` and else on the output.
#pragma once

#include "stages/host.h"

namespace fusednorm {

struct GateHost : HostHooks {
  static unsigned used_by(const Outline& call) { return call.has.gate ? kGate : 0u; }

  static const char* fault(const Outline& call) {
    const Activation kind = call.options.activation;
    const bool is_valid =
        !call.has.gate || kind == Activation::kSilu || kind == Activation::kSigmoid;
    return is_valid ? nullptr : "a gate's activation must be silu or sigmoid";
  }

  void set_up_forward(const Outline& call, ForwardBase& p, Needs& needs) {
    needs.features |= kGate;
    needs.main_streams = 2;
    if (!call.step_dtype || call.options.gate_first) return;
    p.rounding.affine = p.rounding.result;
    p.rounding.result = *call.step_dtype;
  }

  void set_up_backward(const Outline&, BackwardBase&, Needs& needs) { needs.features |= kGate; }
};

}  // namespace fusednorm
