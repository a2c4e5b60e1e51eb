// The device half of the gate: a factor of act(gate), on x if `gate_first` and else on the output.
#pragma once

#include "access/input.cuh"
#include "device/activations.cuh"
#include "stages/hooks.cuh"

namespace fusednorm {

template <class Row>
FUSEDNORM_DEVICE auto activated_gate(const typename Row::Vector& gate, const Options& options) {
  using P = typename Row::Pack;
  const Activation kind = options.activation;
  if constexpr (Row::has(kNoNorm)) {
    if (kind == Activation::kGelu || kind == Activation::kGeluTanh)
      return smooth_activation<P>(gate, kind);
    if (kind == Activation::kRelu) {
      return Activated<Row::N>{
          tabulate<Row::N>([&](int i) { return gate[i] <= 0.f ? 0.f : gate[i]; }),
          tabulate<Row::N>([&](int i) { return gate[i] <= 0.f ? 0.f : 1.f; })};
    }
  }
  return sigmoid_or_silu<P>(gate, kind == Activation::kSilu);
}

template <class Row>
struct GateForward : ForwardHooks<Row> {
  using ForwardHooks<Row>::p;
  using Vector = typename Row::Vector;

  FUSEDNORM_DEVICE GateForward(const ForwardParams& p, const Row& row)
      : ForwardHooks<Row>(p, row), gate_(row, p.gate) {}

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_input(Visit visit) {
    visit(gate_);
  }

  FUSEDNORM_DEVICE auto before() const {
    return [this](const Vector& x, const Coordinate& at) {
      return p.gate && p.options.gate_first ? x * factor(at) : x;
    };
  }

  FUSEDNORM_DEVICE auto after() const {
    return [this](const Vector& y, const Coordinate& at) {
      return p.gate && !p.options.gate_first ? Row::round(y, p.rounding.affine) * factor(at) : y;
    };
  }

 private:
  FUSEDNORM_DEVICE Vector factor(const Coordinate& at) const {
    const Vector value = activated_gate<Row>(gate_.reader()(at), p.options).value;
    return Row::has(kNoNorm) ? Row::round(value, p.stages.gate.factor_rounding) : value;
  }

  Input<Row> gate_;
};

template <class Row>
struct GateBackward : BackwardHooks<Row> {
  using Vector = typename Row::Vector;
  using Here = BackwardVector<Row>;

  template <class Visit>
  static FUSEDNORM_DEVICE void for_each_input(const BackwardParams& p, Visit visit) {
    visit(p.gate, kNoPrefetch);
  }

  FUSEDNORM_DEVICE Vector recompute(const Here& here, Vector x) {
    x_ = x;
    if (!here.p.gate) return x;
    gate_ = activated_gate<Row>(here.read(here.p.gate), here.p.options);
    return here.p.options.gate_first ? x * gate_.value : x;
  }

  template <class Affine>
  FUSEDNORM_DEVICE Vector through_after(const Here& here, Vector grad, Affine) {
    grad_out_ = grad;
    return here.p.gate && !here.p.options.gate_first ? grad * gate_.value : grad;
  }

  template <class Affine, class Sums>
  FUSEDNORM_DEVICE Vector through_before(const Here& here, Vector grad, Affine affine,
                                         Sums&) const {
    if (!here.p.gate) return grad;
    const bool first = here.p.options.gate_first;
    const Vector of_factor = first ? grad * x_ : grad_out_ * affine();
    // ReLU selects, because an infinite gradient times a slope of zero would be NaN.
    const bool selects = Row::has(kNoNorm) && here.p.options.activation == Activation::kRelu;
    const auto selected = [&](int i) { return gate_.slope[i] == 0.f ? 0.f : of_factor[i]; };
    here.write(here.p.grad.gate, selects ? tabulate<Row::N>(selected) : of_factor * gate_.slope);
    return first ? grad * gate_.value : grad;
  }

 private:
  Activated<Row::N> gate_{};
  Vector x_, grad_out_;
};

}  // namespace fusednorm
