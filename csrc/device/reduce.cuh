// Sums across lanes, warps and the blocks of a cluster. The order of additions depends on the tile
// alone, and every thread that receives a sum receives the same bits.
#pragma once

#include "device/slots.cuh"

namespace fusednorm {

FUSEDNORM_DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

// Sums over the lanes that differ only in their bits from `low` to below `high`, both powers of two
// or `high` at least the warp size. Every lane of the warp must call this.
FUSEDNORM_DEVICE float2 sum_lanes(float2 value, int low, int high) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    if (mask >= high) break;
    if (mask >= low) value = value + arch::shuffle_xor(value, mask);
  }
  return value;
}

// Sums over the threads of a row. Every thread of the cluster must make the same calls.
class RowReducer {
 public:
  FUSEDNORM_DEVICE explicit RowReducer(const Tile& tile) : tile_(tile) {}

  // Before the first sum; best called while loads are in flight.
  FUSEDNORM_DEVICE void connect() const {
    if (tile_.cluster > 1) arch::open_mailboxes(mailboxes(), 2, thread_in_block() == 0);
  }

  FUSEDNORM_DEVICE float2 sum(float2 value) {
    value = sum_lanes(value, 1, tile_.threads);
    if (tile_.threads <= kWarpSize) return value;

    // Rounds alternate between two buffers. A warp can only reach the round after next once every
    // warp has sent its share of the next, and so has finished reading this one.
    const int buffer = round_ & 1;
    const int warps = static_cast<unsigned>(tile_.threads) / kWarpSize;
    const int count = warps * tile_.cluster;
    float2* shares =
        reinterpret_cast<float2*>(mailboxes() + 2) + (buffer * tile_.rows + threadIdx.y) * count;
    float2* own = shares + blockIdx.y * warps + threadIdx.x / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    if (tile_.cluster > 1) {
      arch::Mailbox* mailbox = mailboxes() + buffer;
      if (thread_in_block() == 0) arch::expect_mail(mailbox, tile_.rows * count * sizeof(float2));
      if (lane < tile_.cluster) arch::send_mail(own, mailbox, lane, value);
      arch::wait_for_mail(mailbox, round_ >> 1 & 1);
    } else {
      if (lane == 0) *own = value;
      arch::sync_block();
    }
    ++round_;

    // Groups of four lanes each add up all the shares.
    value = {0.f, 0.f};
#pragma unroll 1
    for (int i = lane % 4; i < count; i += 4) value = value + shares[i];
    return sum_lanes(value, 1, 4);
  }

 private:
  static FUSEDNORM_DEVICE arch::Mailbox* mailboxes() {
    return reinterpret_cast<arch::Mailbox*>(arch::shared_memory());
  }

  const Tile& tile_;
  unsigned round_ = 0;
};

// For the column kernels, whose blocks are (lanes, threads per row) with N rows in each lane: sums
// each row's pair over threadIdx.y. Every thread of the block must call this.
template <int N>
FUSEDNORM_DEVICE void sum_over_channels(float2 (&sums)[N]) {
  const int lanes = blockDim.x;
  const int threads = lanes * blockDim.y;
  const int count = lanes * N;
  float2* totals = reinterpret_cast<float2*>(arch::shared_memory());
  float2* shares = totals + count;
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    if (mask < lanes) continue;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = sums[i] + arch::shuffle_xor(sums[i], mask);
  }
  if (lane_in_warp() < lanes) {
#pragma unroll
    for (int i = 0; i < N; ++i) shares[warp_in_block() * count + i * lanes + threadIdx.x] = sums[i];
  }
  arch::sync_block();
#pragma unroll 1
  for (int i = thread_in_block(); i < count; i += threads) {
    float2 total{0.f, 0.f};
    for (int warp = 0; warp < threads / kWarpSize; ++warp) total = total + shares[warp * count + i];
    totals[i] = total;
  }
  arch::sync_block();
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = totals[i * lanes + threadIdx.x];
}

}  // namespace fusednorm
