// An activation on the output. Backward recomputes its input, so nothing is saved for it.
#pragma once

#include "stages/gate.cuh"

namespace fusednorm {

template <class P>
FUSEDNORM_DEVICE Activated<P::kSize> activate(const typename P::Vector& y, const Options& options) {
  constexpr int N = P::kSize;
  const Activation kind = options.out_activation;
  if (kind == Activation::kNone) return {y, splat<N>(1.f)};
  if (kind == Activation::kSilu) return sigmoid_or_silu<P>(y, true);
  if (kind == Activation::kRelu || kind == Activation::kLeakyRelu) {
    const float below = kind == Activation::kRelu ? 0.f : options.negative_slope;
    const Values<N> slope = tabulate<N>([&](int i) { return y[i] > 0.f ? 1.f : below; });
    return {y * slope, slope};
  }
  // Both forms of GELU are y * share(y).
  Values<N> share, density;
  if (kind == Activation::kGelu) {
    share = tabulate<N>([&](int i) { return 0.5f * (1.f + erff(y[i] * 0.70710678f)); });
    density = tabulate<N>([&](int i) { return 0.39894228f * expf(-0.5f * y[i] * y[i]); });
  } else {
    constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
    const Values<N> square = y * y;
    share = tabulate<N>([&](int i) { return sigmoid<P>(y[i] * fmaf(kCubic, square[i], kLinear)); });
    density = tabulate<N>([&](int i) {
      return share[i] * (1.f - share[i]) * fmaf(3 * kCubic, fminf(square[i], 1e4f), kLinear);
    });
  }
  return {y * share, multiply_add(y, density, share)};
}

template <class Row>
struct Activate : Hooks<Row> {
  using P = typename Row::Pack;
  using Vector = typename Row::Vector;

  static FUSEDNORM_DEVICE auto after(const ForwardParams& p, const Row&) {
    return [&](const Vector& y, const Coordinate&) {
      return activate<P>(P::round(y, p.rounding.result), p.options).value;
    };
  }

  template <class Affine>
  FUSEDNORM_DEVICE Vector through_after(const Site<Row>& s, Vector grad, Affine affine) {
    return grad * activate<P>(affine(), s.p.options).slope;
  }
};

}  // namespace fusednorm
