// x + pre_bias is normalised in x's place. Backward adds again, so the sum is never stored.
#pragma once

#include "stages/stage.cuh"

namespace fusednorm {

template <class Row>
struct PreBias : Hooks<Row> {
  using Vector = typename Row::Vector;

  static FUSEDNORM_DEVICE auto before(const ForwardParams& p, const Row& row) {
    return [&](const Vector& x, const Coordinate& at) { return added(p, row, at, x); };
  }

  FUSEDNORM_DEVICE Vector recompute(const Site<Row>& s, Vector x) {
    return added(s.p, s.row, s.at, x);
  }

  template <class Affine, class Sum>
  FUSEDNORM_DEVICE Vector through_before(const Site<Row>& s, Vector grad, Affine, Sum sum) const {
    if (s.p.grad.pre_bias) sum(kBranchSum, grad);
    return grad;
  }

 private:
  static FUSEDNORM_DEVICE Vector added(const KernelParams& p, const Row& row, const Coordinate& at,
                                       const Vector& x) {
    if (!p.pre_bias) return x;
    const Vector sum = x + row.load({p.pre_bias, p.pre_bias.data}, at);
    return rounds_biased(p.options) ? Row::Pack::round(sum, p.x.dtype) : sum;
  }
};

}  // namespace fusednorm
