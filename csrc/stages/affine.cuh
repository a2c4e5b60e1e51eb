// The weight and bias. Each is passed as a function that reads it, called only if it is present.
#pragma once

#include "device/pack.cuh"

namespace fusednorm {

// weight + weight_offset, or ones.
template <int N, bool kOffsets = true, class Read>
FUSEDNORM_DEVICE Values<N> effective_weight(const KernelParams& p, Read weight) {
  if (!p.weight) return splat<N>(1.f);
  return kOffsets ? weight() + p.options.weight_offset : weight();
}

template <class P, bool kOffsets = true, class Read>
FUSEDNORM_DEVICE typename P::Vector apply_weight(typename P::Vector y, const ForwardParams& p,
                                                 Read weight) {
  y = P::round(y, p.rounding.normed);
  if (p.weight)
    y = P::round(y * effective_weight<P::kSize, kOffsets>(p, weight), p.rounding.weighted);
  return y;
}

template <class P, bool kOffsets = true, class ReadWeight, class ReadBias>
FUSEDNORM_DEVICE typename P::Vector apply_affine(typename P::Vector y, const ForwardParams& p,
                                                 ReadWeight weight, ReadBias bias) {
  y = apply_weight<P, kOffsets>(y, p, weight);
  if (p.bias) y = y + bias();
  return y;
}

// In a 16-bit format the store itself is this rounding.
template <class P>
FUSEDNORM_DEVICE typename P::Vector round_result(const typename P::Vector& y,
                                                 const ForwardParams& p) {
  return P::kStorage == kMixed ? P::round(y, p.rounding.result) : y;
}

}  // namespace fusednorm
