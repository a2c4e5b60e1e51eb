// One thread's share of a tile of the group kernels. Blocks are (lanes along memory, the rest).
#pragma once

#include "device/reduce.cuh"
#include "families/group/group.h"

namespace fusednorm {

// A per-channel operand's value, or `otherwise` if it is absent.
FUSEDNORM_DEVICE float of_channel(const Operand& operand, uint32_t sample, uint32_t channel,
                                  float otherwise) {
  if (!operand) return otherwise;
  return load_element(operand, operand.data + sample * operand.row_strides[kRowDims - 1], channel);
}

// The normalised value is multiplied by `gain`, and `offset` is added.
struct ChannelAffine {
  float gain, offset;

  FUSEDNORM_DEVICE ChannelAffine(const GroupParams& p, uint32_t sample, uint32_t channel,
                                 bool modulates)
      : gain(of_channel(p.weight, sample, channel, 1.f)),
        offset(of_channel(p.bias, sample, channel, 0.f)) {
    if (!modulates || !p.scale) return;
    const float factor = of_channel(p.scale, sample, channel, 0.f) + p.options.scale_offset;
    gain *= factor, offset = fmaf(offset, factor, of_channel(p.shift, sample, channel, 0.f));
  }
};

template <class P, bool kChannelsLast>
class GroupTile {
 public:
  static constexpr int N = P::kSize;
  static constexpr int kChannels = kChannelsLast ? N : 1;  // Of the thread, and of each vector.

  uint32_t unit, sample, channel, segment;
  uint32_t served;  // The channel whose coefficients the thread looks up: see `spread`.

  FUSEDNORM_DEVICE GroupTile(const GroupParams& p, uint32_t tile) : p_(p) {
    unit = p.unit_tiles.quotient(tile), sample = p.sample_units.quotient(unit);
    tile -= unit * p.unit_tiles.value;
    if constexpr (kChannelsLast) {
      segment = p.channel_tiles.quotient(tile);
      channel = ((tile - segment * p.channel_tiles.value) * blockDim.x + threadIdx.x) * N;
    } else {
      const uint32_t index = tile * blockDim.y + threadIdx.y;
      channel = p.segments.quotient(index), segment = index - channel * p.segments.value;
    }
    served = channel;
    if constexpr (kChannelsLast)
      served += (thread_in_block() & (blockDim.x * N - 1)) - threadIdx.x * N;
    const uint32_t unit_start = (unit - sample * p.sample_units.value) * p.unit_channels;
    exists_ = channel < p.unit_channels;
    channel = unit_start + (exists_ ? channel : 0);
    served = unit_start + (served < p.unit_channels ? served : 0);
    const uint32_t first =
        segment * p.segment_positions + (kChannelsLast ? threadIdx.y : threadIdx.x * N);
    const uint32_t step = kChannelsLast ? blockDim.y : blockDim.x * N;
    const int left =
        exists_ && first < p.positions ? (p.positions - first + step - 1) >> (__ffs(step) - 1) : 0;
    vectors_ = left < p.vectors ? left : p.vectors;
    slots_ = arch::shared_memory() + p.slots_offset + thread_in_block() * kSlotBytes;
    start_ = kChannelsLast ? (int64_t{sample} * p.positions + first) * p.channels + channel
                           : (int64_t{sample} * p.channels + channel) * p.positions + first;
    step_ = kChannelsLast ? int64_t{step} * p.channels : step;
  }

  template <int kUnroll = N == 1 ? 4 : 2, class Visit>
  FUSEDNORM_DEVICE void for_each_vector(Visit visit) const {
#pragma unroll kUnroll
    for (int v = 0; v < vectors_; ++v) visit(v);
  }

  // Starts the copies of x and, in backward, of the output's gradient. Each thread reads its own.
  template <bool kBackward, bool kLast>
  FUSEDNORM_DEVICE void fetch() const {
    for_each_vector<N == 1 ? 8 : 4>([&](int v) {
      copy<kLast>(p_.x, v);
      if constexpr (kBackward) copy<kLast>(p_.grad_out, v);
    });
    arch::end_copy_batch();
  }

  FUSEDNORM_DEVICE Values<N> read(const Operand& from, int v) const {
    return P::unpack(load_bytes<kSlotBytes>(slot(from, v)), from.dtype);
  }

  // Waits for the copies. Unless its sum with x is rounded, pre_bias only moves a channel's mean.
  FUSEDNORM_DEVICE void settle() const {
    arch::wait_for_copies(0);
    if (!rounds_biased(p_.options)) return;
    const auto pre_bias = values_of(p_.pre_bias);
    for_each_vector<1>([&](int v) {
      store_bytes<kSlotBytes>(slot(p_.x, v), P::pack(read(p_.x, v) + pre_bias, p_.x.dtype));
    });
  }

  FUSEDNORM_DEVICE void store(const Operand& to, int v, const Values<N>& values) const {
    P::template store<true>(address(to, v), P::pack(values, to.dtype), to.dtype);
  }

  // The vector that has value(channel) in each element.
  template <class Value>
  FUSEDNORM_DEVICE Values<N> by_channel(Value value) const {
    const auto own = tabulate<kChannels>([&](int k) { return value(channel + k); });
    return tabulate<N>([&](int i) { return own[i % kChannels]; });
  }
  FUSEDNORM_DEVICE Values<N> values_of(const Operand& operand) const {
    return by_channel([&](uint32_t c) { return of_channel(operand, sample, c, 0.f); });
  }

