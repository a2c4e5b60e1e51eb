// Sums across lanes, warps and the blocks of a cluster. The order of additions depends on the tile
// alone, and every thread that receives a sum receives the same bits.
#pragma once

#include "device/slots.cuh"

namespace fusednorm {

FUSEDNORM_DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

struct Sum {
  template <class Value>
  FUSEDNORM_DEVICE Value operator()(Value a, Value b) const {
    return a + b;
  }
};

// The maximum, for values that are not negative. Zero is then its identity, as it is a sum's.
struct Larger {
  FUSEDNORM_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines each aligned run of `lanes` lanes: a power of two, or else the whole warp. Every lane of
// the warp must call this.
template <class Value, class Combine>
FUSEDNORM_DEVICE Value reduce_lanes(Value value, int lanes, Combine combine) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    if (mask >= lanes) break;
    value = combine(value, arch::shuffle_xor(value, mask));
  }
  return value;
}

// The sum over a spread row (core/variants.h), where `value` is that of the lane's one vector. The
// vectors that would have been one thread's are added first, in their order.
FUSEDNORM_DEVICE float sum_spread(float value, int unspread_threads) {
  const int lanes = blockDim.x, first = threadIdx.x & (unspread_threads - 1);
  float total = 0.f;
#pragma unroll
  for (int v = 0; v < kMostVectors; ++v) {
    const float of_vector = arch::shuffle(value, first + v * unspread_threads, lanes);
    if (v * unspread_threads < lanes) total += of_vector;
  }
  return reduce_lanes(total, unspread_threads, Sum{});
}

// A warp's sum over a halved tile (core/variants.h), given each thread's sums of its two halves. It
// has the bits of adding two warps' sums, and takes one shuffle more than a single warp's: the even
// lanes gather the first half, and the odd lanes the second.
FUSEDNORM_DEVICE float2 sum_halves(float2 first, float2 second) {
  const bool is_odd = threadIdx.x % 2;
  float2 value = (is_odd ? second : first) + arch::shuffle_xor(is_odd ? first : second, 1);
#pragma unroll
  for (int mask = 2; mask < kWarpSize; mask *= 2) value = value + arch::shuffle_xor(value, mask);
  return value + arch::shuffle_xor(value, 1);
}

// Sums over the threads of a row. Every thread of the cluster must make the same calls.
class RowReducer {
 public:
  // A short kernel has no cluster. `rank` is the block's place in its cluster.
  FUSEDNORM_DEVICE explicit RowReducer(const KernelParams& p, bool is_short = false,
                                       unsigned rank = blockIdx.y)
      : p_(p), is_short_(is_short) {
    const int warps = static_cast<unsigned>(p.tile.threads) / kWarpSize;
    char* shares = arch::shared_memory() + kBlockScratchBytes +
                   threadIdx.y * p.shared.row_shares * sizeof(float2);
    own_ = arch::opaque_shared(shares + (rank * warps + threadIdx.x / kWarpSize) * sizeof(float2));
    shares_ = arch::opaque_shared(shares);
  }

  // Sets up a cluster's mbarriers. Call it before the first sum, ideally while loads are in flight.
  FUSEDNORM_DEVICE void connect() const {
    if (clustered()) arch::init_mbarriers(mbarriers(), 2, thread_in_block() == 0);
  }

  FUSEDNORM_DEVICE float sum(float value) { return reduce(value, Sum{}); }
  FUSEDNORM_DEVICE float2 sum(float2 value) { return reduce(value, Sum{}); }
  FUSEDNORM_DEVICE float largest(float magnitude) { return reduce(magnitude, Larger{}); }

  // Finishes a sum of which every lane has its warp's share.
  FUSEDNORM_DEVICE float2 sum_of_warps(float2 share) {
    return p_.tile.threads <= kWarpSize ? share : over_warps(share, Sum{});
  }

 private:
  // A warp's share is a pair of floats, and a single float travels as the first of them.
  static FUSEDNORM_DEVICE float2 to_share(float value) { return {value, 0.f}; }
  static FUSEDNORM_DEVICE float2 to_share(float2 value) { return value; }

  template <class Value, class Combine>
  FUSEDNORM_DEVICE Value reduce(Value value, Combine combine) {
    if (p_.tile.threads <= kWarpSize) return reduce_lanes(value, p_.tile.threads, combine);
    return over_warps(reduce_lanes(value, kWarpSize, combine), combine);
  }

