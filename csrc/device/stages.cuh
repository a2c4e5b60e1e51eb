// The elementwise stages around the normalisation. `read(operand)` gives an operand's values at the
// vector in hand.
#pragma once

#include "device/pack.cuh"

namespace fusednorm {

template <class P, class Read>
FUSEDNORM_DEVICE typename P::Vector add_residual(typename P::Vector x, typename P::Vector residual,
                                                 const ForwardParams& p, Read read) {
  if (p.branch_scale) x = P::round(x * read(p.branch_scale), p.rounding.branch);
  return residual + x;
}

template <int N>
struct Gate {
  Values<N> value;
  Values<N> slope;
};

template <class P>
FUSEDNORM_DEVICE Gate<P::kSize> activate(const typename P::Vector& gate, Activation activation) {
  constexpr int N = P::kSize;
  const Values<N> sigmoid = tabulate<N>([&](int i) {
    return P::kStorage == kMixed ? 1.f / (1.f + expf(-gate[i])) : arch::fast_sigmoid(gate[i]);
  });
  if (activation == Activation::kSigmoid) {
    return {sigmoid, tabulate<N>([&](int i) { return sigmoid[i] * (1.f - sigmoid[i]); })};
  }
  return {gate * sigmoid,
          tabulate<N>([&](int i) { return sigmoid[i] * fmaf(gate[i], 1.f - sigmoid[i], 1.f); })};
}

// weight + weight_offset, or ones.
template <int N, class Read>
FUSEDNORM_DEVICE Values<N> effective_weight(const KernelParams& p, Read read) {
  return p.weight ? read(p.weight) + p.options.weight_offset : splat<N>(1.f);
}

template <class P, class Read>
FUSEDNORM_DEVICE typename P::Vector apply_affine(typename P::Vector y, const ForwardParams& p,
                                                 Read read) {
  y = P::round(y, p.rounding.normed);
  if (p.weight) y = P::round(y * effective_weight<P::kSize>(p, read), p.rounding.weighted);
  if (p.bias) y = y + read(p.bias);
  return y;
}

template <class P, class Read>
FUSEDNORM_DEVICE typename P::Vector modulate(typename P::Vector y, const ForwardParams& p,
                                             Read read) {
  const auto factor = P::round(read(p.scale) + p.options.scale_offset, p.rounding.factor);
  y = P::round(y * factor, p.rounding.modulated);
  return p.shift ? y + read(p.shift) : y;
}

// In a 16-bit format the store itself is this rounding.
template <class P>
FUSEDNORM_DEVICE typename P::Vector round_result(const typename P::Vector& y,
                                                 const ForwardParams& p) {
  return P::kStorage == kMixed ? P::round(y, p.rounding.result) : y;
}

}  // namespace fusednorm
