// Which columns of a row a thread owns.
//
// A run is the lanes of one warp that share a row. It owns one stretch of the row, whose vectors it
// deals out lane by lane.
//
// In a skewed row, each thread's vectors start `skew` columns early, which makes them aligned in
// memory at any width. The run's last vector takes what spills over, so its stretch is one vector
// shorter. Sums are then arranged to have the bits that a skew of zero gives.
#pragma once

#include "device/reduce.cuh"
#include "device/slots.cuh"

namespace fusednorm {

// One of the thread's vectors.
struct Spot {
  int vector;
  int column;
  int remaining;  // Columns of the row from this one on; zero or less past its end.
};

FUSEDNORM_DEVICE int run_lanes() { return blockDim.x < kWarpSize ? blockDim.x : kWarpSize; }
FUSEDNORM_DEVICE int lane_in_run() { return threadIdx.x % kWarpSize; }

// The value of the lane that is `distance` further on, going round the run. Every lane of the warp
// must call this.
FUSEDNORM_DEVICE float from_lane_ahead(float value, int distance) {
  return arch::shuffle(value, threadIdx.x + distance, run_lanes());
}

// What stays the same for a thread from row to row. Blocks are (threads per row, rows); blockIdx.y
// is the block's rank in its cluster.
template <int N, unsigned kFeatures, int kVectors>
struct Seat {
  char* slots;
  int first_column;
  int end;  // Of the row, or of the stretch if the row is skewed.
  int skew = 0;
  unsigned owned = 0;  // Skewed rows: a bit for each of the thread's elements within the stretch.

  // `phase` is how many elements past an aligned vector the thread's rows start.
  FUSEDNORM_DEVICE explicit Seat(const KernelParams& p, int phase = 0) : end(p.shape.width) {
    constexpr bool kStreams = kFeatures & kStreaming;
    // In a ragged row each run's slots are in the order of its stretch, and one more follows them
    // for what spills past its last vector.
    const int run = blockDim.x < kWarpSize ? lane_in_warp() >> (__ffs(blockDim.x) - 1) : 0;
    slots = first_slot(p, kFeatures & kRagged && !kStreams
                              ? run * (vectors(p) * blockDim.x + 1) + lane_in_run()
                              : lane_in_warp());
    // A streamed row's stretches would lie too far apart, so its warps take turns instead.
    const int in_block = (threadIdx.x - lane_in_run()) * (kStreams ? 1 : vectors(p));
    first_column = (blockIdx.y * vectors(p) * blockDim.x + in_block + lane_in_run()) * N;
    if constexpr (kFeatures & kSkewed) lean_back(phase);
    first_column = arch::keep(first_column);
  }

  static FUSEDNORM_DEVICE int vectors(const KernelParams& p) {
    return kVectors ? kVectors : p.tile.vectors;
  }

  // Columns from one of the thread's vectors to the next.
  static FUSEDNORM_DEVICE int step() {
    return (kFeatures & kStreaming ? blockDim.x : run_lanes()) * N;
  }

  // A sum over the row is gathered in this many parts: element i goes to part i % kParts.
  static constexpr int kParts = kFeatures & kSkewed ? N : 1;

  // The thread's share of the sum. Every lane of the warp must call this.
  FUSEDNORM_DEVICE float2 join(const float2 (&parts)[kParts]) const {
    if constexpr (!(kFeatures & kSkewed)) return parts[0];
    // Without the skew, one lane would have these last parts and then the next lane's first ones.
    const unsigned before = arch::keep_here((1u << skew) - 1);
    float2 sum{0.f, 0.f};
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      if (!(before >> i & 1)) sum = sum + parts[i];
    }
    sum = {from_lane_ahead(sum.x, -1), from_lane_ahead(sum.y, -1)};
#pragma unroll
    for (int i = 0; i < kParts - 1; ++i) {
      if (before >> i & 1) sum = sum + parts[i];
    }
    return sum;
  }

  // Moves values from the thread's skewed columns to those that it would own without the skew.
  // Every lane of the warp must call this.
  FUSEDNORM_DEVICE void straighten(Values<N>* values) const {
    if constexpr (kFeatures & kSkewed) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        Values<2 * N> window;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const float wrapped = values[v + 1 < kVectors ? v + 1 : v][i];
          window[i] = values[v][i];
          window[N + i] = from_lane_ahead(lane_in_run() == 0 ? wrapped : window[i], 1);
        }
#pragma unroll
        for (int bit = 2; bit >= 0; --bit) {
          const Values<2 * N> before = window;
          window = tabulate<2 * N>([&](int i) {
            const float stays = before[i], moves = before[(i + (1 << bit)) % (2 * N)];
            return skew >> bit & 1 ? moves : stays;
          });
        }
        values[v] = tabulate<N>([&](int i) { return window[i]; });
      }
    }
  }

 private:
  FUSEDNORM_DEVICE void lean_back(int phase) {
    const int runs_before = (blockIdx.y * blockDim.x + threadIdx.x) / kWarpSize;
    const int start = first_column - (lane_in_run() + runs_before) * N;
    const int stop = start + kVectors * step() - N;
    skew = phase;
    first_column = start + lane_in_run() * N - skew;
    end = stop < end ? stop : end;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int column = first_column + v * step();
      owned |= (first_elements<N>(end - column) & ~first_elements<N>(start - column)) << v * N;
    }
    owned = arch::keep(owned);
  }
};

}  // namespace fusednorm
