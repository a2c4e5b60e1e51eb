// The column kernels' sums over rows, (kGradSum, kNormedSum) for each channel, and their weights.
// Every thread of the block must call start and finish.
#pragma once

#include "device/column_sums.cuh"
#include "device/reduce.cuh"
#include "device/stages.cuh"

namespace fusednorm {

FUSEDNORM_DEVICE float channel_weight(const KernelParams& p, int channel) {
  return effective_weight<1>(
      p, [&] { return splat<1>(load_element(p.weight, p.weight.data, channel)); })[0];
}

FUSEDNORM_DEVICE void add_to_partials(const Partials& partials, int channel, float2 sums,
                                      bool first) {
  const auto add = [&](ColumnSum which, float value) {
    if (!partials.sums[which]) return;
    float* sum = arch::as_global(block_partial(partials, which) + channel);
    *sum = first ? value : *sum + value;
  };
  add(kGradSum, sums.x);
  add(kNormedSum, sums.y);
}

// Finalize reads whole vectors, padding included.
FUSEDNORM_DEVICE void clear_padding(const BackwardParams& p) {
  const int padding = p.shape.width + thread_in_block();
  if (padding < p.partials.pitch) add_to_partials(p.partials, padding, {0.f, 0.f}, true);
}

// With N rows in a lane, each thread has sums of its own in shared memory. A table of the weights
// follows them.
template <int N>
class ChannelSums {
 public:
  FUSEDNORM_DEVICE explicit ChannelSums(const BackwardParams& p)
      : p_(p), sums_(arch::keep_shared(arch::shared_memory() + p.shared.sums_offset)) {}

  FUSEDNORM_DEVICE void start() const {
    for (int c = threadIdx.y; c < p_.shape.width; c += blockDim.y) own(c) = {0.f, 0.f};
    for (int c = thread_in_block(); c < p_.shape.width; c += blockDim.x * blockDim.y) {
      weights()[c] = channel_weight(p_, c);
    }
  }

  // The block must synchronise between start and this.
  FUSEDNORM_DEVICE float weight(int channel) const { return weights()[channel]; }

  // Adds term(spot) to the sums of each of the thread's channels.
  template <class Strip, class Term>
  FUSEDNORM_DEVICE void add(const Strip& strip, bool, Term term) const {
    strip.for_each_channel(
        [&](const Spot& spot) { own(spot.column) = own(spot.column) + term(spot); });
  }

  FUSEDNORM_DEVICE void finish() const {
    clear_padding(p_);
    for (int v = 0, c = threadIdx.y; v < p_.tile.vectors; ++v, c += blockDim.y) {
      const float2 total = sum_lanes(c < p_.shape.width ? own(c) : float2{0.f, 0.f}, blockDim.x);
      if (threadIdx.x == 0 && c < p_.shape.width) add_to_partials(p_.partials, c, total, true);
    }
  }

 private:
  FUSEDNORM_DEVICE float2& own(int channel) const {
    return reinterpret_cast<float2*>(sums_)[channel * blockDim.x + threadIdx.x];
  }
  FUSEDNORM_DEVICE float* weights() const {
    return reinterpret_cast<float*>(sums_) + 2 * p_.shape.width * blockDim.x;
  }

  const BackwardParams& p_;
  char* sums_;
};

// With one row in a lane there may be any number of channels. A channel's lanes add up their terms,
// and the first keeps the sums: in shared memory if they fit, else in the block's partial.
template <>
class ChannelSums<1> {
 public:
  FUSEDNORM_DEVICE explicit ChannelSums(const BackwardParams& p) : p_(p) {}

  FUSEDNORM_DEVICE void start() const {}
  FUSEDNORM_DEVICE float weight(int channel) const { return channel_weight(p_, channel); }

  template <class Strip, class Term>
  FUSEDNORM_DEVICE void add(const Strip& strip, bool first_tile, Term term) const {
#pragma unroll 1
    for (int v = 0, c = threadIdx.y; v < p_.tile.vectors; ++v, c += blockDim.y) {
      const bool exists = strip.exists() && c < p_.shape.width;
      const float2 sums = sum_lanes(exists ? term(Spot{v, c, 0}) : float2{0.f, 0.f}, blockDim.x);
      if (threadIdx.x != 0 || c >= p_.shape.width) continue;
      if (p_.shared.sums_offset >= 0) {
        on_chip()[c] = first_tile ? sums : on_chip()[c] + sums;
      } else {
        add_to_partials(p_.partials, c, sums, first_tile);
      }
    }
  }

  FUSEDNORM_DEVICE void finish() const {
    clear_padding(p_);
    if (p_.shared.sums_offset < 0) return;
    arch::sync_block();
    for (int c = thread_in_block(); c < p_.shape.width; c += blockDim.x * blockDim.y) {
      add_to_partials(p_.partials, c, on_chip()[c], true);
    }
  }

 private:
  FUSEDNORM_DEVICE float2* on_chip() const {
    return reinterpret_cast<float2*>(arch::shared_memory() + p_.shared.sums_offset);
  }

  const BackwardParams& p_;
};

}  // namespace fusednorm
