// Shared memory that belongs to one thread. Operands wait there between passes, and arrive without
// occupying registers. Since no other thread reads a slot, filling one needs no barrier.
#pragma once

#include "device/pack.cuh"

namespace fusednorm {

FUSEDNORM_DEVICE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }
FUSEDNORM_DEVICE int lane_in_warp() { return static_cast<unsigned>(thread_in_block()) % kWarpSize; }
FUSEDNORM_DEVICE int warp_in_block() {
  return static_cast<unsigned>(thread_in_block()) / kWarpSize;
}

// The calling thread's first slot, which is number `position` in its warp's region.
FUSEDNORM_DEVICE char* first_slot(const KernelParams& p, int position) {
  return arch::keep_shared(arch::shared_memory() + p.shared.slots_offset +
                           warp_in_block() * p.tile.stages * p.shared.stage_bytes +
                           position * kVectorBytes);
}

// Runs process(step, stage) for steps 0 to `steps` - 1, each after the copies that
// fetch(step, stage) started for it have landed, while those of the next steps are in flight.
// start() runs once, behind the first copies.
template <class Fetch, class Start, class Process>
FUSEDNORM_DEVICE void run_ring(int stages, int steps, Fetch fetch, Start start, Process process) {
  const int ahead = stages > 0 ? stages - 1 : 0;
  int stage = 0;
#pragma unroll 1
  for (int step = -ahead; step < steps; ++step) {
    if (step < steps - ahead) fetch(step + ahead, stage);
    arch::end_copy_batch();
    stage = stage == ahead ? 0 : stage + 1;
    if (step < 0) continue;
    if (step == 0) start();
    arch::wait_for_copies(ahead);
    process(step, stage);
  }
}

}  // namespace fusednorm
