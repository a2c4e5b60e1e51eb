#include <algorithm>
#include <stdexcept>

#include "families/plan.h"

namespace fusednorm {
namespace {

// Threads take about six channels each, and the rest of the block lies along the rows.
Tile preferred_tile(const Problem& problem, bool forward) {
  constexpr int kThreads = 512;
  const int least = !forward && problem.width > 64 ? 32 : vector_size(problem.format);
  // Where rows do not start on a sector, short runs of them waste much of each.
  const int most =
      (problem.width <= 2048 ? kThreads / 2 : kThreads) / (problem.access & kUnaligned ? 2 : 1);
  const int threads = std::clamp(power_of_two_above(ceil_div(problem.width, 6)), least, most);
  const int lanes = std::min(kThreads / threads, kWarpSize),
            vectors = ceil_div(problem.width, threads);
  return {vectors,
          threads,
          lanes,
          1,
          forward || !problem.copies_async ? 1 : 2,
          kThreads / (threads * lanes)};
}

}  // namespace

std::optional<Plan> plan_columns(Problem problem, const DeviceFacts& device,
                                 const std::optional<Tile>& forced) {
  const bool forward = problem.family == Family::kColumnForward;
  Tile tile = forced.value_or(preferred_tile(problem, forward));
  if (tile.vectors != ceil_div(problem.width, tile.threads) ||
      tile.threads < vector_size(problem.format) ||
      tile.threads * tile.rows > (forward ? kMaxForwardThreads : kMaxBackwardThreads)) {
    throw std::invalid_argument("fusednorm: that tile cannot run the column kernels");
  }
  const int banks = problem.stages & kPreBias ? 2 : 1;  // Of ChannelSums.
  if (problem.access & ~kUnaligned || tile.vectors > device.shared_bytes / kWarpBytes) return {};
  cover(problem);
  // Gives up depth and then lanes, until the tile fits.
  for (; tile.threads * tile.rows >= kWarpSize; tile.stages > 1 ? --tile.stages : tile.rows /= 2) {
    Plan plan{problem.format, variant_with(problem, 0), tile};
    const int warps = tile.threads * tile.rows / kWarpSize,
              rows = tile.rows * vector_size(problem.format);
    SharedLayout& shared = plan.shared;
    plan.along_rows = true, plan.stream_bytes = tile.vectors * kWarpBytes;
    shared.extra_offset = round_up(kBlockScratchBytes + (1 + warps) * rows * kPair, 128);
    shared.slots_offset = shared.extra_offset + round_up(rows * kPair, 128);
    shared.stage_bytes = problem.streams * plan.stream_bytes;
    shared.bytes = shared.sums_offset =
        shared.slots_offset + warps * tile.stages * shared.stage_bytes;
    const int sums = banks * (problem.access & kUnaligned ? 1 : tile.rows);
    if (!forward) shared.bytes += problem.width * (sums * kPair + sizeof(float));
    if (shared.bytes > device.shared_bytes) continue;
    plan.blocks = ceil_div(problem.rows, rows);
    if (forward) return plan;
    plan.step_rows = plan.slices =
        choose_slices(1, plan.blocks, resident_blocks(problem, tile, device));
    spread_blocks(plan, problem, device);
    return plan;
  }
  return {};
}

}  // namespace fusednorm
