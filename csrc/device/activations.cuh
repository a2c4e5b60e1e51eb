// The activation functions and their slopes, for the gate, the output's activation and the groups.
#pragma once

#include "device/pack.cuh"

namespace fusednorm {

template <int N>
struct Activated {
  Values<N> value;
  Values<N> slope;
};

constexpr float kLog2OfE = 1.4426950408889634f;

template <class P>
FUSEDNORM_DEVICE float sigmoid(float x) {
  if constexpr (P::kStorage == kMixed) return 1.f / (1.f + expf(-x));
  return arch::fast_reciprocal(1.f + arch::fast_exp2(x * -kLog2OfE));
}

// The standard normal distribution's density at x.
template <class P>
FUSEDNORM_DEVICE float normal_density(float x) {
  const float square = x * x;
  return 0.39894228f * (P::kStorage == kMixed ? expf(-0.5f * square)
                                              : arch::fast_exp2(square * (-0.5f * kLog2OfE)));
}

// The share of that distribution that lies below x. With `erff`, instructions would set the time of
// a 16-bit kernel. So there the tail beyond |x| is the density times a polynomial in t, which is a
// minimax fit of Mills' ratio. Its relative error is below 7e-7 until the density underflows.
template <class P>
FUSEDNORM_DEVICE float normal_share(float x, float density) {
  if constexpr (P::kStorage == kMixed) return 0.5f * (1.f + erff(x * 0.70710678f));
  constexpr float kFromHighestPower[] = {-0.174406992f, 0.517962826f, -0.199849299f, 0.377219617f,
                                         0.199743891f,  0.269742408f, 0.262902135f};
  const float t = arch::fast_reciprocal(fmaf(fabsf(x), 0.26328125f, 1.f));
  float polynomial = kFromHighestPower[0];
#pragma unroll
  for (int i = 1; i < 7; ++i) polynomial = fmaf(polynomial, t, kFromHighestPower[i]);
  const float tail = arch::exact_product(polynomial * t, density);
  return x < 0.f ? tail : 1.f - tail;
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
    density = tabulate<N>([&](int i) { return normal_density<P>(y[i]); });
    share = tabulate<N>([&](int i) { return normal_share<P>(y[i], density[i]); });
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
