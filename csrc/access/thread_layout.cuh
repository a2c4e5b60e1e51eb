// Which columns of a row a thread owns. A run is the lanes of one warp that share a row. It owns
// one stretch of the row, whose vectors it deals out lane by lane.
#pragma once

#include "device/reduce.cuh"

namespace fusednorm {

FUSEDNORM_DEVICE int run_lanes() { return blockDim.x < kWarpSize ? blockDim.x : kWarpSize; }
FUSEDNORM_DEVICE int lane_in_run() { return threadIdx.x % kWarpSize; }

// What stays the same for a thread from row to row. Blocks are (threads per row, rows); blockIdx.y
// is the block's rank in its cluster, or its segment.
template <class A>
struct ThreadLayout {
  char* slots;
  int first_column;
  int end;

  FUSEDNORM_DEVICE explicit ThreadLayout(const KernelParams& p, uint32_t /*first row*/ = 0)
      : end(p.shape.width) {
    // In an unaligned row each run's slots are in the order of its stretch, and one more follows
    // them for what spills past its last vector.
    const int run = blockDim.x < kWarpSize ? lane_in_warp() >> (__ffs(blockDim.x) - 1) : 0;
    slots = first_slot(p, A::kIsUnaligned && !A::kIsStreaming
                              ? run * (vectors(p) * blockDim.x + 1) + lane_in_run()
                              : lane_in_warp());
    // A streamed row's stretches would lie too far apart, so its warps take turns instead.
    int count = A::kIsShort ? p.tile.vectors : vectors(p);
    int in_block = (threadIdx.x - lane_in_run()) * (A::kIsStreaming ? 1 : count);
    // If an odd number of vectors is halved, every second warp of a short kernel has one fewer.
    if (A::kIsShort && A::kMayHalve && p.halved_vectors & 1) {
      const int warp = threadIdx.x / kWarpSize;
      in_block -= warp / 2 * kWarpSize;
      count -= warp % 2;
    }
    first_column =
        arch::opaque((blockIdx.y * count * blockDim.x + in_block + lane_in_run()) * A::N);
    // A short kernel also serves tiles that have fewer vectors than it was compiled for, and leaves
    // its last vectors empty.
    const int stretch_end = in_block * A::N + count * step();
    if (A::kIsShort && stretch_end < end) end = stretch_end;
  }

  static FUSEDNORM_DEVICE int vectors(const KernelParams& p) {
    return A::kVectors ? A::kVectors : p.tile.vectors;
  }

  // Columns from one of the thread's vectors to the next.
  static FUSEDNORM_DEVICE int step() {
    return (A::kIsStreaming ? blockDim.x : A::kHasWholeWarps ? kWarpSize : run_lanes()) * A::N;
  }

  // A sum over the row is gathered in this many parts: element i goes to part i % kParts.
  static constexpr int kParts = 1;
  FUSEDNORM_DEVICE float2 join(const float2 (&parts)[1]) const { return parts[0]; }

  // Moves values, one for each of the thread's vectors, to whole vectors of the row. Returns the
  // first one's column. Every lane of the warp must call this.
  FUSEDNORM_DEVICE int straighten(Values<A::N>*) const { return first_column; }
};

}  // namespace fusednorm
