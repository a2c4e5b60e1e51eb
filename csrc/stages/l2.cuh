// The device half of the L2 norm: n = x / max(length, eps) * gain. The host half makes the
// statistic 1 / length. That is saved unclamped, so that backward can tell which rows were clamped.
#pragma once

#include "stages/hooks.cuh"

namespace fusednorm {

template <class Params>
FUSEDNORM_DEVICE bool is_clamped(const Params& p, Moments moments) {
  return p.options.l2 && moments.rstd > p.stages.l2.most_rstd;
}

template <class Row>
struct L2Forward : ForwardHooks<Row> {
  using ForwardHooks<Row>::ForwardHooks, ForwardHooks<Row>::p;
  using Vector = typename Row::Vector;

  FUSEDNORM_DEVICE Moments applied(Moments found) const {
    return is_clamped(p, found) ? Moments{0.f, p.stages.l2.most_rstd} : found;
  }

  FUSEDNORM_DEVICE Vector scaled(Vector normed) const {
    if (!p.options.l2) return normed;
    return Row::round(normed, p.rounding.normed) * splat<Row::N>(p.options.gain);
  }
};

template <class Row>
struct L2Backward : BackwardHooks<Row> {
  // Backward takes the gain as part of n, which makes the weight's gradient come out right.
  static FUSEDNORM_DEVICE Moments applied(const BackwardParams& p, Moments saved) {
    if (!p.options.l2) return saved;
    return {0.f, (is_clamped(p, saved) ? p.stages.l2.most_rstd : saved.rstd) * p.options.gain};
  }

  // A clamped row was divided by a constant, so no gradient flows through its length.
  static FUSEDNORM_DEVICE float2 through_moments(const BackwardParams& p, Moments saved,
                                                 float2 means) {
    if (!p.options.l2) return means;
    const float inverse_gain = p.stages.l2.inverse_gain;
    return {0.f, is_clamped(p, saved) ? 0.f : means.y * inverse_gain * inverse_gain};
  }
};

}  // namespace fusednorm
