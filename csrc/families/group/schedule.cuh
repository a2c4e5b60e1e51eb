// Decides which block of a two-visit kernel visits which tile or merges which groups, and makes
// each block wait for the blocks whose results it reads.
#pragma once

#include "families/group/tile.cuh"

namespace fusednorm {

// Sums over the threads that merge one group. Every thread of the block must call this.
FUSEDNORM_DEVICE double sum_over_team(const GroupParams& p, double value) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    value += bit_cast<double>(arch::shuffle_xor(bit_cast<float2>(value), mask));
  }
  if (p.merge_threads == kWarpSize) return value;
  double* shares = reinterpret_cast<double*>(arch::shared_memory() + kBlockScratchBytes);
  arch::sync_block();
  if (lane_in_warp() == 0) shares[warp_in_block()] = value;
  arch::sync_block();
  value = 0;
#pragma unroll 1
  for (int warp = 0; warp < threads_in_block() / kWarpSize; ++warp) value += shares[warp];
  return value;
}

// Calls visit(i, all[i]) for every `step`th i from `first` up to `end`. Other blocks are waiting
// for the merge, so the loads are issued in batches, whose latencies overlap.
template <class Partial, class Visit>
FUSEDNORM_DEVICE void for_each_partial(const Partial* all, uint32_t first, uint32_t end,
                                       uint32_t step, Visit visit) {
  constexpr int kBatch = 8;
#pragma unroll 1
  for (; first < end; first += kBatch * step) {
    Partial batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      batch[i] = all[first + i * step < end ? first + i * step : first];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < end) visit(first + i * step, batch[i]);
    }
  }
}

// A *team* is the threads that merge one group, and this is what one of them knows. A team that has
// no group to merge has zero channels.
struct Team {
  uint32_t sample, first_channel, channels, thread;
  int64_t group;  // The groups are numbered across all samples.
};

// Adds one to the unit's counter, once the block's writes are visible to other blocks. Every thread
// of the block must call this.
FUSEDNORM_DEVICE void report_done(const GroupParams& p, uint32_t unit) {
  arch::sync_block();
  if (thread_in_block() == 0) arch::count_up(p.counters + unit);
}

// Waits until the unit's counter reaches `count`. Every thread of the block must call this.
FUSEDNORM_DEVICE void wait_for(const GroupParams& p, uint32_t unit, uint32_t count) {
  if (thread_in_block() == 0) arch::wait_for_count(p.counters + unit, count);
  arch::sync_block();
}

// The first `p.head` blocks make first visits. After them, blocks alternate between two roles: one
// makes a first visit, and the other does a share of the merging and then the second visit of an
// earlier tile. `apply(tile, wait)` must call wait() before it reads a merged result.
template <class Tile, class Reduce, class Merge, class Apply>
FUSEDNORM_DEVICE void run_schedule(const GroupParams& p, Reduce reduce, Merge merge, Apply apply) {
  arch::wait_for_previous_kernel();
  const uint32_t pairs = p.tiles - p.head, place = blockIdx.x - p.head;
  if (blockIdx.x < p.head || (place < 2 * pairs && place % 2)) {
    const Tile tile(p, blockIdx.x < p.head ? blockIdx.x : p.head + place / 2);
    reduce(tile);
    return report_done(p, tile.unit);
  }
  const uint32_t index = place < 2 * pairs ? place / 2 : place - pairs;
  const uint32_t unit = p.unit_tiles.quotient(index), number = index - unit * p.unit_tiles.value;
  if (index < p.tiles && number < p.merges) {
    wait_for(p, unit, p.unit_tiles.value);
    const uint32_t size = p.group_channels.value,
                   groups = p.group_channels.quotient(p.unit_channels);
    const uint32_t teams = p.merge_threads == kWarpSize ? threads_in_block() / kWarpSize : 1;
    const uint32_t sample = p.sample_units.quotient(unit);
#pragma unroll 1
    for (uint32_t first = number * teams; first < groups; first += p.merges * teams) {
      const uint32_t own = first + (teams > 1 ? warp_in_block() : 0);
      const uint32_t group =
          (unit - sample * p.sample_units.value) * groups + (own < groups ? own : 0);
      merge(Team{sample, group * size, own < groups ? size : 0,
                 thread_in_block() & (p.merge_threads - 1u),
                 int64_t{sample} * p.options.groups + group});
    }
    report_done(p, unit);
  }
  if (index < p.lead || !p.out) return;
  // Second visits go backwards through a unit. If it is too large for L2, its end is still there.
  const uint32_t turn = index - p.lead, start = p.unit_tiles.quotient(turn) * p.unit_tiles.value;
  const Tile tile(p, start + p.unit_tiles.value - 1 - (turn - start));
  apply(tile, [&] { wait_for(p, tile.unit, p.unit_tiles.value + p.merges); });
}

}  // namespace fusednorm
