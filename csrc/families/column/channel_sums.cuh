// The column kernels' sums over rows for each channel, and their weights. Every thread of the block
// must call start and finish.
#pragma once

#include "access/strip.cuh"
#include "device/reduce.cuh"
#include "stages/affine.cuh"

namespace fusednorm {

// Each thread has sums of its own in shared memory: a bank of (kGradSum, kNormedSum), and one of
// (kPreBiasSum, 0) if there is a pre_bias. A table of the weights follows them.
template <class Strip>
class ChannelSums {
 public:
  FUSEDNORM_DEVICE explicit ChannelSums(const BackwardParams& p)
      : p_(p),
        range_(p),
        sums_(arch::opaque_shared(arch::shared_memory() + p.shared.sums_offset)) {}

  FUSEDNORM_DEVICE bool gathers_pre_bias() const { return Strip::has(kPreBias) && p_.pre_bias; }

  FUSEDNORM_DEVICE void start() const {
    for (int i = threadIdx.y; i < entries(); i += blockDim.y) own(0, range_.first + i) = {0.f, 0.f};
    for (int c = range_.first + thread_in_block(); c < range_.end; c += threads_in_block()) {
      weight(c) = effective_weight<1>(
          p_, [&] { return splat<1>(load_element(p_.weight, p_.weight.data, c)); })[0];
    }
  }

  // The block must synchronise between start and a read of this.
  FUSEDNORM_DEVICE float& weight(int channel) const {
    return reinterpret_cast<float*>(sums_)[2 * entries() * blockDim.x + channel - range_.first];
  }

  // Calls term(at) for each of the thread's channels, and adds it to the bank of sum `which`.
  template <class Term>
  FUSEDNORM_DEVICE void add(const Strip& strip, ColumnSum which, Term term) const {
    strip.for_each_channel([&](const Coordinate& at) {
      const float2 value = term(at);
      if (which == kPreBiasSum && !gathers_pre_bias()) return;
      float2& sum = own(which == kPreBiasSum, at.column);
      sum = sum + value;
    });
  }

  FUSEDNORM_DEVICE void finish() const {
    if constexpr (Strip::kIsUnaligned) arch::sync_block();  // Other threads made these sums.
    // Finalize reads whole vectors, padding included, and a block has a whole number of them.
    for (int v = 0, c = range_.first + threadIdx.y; v < p_.tile.vectors; ++v, c += blockDim.y) {
      const auto total = [&](int bank) {
        return reduce_lanes(c < range_.end ? own(bank, c) : float2{}, blockDim.x, Sum{});
      };
      const auto store = [&](ColumnSum which, float value) {
        if (threadIdx.x == 0 && c < p_.partials.pitch && p_.partials.sums[which])
          arch::as_global(p_.partials.of_block(which, blockIdx.x))[c] = value;
      };
      const float2 first = total(0);
      store(kGradSum, first.x), store(kNormedSum, first.y);
      if (gathers_pre_bias()) store(kPreBiasSum, total(1).x);
    }
  }

 private:
  FUSEDNORM_DEVICE int bank_entries() const { return p_.tile.vectors * blockDim.y; }
  FUSEDNORM_DEVICE int entries() const { return bank_entries() * (1 + gathers_pre_bias()); }
  FUSEDNORM_DEVICE float2& own(int bank, int channel) const {
    const int entry = bank * bank_entries() + channel - range_.first;
    return reinterpret_cast<float2*>(sums_)[entry * blockDim.x + threadIdx.x];
  }

  const BackwardParams& p_;
  ChannelRange range_;
  char* sums_;
};

}  // namespace fusednorm
