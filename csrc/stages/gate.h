// The host half of the gate: a factor of act(gate), on x if `gate_first` and else on the output.
#pragma once

#include "stages/host.h"

namespace fusednorm {

struct GateHost : HostHooks {
  // Without a norm, stepwise rounding rounds the activation to this dtype.
  DType factor_rounding = DType::kFloat32;

  static unsigned used_by(const Outline& call) { return call.has.gate ? kGate : 0u; }

  static const char* fault(const Outline& call) {
    const Activation kind = call.options.activation;
    if (!call.has.gate || kind == Activation::kSilu || kind == Activation::kSigmoid) return nullptr;
    if (call.options.normalises) return "a gate's activation must be silu or sigmoid";
    const bool is_valid = kind != Activation::kNone && kind != Activation::kLeakyRelu;
    return is_valid ? nullptr
                    : "a gate's activation must be silu, sigmoid, gelu, gelu_tanh or relu";
  }

  void set_up_forward(const Outline& call, ForwardBase& p, Needs& needs) {
    needs.features |= kGate;
    needs.main_streams = 2;
    if (!call.step_dtype || call.options.gate_first) return;
    if (!call.options.normalises) {
      factor_rounding = p.gate.dtype;
      p.rounding.result = promoted(p.x.dtype, p.gate);
      return;
    }
    p.rounding.affine = p.rounding.result;
    p.rounding.result = *call.step_dtype;
  }

  void set_up_backward(const Outline&, BackwardBase&, Needs& needs) { needs.features |= kGate; }
};

}  // namespace fusednorm
