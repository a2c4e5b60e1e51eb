// The device half of the bias before the norm. Backward adds it again, so the sum is never stored.
#pragma once

#include "stages/hooks.cuh"

namespace fusednorm {

template <class Row>
FUSEDNORM_DEVICE auto with_pre_bias(const typename Row::Vector& x, const KernelParams& p,
                                    const Row& row, const Coordinate& at) {
  if (!p.pre_bias) return x;
  const auto sum = x + row.load({p.pre_bias, p.pre_bias.data}, at);
  return rounds_biased(p.options) ? Row::Pack::round(sum, p.x.dtype) : sum;
}

template <class Row>
struct PreBiasForward : ForwardHooks<Row> {
  using ForwardHooks<Row>::ForwardHooks;

  FUSEDNORM_DEVICE auto before() const {
    return [this](const typename Row::Vector& x, const Coordinate& at) {
      return with_pre_bias(x, this->p, this->row, at);
    };
  }
};

template <class Row>
struct PreBiasBackward : BackwardHooks<Row> {
  using Vector = typename Row::Vector;
  using Here = BackwardVector<Row>;

  FUSEDNORM_DEVICE Vector recompute(const Here& here, Vector x) {
    return with_pre_bias(x, here.p, here.row, here.at);
  }

  template <class Affine, class Sums>
  FUSEDNORM_DEVICE Vector through_before(const Here& here, Vector grad, Affine, Sums& sums) const {
    if (here.p.grad.pre_bias) sums.add_to_columns(kPreBiasSum, grad);
    return grad;
  }
};

}  // namespace fusednorm
