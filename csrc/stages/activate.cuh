// The device half of the activation on the output. Backward recomputes the activation's input, so
// nothing is saved for it.
#pragma once

#include "device/activations.cuh"
#include "stages/hooks.cuh"

namespace fusednorm {

template <class Row>
struct ActivateForward : ForwardHooks<Row> {
  using ForwardHooks<Row>::ForwardHooks, ForwardHooks<Row>::p;

  FUSEDNORM_DEVICE auto after() const {
    return [this](const typename Row::Vector& y, const Coordinate&) {
      return activate<typename Row::Pack>(Row::round(y, p.rounding.result), p.options);
    };
  }
};

template <class Row>
struct ActivateBackward : BackwardHooks<Row> {
  using Vector = typename Row::Vector;

  template <class Affine>
  FUSEDNORM_DEVICE Vector through_after(const BackwardVector<Row>& here, Vector grad,
                                        Affine affine) {
    return activation_gradient<typename Row::Pack>(grad, affine(), here.p.options);
  }
};

}  // namespace fusednorm
