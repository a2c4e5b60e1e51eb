// The host half of dropout on the residual branch. The add applies it: see dropout.cuh.
#pragma once

#include <algorithm>

#include "stages/host.h"

namespace fusednorm {

struct DropoutHost : HostHooks {
  uint32_t threshold = 0;            // An element is dropped if its random word is less than this.
  float kept_scale = 0.f;            // The other elements are multiplied by this.
  DType rounding = DType::kFloat32;  // Stepwise rounding rounds that product to this dtype.

  static unsigned used_by(const Outline& call) { return call.has.seed ? kDropout : 0u; }

  static const char* fault(const Outline& call) {
    const double p = call.options.dropout_p;
    const bool is_valid = call.has.seed ? p >= 0 && p <= 1 : p == 0;
    return is_valid ? nullptr : "dropout needs a seed, and a probability from 0 to 1";
  }

  void set_up_forward(const Outline& call, ForwardBase& p, Needs& needs) {
    set_up(call.options.dropout_p, needs);
    if (call.step_dtype) rounding = p.x.dtype;
  }

  void set_up_backward(const Outline& call, BackwardBase&, Needs& needs) {
    set_up(call.options.dropout_p, needs);
  }

 private:
  void set_up(double probability, Needs& needs) {
    needs.features |= kAdd | kDropout;
    threshold = static_cast<uint32_t>(std::min(probability * 0x1p32, 0x1p32 - 1));
    kept_scale = probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0.f;
  }
};

}  // namespace fusednorm