  // The served channel's entry in a table of pairs by [sample][group].
  FUSEDNORM_DEVICE float2 of_group(const float* table) const {
    const int64_t index = int64_t{sample} * p_.options.groups + p_.group_channels.quotient(served);
    return arch::as_global(reinterpret_cast<const float2*>(table))[index];
  }

  // Trades the served channel's coefficients for those of the thread's own channels, which it would
  // be slow to look up one after another. Every thread of the block must call this, at most once.
  template <class Coefficients>
  FUSEDNORM_DEVICE void spread(const Coefficients& found, Coefficients (&own)[kChannels]) const {
    static_assert(sizeof(Coefficients) <= kGroupCoefficientBytes);
    if constexpr (kChannelsLast) {
      const int count = blockDim.x * N, t = thread_in_block();
      auto* table = reinterpret_cast<Coefficients*>(arch::shared_memory() + p_.coefficients_offset);
      if (t < count) table[t % N * blockDim.x + t / N] = found;
      arch::sync_block();
#pragma unroll
      for (int k = 0; k < N; ++k) own[k] = table[k * blockDim.x + threadIdx.x];
    } else {
      own[0] = found;
    }
  }

  // Sums each channel's pair over the segment. Every thread of the block must call this.
  FUSEDNORM_DEVICE void sum_over_segment(float2 (&sums)[kChannels]) const {
    if constexpr (kChannelsLast) {
      sum_over_channels(sums, [](float2 total) { return total; });
    } else {
      sums[0] = reduce_lanes(sums[0], blockDim.x, Sum{});
    }
  }

  // One thread of the segment stores partial(k) for its channel number k.
  template <class Partial, class Make>
  FUSEDNORM_DEVICE void store_partials(Make partial) const {
    Partial* all = arch::as_global(reinterpret_cast<Partial*>(p_.partials));
#pragma unroll
    for (int k = 0; k < kChannels; ++k) {
      if (!exists_ || (kChannelsLast ? threadIdx.y : threadIdx.x) != unsigned(k)) continue;
      all[(int64_t{sample} * p_.channels + channel + k) * p_.segments.value + segment] = partial(k);
    }
  }

 private:
  static constexpr int kSlotBytes = group_slot_bytes(N);

  FUSEDNORM_DEVICE char* slot(const Operand& operand, int v) const {
    return slots_ + operand.shared_offset + v * threads_in_block() * kSlotBytes;
  }

  template <bool kLast>
  FUSEDNORM_DEVICE void copy(const Operand& from, int v) const {
    if constexpr (N == 1) {  // No asynchronous copy is as narrow as a 16-bit element.
      store_bytes<kSlotBytes>(slot(from, v), P::template load<kLast>(address(from, v), from.dtype));
    } else {
      P::template copy_async<kLast>(reinterpret_cast<Bits*>(slot(from, v)), address(from, v),
                                    from.dtype);
    }
  }

  FUSEDNORM_DEVICE char* address(const Operand& operand, int v) const {
    return operand.data + (start_ + v * step_) * P::element_bytes(operand.dtype);
  }

  const GroupParams& p_;
  bool exists_;
  int vectors_;  // Those of the thread's that exist.
  char* slots_;
  int64_t start_, step_;
};

// ReLU and the identity are both leaky ReLUs, so one loop serves all three.
FUSEDNORM_DEVICE float slope_below_zero(const Options& options) {
  if (options.out_activation == Activation::kLeakyRelu) return options.negative_slope;
  return options.out_activation == Activation::kRelu ? 0.f : 1.f;
}

// Runs work(options) with an activation that the compiler knows, if it is one that image models
// use. The others take a loop that is not unrolled, which keeps the kernels small.
template <class Work>
FUSEDNORM_DEVICE bool with_common_activation(const Options& options, Work work) {
  const auto run = [&](Activation kind, float slope) {
    Options known;
    known.out_activation = kind, known.negative_slope = slope;
    return work(known), true;
  };
  const Activation kind = options.out_activation;
  if (kind == Activation::kSilu) return run(Activation::kSilu, 0.f);
  if (kind == Activation::kGelu || kind == Activation::kGeluTanh) return false;
  return run(Activation::kLeakyRelu, slope_below_zero(options));
}

FUSEDNORM_DEVICE uint32_t positions_in(const GroupParams& p, uint32_t segment) {
  return segment + 1 < p.segments.value ? p.segment_positions
                                        : p.positions - segment * p.segment_positions;
}

// How far pre_bias moves a channel, relative to the first channel of its group. What the whole
// group shares changes no output, so it is left out of the stored mean, where it would only cost
// digits.
FUSEDNORM_DEVICE float mean_shift(const GroupParams& p, uint32_t sample, uint32_t channel) {
  if (!p.pre_bias || rounds_biased(p.options)) return 0.f;
  const uint32_t first = p.group_channels.quotient(channel) * p.group_channels.value;
  return of_channel(p.pre_bias, sample, channel, 0.f) - of_channel(p.pre_bias, sample, first, 0.f);
}

}  // namespace fusednorm
