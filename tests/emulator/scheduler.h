// Runs CUDA threads as fibers on one CPU thread. A warp runs as far as it can before the next one
// starts, which is the schedule that best exposes a missing barrier.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>

namespace emulator {

// Of the fiber that is running.
struct Place {
  uint3 thread, block, block_dim, grid_dim;
  char* shared;
};
extern Place place;

// Runs `kernel` in every thread of one cluster: the blocks (block_x, 0 .. blocks - 1), or the
// single block (block_x, first_y).
void run_cluster(const std::function<void()>& kernel, uint3 grid_dim, uint3 block_dim,
                 unsigned block_x, unsigned first_y, unsigned blocks, int shared_bytes);
void reverse_threads(bool on);

int lane();
void sync_block();
void sync_cluster();
// A warp barrier that returns all 32 lanes' contributions, valid until this lane's next but one.
const uint4* exchange(uint4 contribution);

// On a GPU the previous kernel may still be writing, until a thread has waited for it.
void wait_for_previous_kernel();
void touch_global_memory();

// Copies land as late as they may: when they are waited for.
void copy_later(void* target, const void* source, int bytes);
void end_copy_batch();
void wait_for_copies(int pending);

// A hint changes no result, so tests can only ask which addresses the hints have spanned.
void bring_to_l2(const char* start, uint32_t bytes);
struct Span {
  uintptr_t start = UINTPTR_MAX, end = 0;
};
Span take_hinted();

// The address in block `rank` of the cluster that `address` has in the running block.
void* in_block(void* address, int rank);
// Lets other fibers run until `word`, masked, differs from `value`.
void wait_while(const uint32_t& word, uint32_t mask, uint32_t value);

}  // namespace emulator