  // Up to 16 shares are combined as a tree that pairs neighbours first, as a halved tile needs.
  template <class Value, class Combine>
  FUSEDNORM_DEVICE Value over_warps(Value value, Combine combine) {
    // Rounds alternate between two buffers. A warp can only reach the round after next once every
    // warp has sent its share of the next, and so has finished reading this one.
    const int buffer = round_ & 1;
    const int count = p_.shared.row_shares;
    const int buffer_shares = p_.tile.rows * count;
    float2* own = reinterpret_cast<float2*>(own_) + buffer * buffer_shares;
    const int lane = threadIdx.x % kWarpSize;
    if (clustered()) {
      arch::MBarrier* mbarrier = mbarriers() + buffer;
      if (thread_in_block() == 0) arch::expect_bytes(mbarrier, buffer_shares * sizeof(float2));
      if (lane < p_.tile.cluster) arch::store_to_block(own, mbarrier, lane, to_share(value));
      arch::wait_for_phase(mbarrier, round_ >> 1 & 1);
    } else {
      if (lane == 0) *reinterpret_cast<Value*>(own) = value;
      arch::sync_block();
    }
    ++round_;

    const float2* shares = reinterpret_cast<const float2*>(shares_) + buffer * buffer_shares;
    const auto share = [&](int i) { return *reinterpret_cast<const Value*>(shares + i); };
    const auto or_zero = [&](int i) { return i < count ? share(i) : Value{}; };
    // With few shares, each thread combines them itself. That is faster than the shuffles below,
    // and gives the same bits.
    const auto four = [&](int first) {
      const Value low =
          first == 0 ? combine(share(0), share(1)) : combine(or_zero(first), or_zero(first + 1));
      return combine(low, combine(or_zero(first + 2), or_zero(first + 3)));
    };
    if (is_short_ && count <= 8) return combine(four(0), four(4));
    if (!is_short_ && count <= 4) return four(0);
    // Each run of eight lanes combines all the shares.
    value = Value{};
#pragma unroll 1
    for (int i = lane % 8 * 2; i < count; i += 16)
      value = combine(value, combine(share(i), or_zero(i + 1)));
    return reduce_lanes(value, 8, combine);
  }

  FUSEDNORM_DEVICE bool clustered() const { return !is_short_ && p_.tile.cluster > 1; }
  static FUSEDNORM_DEVICE arch::MBarrier* mbarriers() { return block_scratch().mbarriers; }

  const KernelParams& p_;
  bool is_short_;
  char* shares_;
  char* own_;
  unsigned round_ = 0;
};

// Sums each of N pairs over the lanes of a warp that share a threadIdx.x, into shares[i * lanes].
// While it has several, a lane keeps half of its pairs in each step, and hands over the rest.
template <int kMask = kWarpSize / 2, int N>
FUSEDNORM_DEVICE void fold_warp(const float2 (&sums)[N], float2* shares, bool stores = true) {
  if (kMask < blockDim.x) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (stores) shares[i * blockDim.x] = sums[i];
    }
  } else if constexpr (kMask > 0) {
    constexpr int kHalf = N / 2;
    const bool upper = lane_in_warp() & kMask;
    float2 kept[N - kHalf];
#pragma unroll
    for (int i = 0; i < N - kHalf; ++i) {
      const float2 low = sums[i], high = sums[i + kHalf];
      kept[i] = (upper ? high : low) + arch::shuffle_xor(upper ? low : high, kMask);
    }
    fold_warp<kMask / 2>(kept, shares + upper * kHalf * blockDim.x, stores && (N > 1 || !upper));
  }
}

// For blocks that are (lanes, threads per row) with N rows in each lane: sums each row's pair over
// threadIdx.y, and replaces it with conclude(sum), which for row i runs only in the thread whose
// threadIdx.y is i. Every thread of the block must call this.
template <int N, class Conclude>
FUSEDNORM_DEVICE void sum_over_channels(float2 (&sums)[N], Conclude conclude) {
  const int lanes = blockDim.x, count = lanes * N;
  float2* totals = reinterpret_cast<float2*>(arch::shared_memory() + kBlockScratchBytes);
  float2* shares = totals + count;
  fold_warp(sums, shares + warp_in_block() * count + threadIdx.x);
  arch::sync_block();
  if (threadIdx.y < N) {
    const int i = thread_in_block();
    float2 total{0.f, 0.f};
#pragma unroll 4
    for (int warp = 0; warp < threads_in_block() / kWarpSize; ++warp)
      total = total + shares[warp * count + i];
    totals[i] = conclude(total);
  }
  arch::sync_block();
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = totals[i * lanes + threadIdx.x];
}

// Extends `sum_over_channels` to a cluster, whose blocks share out the channels. Every thread of
// the cluster must make the same calls.
class ColumnReducer {
 public:
  // This waits for the rest of the cluster, so it is best constructed while loads are in flight.
  FUSEDNORM_DEVICE explicit ColumnReducer(const KernelParams& p) : p_(p) {
    if (gridDim.y > 1) arch::init_mbarriers(block_scratch().mbarriers, 2, thread_in_block() == 0);
  }

  template <int N, class Conclude>
  FUSEDNORM_DEVICE void sum(float2 (&sums)[N], Conclude conclude) {
    sum_over_channels(sums, [&](float2 own) {
      return conclude(gridDim.y > 1 ? over_cluster(own, N * blockDim.x) : own);
    });
    ++round_;
  }

 private:
  // Rounds alternate between two buffers, as a row's do.
  FUSEDNORM_DEVICE float2 over_cluster(float2 own, int count) const {
    const int buffer_shares = count * gridDim.y;
    float2* shares =
        reinterpret_cast<float2*>(arch::shared_memory() + p_.shared.cluster_sums_offset) +
        (round_ & 1) * buffer_shares + thread_in_block();
    arch::MBarrier* mbarrier = block_scratch().mbarriers + (round_ & 1);
    if (thread_in_block() == 0) arch::expect_bytes(mbarrier, buffer_shares * sizeof(float2));
#pragma unroll 1
    for (int rank = 0; rank < int(gridDim.y); ++rank)
      arch::store_to_block(shares + blockIdx.y * count, mbarrier, rank, own);
    arch::wait_for_phase(mbarrier, round_ >> 1 & 1);
    float2 total = shares[0];
#pragma unroll 1
    for (int i = count; i < buffer_shares; i += count) total = total + shares[i];
    return total;
  }

  const KernelParams& p_;
  unsigned round_ = 0;
};

}  // namespace fusednorm
