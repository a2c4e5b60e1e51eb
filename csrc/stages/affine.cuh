// The device half of the weight and the bias.
#pragma once

#include "device/traits.cuh"
#include "stages/all.h"

namespace fusednorm {

// Returns weight + weight_offset, or ones if there is no weight. `read()` loads the weight.
template <int N, class Read>
FUSEDNORM_DEVICE Values<N> effective_weight(const KernelParams& p, Read read) {
  return p.weight ? read() + p.options.weight_offset : splat<N>(1.f);
}

// Returns normed * weight + bias. Each parameter converts to whether it is present, and gives its
// values when it is called with `at`.
template <class Row, class Weight, class Bias, class At>
FUSEDNORM_DEVICE auto apply_affine(const typename Row::Vector& normed, const ForwardParams& p,
                                   const Weight& weight, const Bias& bias, const At& at) {
  using P = typename Row::Pack;
  if constexpr (Row::kIsPacked) {
    static_assert(!Row::has(kBias | kWeightOffset));
    const Packed<P::kStorage> y{P::pack(normed, P::kStorage)};
    return weight ? y * weight.packed(at) : y;
  } else {
    auto y = Row::round(normed, p.rounding.normed);
    if (weight) {
      const auto factor =
          Row::has(kWeightOffset) ? weight(at) + p.options.weight_offset : weight(at);
      y = Row::round(y * factor, p.rounding.weighted);
    }
    return bias ? y + bias(at) : y;
  }
}

// Applies stepwise rounding to the result. In a 16-bit format the store itself does that.
template <class Row, class Result>
FUSEDNORM_DEVICE Result round_result(const Result& y, const ForwardParams& p) {
  return Row::Pack::kStorage == kMixed ? Row::round(y, p.rounding.result) : y;
}

}  // namespace fusednorm
