// Shared memory that one thread fills. Operands wait there between passes, and arrive without
// occupying registers. Whatever reads another thread's slot must synchronise first.
#pragma once

#include "device/traits.cuh"

namespace fusednorm {

FUSEDNORM_DEVICE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }
FUSEDNORM_DEVICE int threads_in_block() { return blockDim.x * blockDim.y; }
FUSEDNORM_DEVICE int lane_in_warp() { return static_cast<unsigned>(thread_in_block()) % kWarpSize; }
FUSEDNORM_DEVICE int warp_in_block() {
  return static_cast<unsigned>(thread_in_block()) / kWarpSize;
}

// The calling thread's first slot, which is number `position` in its warp's region.
FUSEDNORM_DEVICE char* first_slot(const KernelParams& p, int position) {
  return arch::opaque_shared(arch::shared_memory() + p.shared.slots_offset +
                             warp_in_block() * p.tile.buffers * p.shared.buffer_bytes +
                             position * kVectorBytes);
}

// The start of shared memory.
struct BlockScratch {
  arch::MBarrier mbarriers[2];
  uint4 readings[kMaxBuffers];
  uint32_t first_reading;
};
static_assert(sizeof(BlockScratch) == kBlockScratchBytes);

FUSEDNORM_DEVICE BlockScratch& block_scratch() {
  return *reinterpret_cast<BlockScratch*>(arch::shared_memory());
}

}  // namespace fusednorm
