// How the group kernels apply their stages. Those before the activation are folded into a few
// coefficients for each channel of each sample, so that an element costs the same with or without
// them. A `Tile` here is a GroupTile (tile.cuh) or a Slab (slab.cuh).
#pragma once

#include "device/pack.cuh"
#include "families/group/group.h"

namespace fusednorm {

// One value of a per-channel operand. Making it starts the load, and only `or_else` waits for it.
class ChannelValue {
 public:
  FUSEDNORM_DEVICE ChannelValue(const Operand& operand, uint32_t sample, uint32_t channel)
      : operand_(operand) {
    if (!operand) return;
    const char* row = operand.data + sample * operand.row_strides[kRowDims - 1];
    bits_ = Scalar::load(row + channel * operand.column_stride, operand.dtype);
  }

  // Converting in every way and selecting one result is quicker than branching on the dtype.
  FUSEDNORM_DEVICE float or_else(float if_absent) const {
    float value = Scalar::unpack(bits_, DType::kFloat32)[0];
    const float half = Scalar::unpack(bits_, DType::kFloat16)[0];
    const float bfloat = Scalar::unpack(bits_, DType::kBFloat16)[0];
    value = operand_.dtype == DType::kFloat16 ? half : value;
    value = operand_.dtype == DType::kBFloat16 ? bfloat : value;
    return operand_ ? value : if_absent;
  }

 private:
  const Operand& operand_;
  Bits bits_{};
};

// Stepwise rounding rounds before it modulates, so forward cannot fold the modulation in.
FUSEDNORM_DEVICE bool modulates_apart(const GroupParams& p) {
  return p.scale && p.rounding.affine != DType::kFloat32;
}

// The stages of one channel of one sample. The compiler drops the loads that a caller does not use.
struct ChannelStages {
  float pre_bias = 0.f, scale = 0.f, shift = 0.f;
  // The weight, the bias and, with `modulates`, the modulation come to n * gain + offset.
  float gain = 0.f, offset = 0.f;
  // This is how far pre_bias moves the channel, relative to the first channel of its group. What
  // the whole group shares changes no output, so it is left out of the stored mean, where it would
  // only cost digits.
  float mean_shift = 0.f;

  ChannelStages() = default;
  FUSEDNORM_DEVICE ChannelStages(const GroupParams& p, uint32_t sample, uint32_t channel,
                                 bool modulates = true) {
    // All the loads start before any is used, so that their latencies overlap.
    const ChannelValue weight(p.weight, sample, channel), bias(p.bias, sample, channel);
    if (!p.scale && !p.pre_bias) {
      gain = weight.or_else(1.f), offset = bias.or_else(0.f);
      return;
    }
    const uint32_t first = p.group_channels.quotient(channel) * p.group_channels.value;
    const ChannelValue own_scale(p.scale, sample, channel), own_shift(p.shift, sample, channel);
    const ChannelValue own_pre_bias(p.pre_bias, sample, channel);
    const ChannelValue first_pre_bias(p.pre_bias, sample, first);
    gain = weight.or_else(1.f), offset = bias.or_else(0.f);
    scale = own_scale.or_else(0.f), shift = own_shift.or_else(0.f);
    pre_bias = own_pre_bias.or_else(0.f);
    if (!rounds_biased(p.options)) mean_shift = pre_bias - first_pre_bias.or_else(0.f);
    if (!modulates || !p.scale) return;
    const float factor = scale + p.options.scale_offset;
    gain *= factor, offset = fmaf(offset, factor, shift);
  }
};

// If x + pre_bias is to be rounded, this replaces the tile's copy of x with that sum. Otherwise
// pre_bias only moves a channel's mean, which `mean_shift` accounts for.
template <class Tile>
FUSEDNORM_DEVICE void add_rounded_pre_bias(const GroupParams& p, const Tile& tile) {
  if (!rounds_biased(p.options)) return;
  const auto pre_bias = tile.values_of(p.pre_bias);
  tile.template for_each_vector<1>(
      [&](int v) { tile.write(p.x, v, tile.read(p.x, v) + pre_bias); });
}

// ReLU and the identity are both leaky ReLUs, so one loop serves all three.
FUSEDNORM_DEVICE float slope_below_zero(const Options& options) {
  if (options.out_activation == Activation::kLeakyRelu) return options.negative_slope;
  return options.out_activation == Activation::kRelu ? 0.f : 1.f;
}

// If the activation has a loop of its own, this runs work(options) with the activation as a
// compile-time constant, and returns true. SiLU always has one, and the rectifiers do if the tile
// says so. The others share a loop that is not unrolled, which keeps the kernels small.
template <class Tile, class Work>
FUSEDNORM_DEVICE bool with_common_activation(const Options& options, Work work) {
  const auto run = [&](Activation kind, float slope) {
    Options known;
    known.out_activation = kind, known.negative_slope = slope;
    return work(known), true;
  };
  const Activation kind = options.out_activation;
  if (kind == Activation::kSilu) return run(Activation::kSilu, 0.f);
  if constexpr (Tile::kHasLoopForRectifiers) {
    if (kind == Activation::kGelu || kind == Activation::kGeluTanh) return false;
    return run(Activation::kLeakyRelu, slope_below_zero(options));
  }
  return false;
}

}  // namespace fusednorm
