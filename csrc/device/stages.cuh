// The elementwise stages around the normalisation. An operand that may be absent is passed as a
// function that reads its values, which is called only if it is present.
#pragma once

#include "device/pack.cuh"

namespace fusednorm {

template <class P, class Read>
FUSEDNORM_DEVICE typename P::Vector add_residual(typename P::Vector x, typename P::Vector residual,
                                                 const ForwardParams& p, Read branch_scale) {
  if (p.branch_scale) x = P::round(x * branch_scale(), p.rounding.branch);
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

template <class P, class ReadScale, class ReadShift>
FUSEDNORM_DEVICE typename P::Vector modulate(typename P::Vector y, const ForwardParams& p,
                                             ReadScale scale, ReadShift shift) {
  const auto factor = P::round(scale() + p.options.scale_offset, p.rounding.factor);
  y = P::round(P::round(y, p.rounding.affine) * factor, p.rounding.modulated);
  return p.shift ? y + shift() : y;
}

// Whether modulate rounds every step to the format's own 16-bit dtype, and reads nothing wider.
template <class P>
FUSEDNORM_DEVICE bool modulates_in_pairs(const ForwardParams& p) {
  return p.rounding.modulated == P::kStorage && (!p.shift || p.shift.dtype == P::kStorage);
}

// The same bits as modulate gives then, in a fifth of the instructions.
template <class P, class ReadScale, class ReadShift>
FUSEDNORM_DEVICE typename P::Vector modulate_pairs(const typename P::Vector& y,
                                                   const ForwardParams& p, ReadScale scale,
                                                   ReadShift shift) {
  const auto sum = [](auto a, auto b) { return __hadd2_rn(a, b); };
  const auto product = [](auto a, auto b) { return __hmul2_rn(a, b); };
  const Bits offset = P::pack(splat<P::kSize>(p.options.scale_offset), P::kStorage);
  Bits bits = P::pairwise(product, P::pack(y, P::kStorage), P::pairwise(sum, scale(), offset));
  if (p.shift) bits = P::pairwise(sum, bits, shift());
  return P::unpack(bits, P::kStorage);
}

// In a 16-bit format the store itself is this rounding.
template <class P>
FUSEDNORM_DEVICE typename P::Vector round_result(const typename P::Vector& y,
                                                 const ForwardParams& p) {
  return P::kStorage == kMixed ? P::round(y, p.rounding.result) : y;
}

}  // namespace fusednorm
