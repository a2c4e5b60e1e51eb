// The host half of the L2 norm: n = x / max(length, eps) * gain.
#pragma once

#include <cmath>

#include "stages/host.h"

namespace fusednorm {

struct L2Host : HostHooks {
  float most_rstd = 0.f;     // This is 1 / eps, at which the statistic is clamped.
  float inverse_gain = 0.f;  // This is 1 / gain, or 0 for a gain of 0.

  static unsigned used_by(const Outline& call) { return call.options.l2 ? kL2 : 0u; }

  static const char* fault(const Outline& call) {
    return call.options.l2 && call.options.centre ? "an L2 norm is not centred" : nullptr;
  }

  void set_up_forward(const Outline&, ForwardBase& p, Needs& needs) { set_up(p, needs); }
  void set_up_backward(const Outline&, BackwardBase& p, Needs& needs) { set_up(p, needs); }

 private:
  // An RMSNorm that has no eps, and takes a sum where it would take a mean, finds 1 / length.
  void set_up(KernelParams& p, Needs& needs) {
    needs.features |= kL2;
    most_rstd = p.options.eps > 0 ? 1 / p.options.eps : INFINITY;
    inverse_gain = p.options.gain == 0 ? 0 : 1 / p.options.gain;
    p.options.eps = 0;
    p.shape.inverse_width = 1;
  }
};

}  // namespace fusednorm
