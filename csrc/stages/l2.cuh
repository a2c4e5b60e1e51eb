// n = x / max(length, eps) * gain. The host makes the statistic 1 / length, and that is what is
// saved: unclamped, so that backward can tell which rows were clamped.
#pragma once

#include "stages/stage.cuh"

namespace fusednorm {

template <class Row>
struct L2 : Hooks<Row> {
  using Vector = typename Row::Vector;

  static FUSEDNORM_DEVICE Moments applied(const ForwardParams& p, Moments found) {
    return is_clamped(p, found) ? Moments{0.f, p.most_rstd} : found;
  }

  static FUSEDNORM_DEVICE Vector scaled(const ForwardParams& p, Vector normed) {
    if (!p.options.l2) return normed;
    return Row::Pack::round(normed, p.rounding.normed) * splat<Row::N>(p.options.gain);
  }

  // Backward takes the gain as part of n, which makes the weight's gradient come out right.
  static FUSEDNORM_DEVICE Moments applied(const BackwardParams& p, Moments saved) {
    if (!p.options.l2) return saved;
    return {0.f, (is_clamped(p, saved) ? p.most_rstd : saved.rstd) * p.options.gain};
  }

  static FUSEDNORM_DEVICE float2 through_moments(const BackwardParams& p, Moments saved,
                                                 float2 means) {
    if (!p.options.l2) return means;
    return {0.f, is_clamped(p, saved) ? 0.f : means.y * p.inverse_gain * p.inverse_gain};
  }

 private:
  static FUSEDNORM_DEVICE bool is_clamped(const KernelParams& p, Moments moments) {
    return p.options.l2 && moments.rstd > p.most_rstd;
  }
};

}  // namespace fusednorm
