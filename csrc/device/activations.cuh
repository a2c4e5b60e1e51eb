// The activation functions and their slopes, for the gate, the output's activation and the groups.
#pragma once

#include "device/pack.cuh"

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

// Scales `values` by the slope of ReLU or leaky ReLU at `y`. A slope of zero selects zero instead
// of multiplying, because a value may be infinite. The gradient that sqrt(relu(y)) sends back is
// infinite wherever y is negative.
template <int N>
FUSEDNORM_DEVICE Values<N> rectify(const Values<N>& values, const Values<N>& y,
                                   const Options& options) {
  const float slope = options.out_activation == Activation::kRelu ? 0.f : options.negative_slope;
  return tabulate<N>(
      [&](int i) { return y[i] <= 0.f ? (slope == 0.f ? 0.f : values[i] * slope) : values[i]; });
}

FUSEDNORM_DEVICE bool is_rectifier(Activation kind) {
  return kind == Activation::kRelu || kind == Activation::kLeakyRelu;
}

// The value and slope of every activation but the rectifiers.
template <class P>
FUSEDNORM_DEVICE Activated<P::kSize> smooth_activation(const typename P::Vector& y,
                                                       Activation kind) {
  constexpr int N = P::kSize;
  if (kind == Activation::kNone) return {y, splat<N>(1.f)};
  if (kind == Activation::kSilu) return sigmoid_or_silu<P>(y, true);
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

template <class P>
FUSEDNORM_DEVICE Values<P::kSize> activate(const typename P::Vector& y, const Options& options) {
  return is_rectifier(options.out_activation)
             ? rectify(y, y, options)
             : smooth_activation<P>(y, options.out_activation).value;
}

// The gradient of the activation's input `y`, given `grad`, that of its output.
template <class P>
FUSEDNORM_DEVICE Values<P::kSize> activation_gradient(const typename P::Vector& grad,
                                                      const typename P::Vector& y,
                                                      const Options& options) {
  return is_rectifier(options.out_activation)
             ? rectify(grad, y, options)
             : grad * smooth_activation<P>(y, options.out_activation).slope;
}

}  // namespace fusednorm
