// The kernels of elementwise.h. Each thread starts all of its loads before it computes.
#include "device/activations.cuh"
#include "families/elementwise/elementwise.h"

namespace fusednorm {
namespace {

// Calls visit(turn, index) for each of the thread's vectors, of `count` in the tensor.
template <class Visit>
FUSEDNORM_DEVICE void for_each_own_vector(uint32_t count, Visit visit) {
#pragma unroll
  for (int turn = 0; turn < kElementwiseVectors; ++turn) {
    const uint32_t index =
        (blockIdx.x * kElementwiseVectors + turn) * kElementwiseThreads + threadIdx.x;
    if (index < count) visit(turn, index);
  }
}

template <class P>
FUSEDNORM_DEVICE Bits load_vector(const char* data, uint64_t index, DType dtype) {
  return P::load(data + index * (P::kSize * P::element_bytes(dtype)), dtype);
}

FUSEDNORM_KERNEL(kElementwiseThreads, 4) wide_sum(FUSEDNORM_PARAMS(WideSumParams) p) {
  using P = Pack<kMixed>;
  Bits terms[kElementwiseVectors][kMostTerms] = {};
  // Naming only the 16-bit dtypes lets the compiler drop the registers of wider loads.
  const DType dtype = p.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
  arch::wait_for_previous_kernel(), arch::admit_next_kernel();
  for_each_own_vector(p.vectors, [&](int turn, uint32_t index) {
#pragma unroll
    for (int i = 0; i < kMostTerms; ++i) {
      if (i < p.count) terms[turn][i] = load_vector<P>(p.terms[i], index, dtype);
    }
  });
  for_each_own_vector(p.vectors, [&](int turn, uint32_t index) {
    P::Vector sum = P::unpack(terms[turn][0], dtype);
#pragma unroll
    for (int i = 1; i < kMostTerms; ++i) {
      if (i < p.count) sum = sum + P::unpack(terms[turn][i], dtype);
    }
    P::store(p.out + uint64_t{index} * kVectorBytes, P::pack(sum, kMixed), kMixed);
  });
}

// One vector of a convolution's result, with the bias of its channels.
template <Format kFormat>
struct Biased {
  using P = Pack<kFormat>;
  Bits x, bias;

  // Loads the vector that goes to `index` of the output, from the second half if `is_second`.
  FUSEDNORM_DEVICE void load(const EpilogueParams& p, uint32_t index, bool is_second) {
    const uint32_t spans = p.span.quotient(index);
    const uint32_t within = index - spans * p.span.value + (is_second ? p.span.value : 0);
    const uint32_t halves = p.gating == GatingHalf::kNone ? 1 : 2;
    x = load_vector<P>(p.x, uint64_t{spans} * halves * p.span.value + within, kFormat);
    bias = p.has_channels_last ? load_vector<P>(p.bias, within, kFormat)
                               : load_vector<Scalar>(p.bias, p.channel.quotient(within), kFormat);
  }

  FUSEDNORM_DEVICE typename P::Vector value(const EpilogueParams& p) const {
    const auto biases = P::unpack(bias, kFormat);
    return P::unpack(x, kFormat) + (p.has_channels_last ? biases : splat<P::kSize>(biases[0]));
  }
};

template <Format kFormat>
FUSEDNORM_KERNEL(kElementwiseThreads, 4)
epilogue(FUSEDNORM_PARAMS(EpilogueParams) p) {
  using P = Pack<kFormat>;
  const bool is_gated = p.gating != GatingHalf::kNone;
  // The partner is the half that the gate multiplies, or else the residual, which has no bias.
  Biased<kFormat> activated[kElementwiseVectors] = {}, partner[kElementwiseVectors] = {};
  arch::wait_for_previous_kernel(), arch::admit_next_kernel();
  for_each_own_vector(p.vectors, [&](int turn, uint32_t index) {
    activated[turn].load(p, index, p.gating == GatingHalf::kSecond);
    if (is_gated) {
      partner[turn].load(p, index, p.gating == GatingHalf::kFirst);
    } else if (p.residual) {
      partner[turn].x = load_vector<P>(p.residual, index, kFormat);
    }
  });
  for_each_own_vector(p.vectors, [&](int turn, uint32_t index) {
    auto y = activated[turn].value(p);
    y = p.options.out_activation == Activation::kSigmoid ? sigmoid_or_silu<P>(y, false).value
                                                         : activate<P>(y, p.options);
    if (is_gated) {
      y = y * partner[turn].value(p);
    } else if (p.residual) {
      y = y + P::unpack(partner[turn].x, kFormat);
    }
    P::store(p.out + uint64_t{index} * kVectorBytes, P::pack(y, kFormat), kFormat);
  });
}

}  // namespace

const void* wide_sum_kernel() { return reinterpret_cast<const void*>(wide_sum); }

const void* epilogue_kernel(Format format) {
  return reinterpret_cast<const void*>(format == DType::kFloat16    ? epilogue<DType::kFloat16>
                                       : format == DType::kBFloat16 ? epilogue<DType::kBFloat16>
                                                                    : epilogue<kMixed>);
}

}  // namespace fusednorm
