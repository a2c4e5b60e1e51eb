// The device half of FP8 output: y * (1 / scale), saturated. The scale is either given or found.
// One that is found maps the largest magnitude of a row, or of a span of its columns, to the FP8
// dtype's largest number.
#pragma once

#include <cuda_fp8.h>

#include "device/reduce.cuh"
#include "stages/hooks.cuh"

namespace fusednorm {

// This passes over a NaN, which then spoils only its own element.
template <int N>
FUSEDNORM_DEVICE float largest_magnitude(const Values<N>& values, float largest = 0.f) {
#pragma unroll
  for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

FUSEDNORM_DEVICE float scale_for(float largest, const QuantiseHost& q) {
  const float scale =
      fmaxf(arch::exact_product(largest, q.output.e5m2 ? 1.f / 57344.f : 1.f / 448.f), kLeastScale);
  return bit_cast<float>((bit_cast<uint32_t>(scale) + q.rounded_up) & ~q.rounded_up);
}

template <__nv_fp8_interpretation_t kEncoding, int N>
FUSEDNORM_DEVICE Bits to_fp8(const Values<N>& values) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const uint32_t pair =
        __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, kEncoding);
    words[i / 4] |= pair << (i % 4 * 8);
  }
  return {words[0], words[1], 0, 0};
}

template <bool kIsUnaligned, int N>
FUSEDNORM_DEVICE void store_fp8(char* place, const Coordinate& at, const Values<N>& values,
                                bool e5m2) {
  const Bits bits = e5m2 ? to_fp8<__NV_E5M2>(values) : to_fp8<__NV_E4M3>(values);
  char* target = arch::as_global(place);
  if (!kIsUnaligned || (at.remaining >= N && reinterpret_cast<uintptr_t>(target) % N == 0)) {
    store_bytes<N>(target, bits);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t word = i < 4 ? bits.x : bits.y;
      if (i < at.remaining) target[i] = static_cast<char>(word >> (i % 4 * 8));
    }
  }
}

// The values are first rounded to x's dtype, as the unfused norm's are.
template <class Row>
struct QuantiseForward : ForwardHooks<Row> {
  using ForwardHooks<Row>::p, ForwardHooks<Row>::row;
  using P = typename Row::Pack;
  using Vector = typename Row::Vector;
  static constexpr int N = P::kSize;

  FUSEDNORM_DEVICE QuantiseForward(const ForwardParams& p, const Row& row)
      : ForwardHooks<Row>(p, row), early_values_(Row::kIsShort ? own_values() : nullptr) {}

  // The stage stands in as its own `Input`, for the scale that the caller gave.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_input(Visit visit) {
    visit(*this);
  }
  FUSEDNORM_DEVICE void locate() const { arch::have_ready(early_values_, p.fp8_scale.data); }
  FUSEDNORM_DEVICE void fetch() {
    if (scaling() == Scaling::kGiven)
      given_ = *arch::as_global(reinterpret_cast<const float*>(p.fp8_scale.data));
  }
  FUSEDNORM_DEVICE void prefetch() const {}
  FUSEDNORM_DEVICE void settle() { inverse_of_given_ = 1.f / given_; }

  template <class Values>
  FUSEDNORM_DEVICE void store(RowReducer& reducer, Values values) const {
    const Fp8Output& output = p.stages.quantise.output;
    char* out = Row::kIsShort ? early_values_ : own_values();
    const auto write = [&](const Coordinate& at, const Vector& y, float inverse_scale) {
      store_fp8<Row::kIsUnaligned>(Row::place(out, 1, at), at, y * splat<N>(inverse_scale),
                                   Row::has(kE5m2) && output.e5m2);
    };
    float* scales = output.scales + row_number() * output.row_stride;
    if (scaling() == Scaling::kPerRow) return store_with_row_scale(reducer, values, write, scales);
    if (Row::has(kFoundScale)) return store_in_one_pass(values, write, scales);
    row.for_each_vector(
        [&](const Coordinate& at) { write(at, rounded(values(at)), inverse_of_given_); });
  }

 private:
  FUSEDNORM_DEVICE Scaling scaling() const {
    return Row::has(kFoundScale) ? p.stages.quantise.scaling : Scaling::kGiven;
  }
  static FUSEDNORM_DEVICE uint64_t row_number() { return blockIdx.x * blockDim.y + threadIdx.y; }
  FUSEDNORM_DEVICE char* own_values() const {
    return arch::opaque_global(p.stages.quantise.output.values +
                               row_number() * static_cast<unsigned>(p.shape.width));
  }

  FUSEDNORM_DEVICE Vector rounded(const Vector& y) const {
    return P::round(y, P::resolve(p.x.dtype));
  }

  // The values wait in x's place while the row's largest is found.
  template <class Values, class Write>
  FUSEDNORM_DEVICE void store_with_row_scale(RowReducer& reducer, Values values, Write write,
                                             float* scale_out) const {
    float largest = 0.f;
    row.for_each_vector([&](const Coordinate& at) {
      const Vector y = values(at);
      row.keep(p.x, at, P::pack(y, p.x.dtype));
      largest = largest_magnitude(row.mask(y, at), largest);
    });
    largest = rounded(splat<N>(largest))[0];  // Rounding keeps the order, so it can come last.
    const float scale = scale_for(reducer.largest(largest), p.stages.quantise);
    if (row.leads()) *arch::as_global(scale_out) = scale;
    const float inverse = 1.f / scale;
    row.for_each_vector([&](const Coordinate& at) {
      write(at, Row::kIsStreaming ? rounded(values(at)) : row.read(p.x, at), inverse);
    });
  }

  // The scale is given, or each span has one. The planner then puts a span in adjacent lanes.
  template <class Values, class Write>
  FUSEDNORM_DEVICE void store_in_one_pass(Values values, Write write, float* scales) const {
    constexpr int kSpanLanes = kScaleSpan / N;
    const QuantiseHost& q = p.stages.quantise;
    float inverse = inverse_of_given_;
    row.for_each_vector_together([&](const Coordinate& at) {
      const Vector y = at.remaining > 0 ? rounded(values(at)) : splat<N>(0.f);
      if (scaling() == Scaling::kPerSpan) {
        const float scale = scale_for(reduce_lanes(largest_magnitude(y), kSpanLanes, Larger{}), q);
        if (at.remaining > 0 && threadIdx.x % kSpanLanes == 0) {
          const uint64_t span = static_cast<unsigned>(at.column) / kScaleSpan;
          *arch::as_global(scales + span * q.output.span_stride) = scale;
        }
        inverse = 1.f / scale;
      }
      if (at.remaining > 0) write(at, y, inverse);
    });
  }

  char* early_values_;  // A short kernel works out the output's address ahead of time.
  float given_ = 1.f, inverse_of_given_ = 1.f;
};

}  // namespace fusednorm
