// The statistics of a row, and the normalisation and its derivative in terms of them.
#pragma once

#include "device/pack.cuh"

namespace fusednorm {

struct alignas(8) Moments {
  float mean;
  float rstd;

  FUSEDNORM_DEVICE float normalise(float x) const { return arch::exact_product(x - mean, rstd); }

  template <int N>
  FUSEDNORM_DEVICE Values<N> normalise(const Values<N>& x) const {
    return tabulate<N>([&](int i) { return normalise(x[i]); });
  }

  // The gradient of x, given g, the gradient of n, and the row's means of g and of g * n.
  FUSEDNORM_DEVICE float input_gradient(float g, float n, float2 means) const {
    return arch::exact_product(fmaf(-n, means.y, g - means.x), rstd);
  }
};

// Adds one element to the two row sums that input_gradient needs.
FUSEDNORM_DEVICE void add_gradient_terms(float2& sums, float g, float n) {
  sums = {sums.x + g, fmaf(g, n, sums.y)};
}

FUSEDNORM_DEVICE float2 gradient_means(float2 sums, const KernelParams& p, bool centre) {
  return {centre ? arch::exact_product(sums.x, p.shape.inverse_width) : 0.f,
          arch::exact_product(sums.y, p.shape.inverse_width)};
}

// Finds a row's mean and rstd. Each pass over the row sums d = x * zoom - pivot, and its square.
// The first has a zoom of 1 and a pivot of 0, and is enough for nearly every row. Another follows
// only where that would be inaccurate. If the mean is large enough to cancel digits of the
// variance, it becomes the pivot. If the squares leave fp32's range, the zoom becomes a power of
// two that brings them back.
struct MomentFinder {
  // Enough for one zoom and for the pivot to reach the nearest fp32 number to the mean.
  static constexpr int kMaxRetries = 4;

  float zoom = 1.f;
  float pivot = 0.f;

  FUSEDNORM_DEVICE float deviation(float x) const { return fmaf(x, zoom, -pivot); }
  static FUSEDNORM_DEVICE void add(float2& sums, float deviation) {
    sums = {sums.x + deviation, fmaf(deviation, deviation, sums.y)};
  }

  // Sets `moments` from a pass's sums, and returns whether another pass would do better. Once it
  // has returned false, further passes change nothing.
  FUSEDNORM_DEVICE bool refine(float2 sums, const KernelParams& p, bool centres, Moments& moments) {
    const float eps = p.options.eps;
    const float square = arch::exact_product(sums.y, p.shape.inverse_width);
    const float offset = centres ? arch::exact_product(sums.x, p.shape.inverse_width) : 0.f;
    const float difference = fmaf(-offset, offset, square);
    const float variance = difference < 0.f ? 0.f : difference;  // Keeps a NaN.
    const float mean = pivot + offset;
    const bool zoomed = zoom != 1.f;
    if (zoomed) {
      // Zoomed out, eps may underflow, and it is all that a constant row has.
      moments = {mean * (zoom > 1.f ? 1.f / kZoomIn : 1.f / kZoomOut),
                 variance == 0.f ? rsqrtf(eps) : rsqrtf(variance + eps * zoom * zoom) * zoom};
    } else {
      moments = {mean, rsqrtf(variance + eps)};
    }

    const bool overflows = !zoomed & !(square < 0x1p126f);
    const bool cancels = (2.f * offset * offset > variance) & (mean != pivot);
    const bool underflows = !zoomed & (variance + eps < 0x1p-100f) & (fabsf(mean) < 1.f);
    if (!(overflows | cancels | underflows)) return false;
    if (overflows) {
      zoom = kZoomOut, pivot = 0.f;
    } else if (cancels) {
      pivot = mean;
    } else {
      zoom = kZoomIn, pivot = mean * kZoomIn;
    }
    return true;
  }

 private:
  static constexpr float kZoomOut = 0x1p-82f;  // The widest row's squares then sum to below 2^124.
  static constexpr float kZoomIn = 0x1p64f;    // The least normal number's square is then normal.
};

FUSEDNORM_DEVICE void store_moments(char* target, const Moments& moments, bool centre) {
  if (centre) {
    *arch::as_global(reinterpret_cast<float2*>(target)) = {moments.mean, moments.rstd};
  } else {
    *arch::as_global(reinterpret_cast<float*>(target)) = moments.rstd;
  }
}

FUSEDNORM_DEVICE void fetch_moments(void* slot, const char* source, bool centre) {
  if (centre) {
    arch::copy_async<float2>(slot, source);
  } else {
    arch::copy_async<float>(slot, source);
  }
}

FUSEDNORM_DEVICE Moments load_moments(const void* source, bool centre) {
  if (!centre) return {0.f, *static_cast<const float*>(source)};
  const float2 pair = *static_cast<const float2*>(source);
  return {pair.x, pair.y};
}

}  // namespace fusednorm
