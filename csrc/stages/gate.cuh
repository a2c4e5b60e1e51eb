// A factor of act(gate): on x if `gate_first`, else on the output.
#pragma once

#include "stages/stage.cuh"

namespace fusednorm {

template <int N>
struct Activated {
  Values<N> value;
  Values<N> slope;
};

template <class P>
FUSEDNORM_DEVICE float sigmoid(float x) {
  return P::kStorage == kMixed ? 1.f / (1.f + expf(-x)) : arch::fast_sigmoid(x);
}

template <class P>
FUSEDNORM_DEVICE Activated<P::kSize> sigmoid_or_silu(const typename P::Vector& x, bool silu) {
  constexpr int N = P::kSize;
  const Values<N> s = tabulate<N>([&](int i) { return sigmoid<P>(x[i]); });
  if (!silu) return {s, tabulate<N>([&](int i) { return s[i] * (1.f - s[i]); })};
  return {x * s, tabulate<N>([&](int i) { return fmaf(fmaf(-x[i], s[i], x[i]), s[i], s[i]); })};
}

template <class Row>
struct Gate : Hooks<Row> {
  using P = typename Row::Pack;
  using Vector = typename Row::Vector;

  template <class Visit>
  static FUSEDNORM_DEVICE void inputs(const KernelParams& p, Visit visit) {
    visit(p.gate);
  }

  static FUSEDNORM_DEVICE auto before(const ForwardParams& p, const Row& row) {
    return [&](const Vector& x, const Coordinate& at) {
      return p.gate && p.options.gate_first ? x * read(p, row, at).value : x;
    };
  }

  static FUSEDNORM_DEVICE auto after(const ForwardParams& p, const Row& row) {
    return [&](const Vector& y, const Coordinate& at) {
      if (!p.gate || p.options.gate_first) return y;
      return P::round(y, p.rounding.affine) * read(p, row, at).value;
    };
  }

  FUSEDNORM_DEVICE Vector recompute(const Site<Row>& s, Vector x) {
    x_ = x;
    if (!s.p.gate) return x;
    gate_ = read(s.p, s.row, s.at);
    return s.p.options.gate_first ? x * gate_.value : x;
  }

  template <class Affine>
  FUSEDNORM_DEVICE Vector through_after(const Site<Row>& s, Vector grad, Affine) {
    grad_out_ = grad;
    return s.p.gate && !s.p.options.gate_first ? grad * gate_.value : grad;
  }

  template <class Affine, class Sum>
  FUSEDNORM_DEVICE Vector through_before(const Site<Row>& s, Vector grad, Affine affine,
                                         Sum) const {
    if (!s.p.gate) return grad;
    const bool first = s.p.options.gate_first;
    s.write(s.p.grad.gate, (first ? grad * x_ : grad_out_ * affine()) * gate_.slope);
    return first ? grad * gate_.value : grad;
  }

 private:
  static FUSEDNORM_DEVICE auto read(const KernelParams& p, const Row& row, const Coordinate& at) {
    return sigmoid_or_silu<P>(row.read(p.gate, at), p.options.activation == Activation::kSilu);
  }

  Activated<P::kSize> gate_{};
  Vector x_, grad_out_;
};

}  // namespace fusednorm
