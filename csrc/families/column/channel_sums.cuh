// The column kernels' sums over rows, (kGradSum, kNormedSum) for each channel, and their weights.
// Every thread of the block must call start and finish.
#pragma once

#include "device/reduce.cuh"
#include "stages/affine.cuh"

namespace fusednorm {

// Each thread has sums of its own in shared memory. A table of the weights follows them.
class ChannelSums {
 public:
  FUSEDNORM_DEVICE explicit ChannelSums(const BackwardParams& p)
      : p_(p), sums_(arch::keep_shared(arch::shared_memory() + p.shared.sums_offset)) {}

  FUSEDNORM_DEVICE void start() const {
    for (int c = threadIdx.y; c < p_.shape.width; c += blockDim.y) own(c) = {0.f, 0.f};
    for (int c = thread_in_block(); c < p_.shape.width; c += blockDim.x * blockDim.y) {
      weights()[c] = effective_weight<1>(
          p_, [&] { return splat<1>(load_element(p_.weight, p_.weight.data, c)); })[0];
    }
  }

  // The block must synchronise between start and this.
  FUSEDNORM_DEVICE float weight(int channel) const { return weights()[channel]; }

  // Adds term(at) to the sums of each of the thread's channels.
  template <class Strip, class Term>
  FUSEDNORM_DEVICE void add(const Strip& strip, Term term) const {
    strip.for_each_channel(
        [&](const Coordinate& at) { own(at.column) = own(at.column) + term(at); });
  }

  FUSEDNORM_DEVICE void finish() const {
    // Finalize reads whole vectors, padding included.
    for (int v = 0, c = threadIdx.y; v < p_.tile.vectors + 1; ++v, c += blockDim.y) {
      const float2 total = reduce_lanes(c < p_.shape.width ? own(c) : float2{}, blockDim.x, Sum{});
      if (threadIdx.x != 0 || c >= p_.partials.pitch) continue;
      for (int sum = kNormedSum; sum <= kGradSum; ++sum) {
        if (p_.partials.sums[sum])
          arch::as_global(p_.partials.of_block(sum, blockIdx.x))[c] =
              sum == kGradSum ? total.x : total.y;
      }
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

}  // namespace fusednorm
