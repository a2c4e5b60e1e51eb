// The statistics of a row, and the normalisation and its derivative in terms of them.
#pragma once

#include "device/pack.cuh"

namespace fusednorm {

struct Moments {
  float mean;
  float rstd;

  FUSEDNORM_DEVICE float normalise(float x) const { return arch::exact_product(x - mean, rstd); }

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
  return {centre ? sums.x * p.shape.inverse_width : 0.f, sums.y * p.shape.inverse_width};
}

// The statistics take two passes. The first finds a rough mean; the second sums deviations from it
// and their squares. That keeps the variance of a row whose mean dwarfs its spread, and measures
// the first pass's rounding error. RMSNorm is the second pass alone, about zero.
//
// Both passes see the row times `zoom`, a power of two. It is 1 unless the squares left fp32's
// range, in which case the passes are repeated once.
struct MomentFinder {
  float zoom = 1.f;
  float rough = 0.f;

  FUSEDNORM_DEVICE void add_value(float2& sums, float x) const { sums.x = fmaf(x, zoom, sums.x); }
  FUSEDNORM_DEVICE void set_rough(float2 sums, const KernelParams& p) {
    rough = arch::exact_product(sums.x, p.shape.inverse_width);
  }
  FUSEDNORM_DEVICE float deviation(float x) const { return fmaf(x, zoom, -rough); }
  static FUSEDNORM_DEVICE void add_deviation(float2& sums, float deviation) {
    sums = {sums.x + deviation, fmaf(deviation, deviation, sums.y)};
  }

  // Returns whether the passes should be repeated, with the zoom that it has set.
  FUSEDNORM_DEVICE bool finish(float2 sums, const KernelParams& p, Moments& moments) {
    const float eps = p.options.eps;
    const float error = p.options.centre ? sums.x * p.shape.inverse_width : 0.f;
    const float spread = fmaf(-error, error, sums.y * p.shape.inverse_width);
    const float variance = spread < 0.f ? 0.f : spread;  // Keeps a NaN.
    const float mean = rough + error;
    if (zoom != 1.f) {
      // Zoomed out, eps may underflow, and it is all that a constant row has.
      const float rstd =
          variance == 0.f ? rsqrtf(eps) : rsqrtf(variance + eps * zoom * zoom) * zoom;
      moments = {mean * (zoom > 1.f ? 1.f / kZoomIn : 1.f / kZoomOut), rstd};
      return false;
    }
    moments = {mean, rsqrtf(variance + eps)};
    if (!(fabsf(spread) < 0x1p126f)) {
      zoom = kZoomOut;
    } else if (variance + eps < 0x1p-100f && fabsf(mean) < 1.f) {
      zoom = kZoomIn;
    }
    return zoom != 1.f;
  }

  static constexpr float kZoomOut = 0x1p-82f;  // The largest row's squares then sum to below 2^124.
  static constexpr float kZoomIn = 0x1p64f;  // The smallest normal number's square is then normal.
};

FUSEDNORM_DEVICE void store_moments(char* target, const Moments& moments, bool centre) {
  if (centre) {
    *arch::as_global(reinterpret_cast<float2*>(target)) = {moments.mean, moments.rstd};
  } else {
    *arch::as_global(reinterpret_cast<float*>(target)) = moments.rstd;
  }
}

FUSEDNORM_DEVICE Moments load_moments(const void* source, bool centre) {
  if (!centre) return {0.f, *static_cast<const float*>(source)};
  const float2 pair = *static_cast<const float2*>(source);
  return {pair.x, pair.y};
}

}  // namespace fusednorm
