// FP8 output: y * (1 / scale), saturated. The scale is given, or else is what takes the largest
// magnitude of a row or a group to the format's largest number.
#pragma once

#include <cuda_fp8.h>

#include "device/reduce.cuh"
#include "stages/stage.cuh"

namespace fusednorm {

// Passes over a NaN, which then spoils only its own element.
template <int N>
FUSEDNORM_DEVICE float largest_magnitude(const Values<N>& values, float largest = 0.f) {
#pragma unroll
  for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

FUSEDNORM_DEVICE float scale_for(float largest, const Quantisation& q) {
  const float scale =
      fmaxf(arch::exact_product(largest, q.e5m2 ? 1.f / 57344.f : 1.f / 448.f), kLeastScale);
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
FUSEDNORM_DEVICE void store_fp8(char* row, const Coordinate& at, const Values<N>& values,
                                bool e5m2) {
  const Bits bits = e5m2 ? to_fp8<__NV_E5M2>(values) : to_fp8<__NV_E4M3>(values);
  char* target = arch::as_global(row + static_cast<unsigned>(at.column));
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

template <class Row>
struct Quantise : Ends<Row> {
  // The values are first rounded to x's dtype, as the unfused norm's are.
  template <class Output>
  static FUSEDNORM_DEVICE void store(const ForwardParams& p, const Row& row, Moments,
                                     RowReducer& reducer, Output output) {
    using P = typename Row::Pack;
    const uint32_t index = blockIdx.x * blockDim.y + threadIdx.y;
    constexpr int N = P::kSize;
    const Quantisation& q = p.quantisation;
    const DType dtype = p.x.dtype;
    char* values =
        arch::keep_global(q.values + uint64_t{index} * static_cast<unsigned>(p.shape.width));
    const auto store = [&](const Coordinate& at, const Values<N>& y, float inverse) {
      store_fp8<Row::kIsUnaligned>(values, at, y * splat<N>(inverse), q.e5m2);
    };
    const auto rounded = [&](const Coordinate& at) {
      return P::round(output(at), P::resolve(dtype));
    };

    if (q.scaling == Scaling::kPerRow) {
      float largest = 0.f;
      row.for_each_vector([&](const Coordinate& at) {
        const Values<N> y = output(at);
        row.keep(p.x, at, P::pack(y, dtype));
        largest = largest_magnitude(row.mask(y, at), largest);
      });
      largest = P::round(splat<N>(largest), P::resolve(dtype))[0];  // Rounding keeps the order.
      const float scale = scale_for(reducer.largest(largest), q);
      if (row.leads()) *arch::as_global(q.scales + index) = scale;
      const float inverse = 1.f / scale;
      row.for_each_vector([&](const Coordinate& at) {
        store(at, Row::kIsStreaming ? rounded(at) : row.read(p.x, at), inverse);
      });
      return;
    }

    // The planner gives a row at least this many threads, so a group lies in adjacent lanes.
    constexpr int kGroupLanes = kScaleGroup / N;
    const bool grouped = q.scaling == Scaling::kPerGroup;
    float* scales = q.scales + uint64_t{index} * q.row_stride;
    float inverse = grouped ? 0.f : 1.f / *arch::as_global(q.scales);
    row.for_each_vector_together([&](const Coordinate& at) {
      const Values<N> y = at.remaining > 0 ? rounded(at) : splat<N>(0.f);
      if (grouped) {
        const float scale = scale_for(reduce_lanes(largest_magnitude(y), kGroupLanes, Larger{}), q);
        if (at.remaining > 0 && threadIdx.x % kGroupLanes == 0) {
          const uint64_t group = static_cast<unsigned>(at.column) / kScaleGroup;
          *arch::as_global(scales + group * q.group_stride) = scale;
        }
        inverse = 1.f / scale;
      }
      if (at.remaining > 0) store(at, y, inverse);
    });
  }
};

}  // namespace fusednorm
