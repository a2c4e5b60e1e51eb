#include <algorithm>
#include <stdexcept>

#include "families/plan.h"

namespace fusednorm {
namespace {

// Threads take about six channels each, and the rest of the block lies along the rows. Where that
// would leave a channel too short a piece of memory, a cluster shares out the channels.
Tile preferred_tile(const Problem& problem, bool forward, int max_cluster) {
  constexpr int kThreads = 512, kLeastBlock = 128;
  const bool unaligned = problem.access & kUnaligned;
  const int most_channels = !unaligned                           ? (forward ? problem.width : 768)
                            : forward && problem.piece_bytes > 2 ? 192
                                                                 : 384;
  const int cluster = std::min<int64_t>(
      power_of_two_above(ceil_div(problem.width, most_channels * 4 / 3 + 1)), max_cluster);
  const int width = ceil_div(problem.width, cluster);
  // Where instructions set the time, small blocks wait for each other less.
  const bool is_heavy = problem.stages & kImageStages && width <= 256;
  const int least =
      forward || unaligned || is_heavy || width <= 64 ? vector_size(problem.format) : 32;
  const int each = (forward && width > 768) || unaligned ? 8 : 6;
  const int threads = std::clamp(power_of_two_above(ceil_div(width, each)), least,
                                 width <= 2048 ? kThreads / 2 : kThreads);
  int lanes = forward && threads == kThreads / 2 ? 4 : kThreads / threads;
  if (unaligned) {
    lanes = std::min(
        lanes, std::max(threads < 64 && problem.piece_bytes > 2 ? 8 : 4, kLeastBlock / threads));
  } else if (is_heavy) {
    lanes = std::max(4, (forward ? 2 : 1) * kLeastBlock / threads);
  }
  lanes = std::min(lanes, kWarpSize);
  return {static_cast<int>(ceil_div(width, threads)),
          threads,
          lanes,
          cluster,
          forward || unaligned ? 1 : 2,
          std::max(kThreads / (threads * lanes), 1)};
}

}  // namespace

std::optional<Plan> plan_columns(Problem problem, const DeviceFacts& device,
                                 const std::optional<Tile>& forced) {
  const bool forward = problem.family == Family::kColumnForward;
  if (problem.access & ~kUnaligned) return {};
  const int banks = problem.stages & kPreBias ? 2 : 1;  // Of ChannelSums.
  cover(problem);
  Tile tile = forced.value_or(preferred_tile(problem, forward, largest_cluster(device)));
  if (tile.vectors != ceil_div(problem.width, tile.threads * tile.cluster) ||
      tile.cluster > largest_cluster(device) || tile.threads < vector_size(problem.format) ||
      tile.threads * tile.rows > (forward ? kMaxForwardThreads : kMaxBackwardThreads)) {
    throw std::invalid_argument("fusednorm: that tile cannot run the column kernels");
  }
  if (tile.vectors > device.shared_bytes / kWarpBytes) return {};
  // Gives up depth and then lanes, until the tile fits.
  for (; tile.threads * tile.rows >= kWarpSize; tile.stages > 1 ? --tile.stages : tile.rows /= 2) {
    Plan plan{problem.format, variant_with(problem, 0), tile};
    const int warps = tile.threads * tile.rows / kWarpSize,
              rows = tile.rows * vector_size(problem.format);
    SharedLayout& shared = plan.shared;
    plan.along_rows = true, plan.stream_bytes = tile.vectors * kWarpBytes;
    shared.extra_offset = round_up(kBlockScratchBytes + (1 + warps) * rows * kPair, 128);
    shared.mail_offset = shared.extra_offset + round_up(rows * kPair, 128);
    shared.slots_offset = shared.mail_offset +
                          (tile.cluster > 1 ? round_up(2 * tile.cluster * rows * kPair, 128) : 0);
    shared.stage_bytes = problem.streams * plan.stream_bytes;
    shared.bytes = shared.sums_offset =
        shared.slots_offset + warps * tile.stages * shared.stage_bytes;

    if (!forward)
      shared.bytes += tile.vectors * tile.threads * (banks * tile.rows * kPair + sizeof(float));
    if (shared.bytes > device.shared_bytes) continue;
    plan.blocks = ceil_div(problem.rows, rows);
    if (forward) return plan;
    int& resident = plan.tile.blocks_per_multiprocessor;
    resident = std::clamp(device.shared_bytes / (shared.bytes + 1024), 1, resident);
    plan.step_rows = plan.slices =
        choose_slices(1, plan.blocks, resident_blocks(problem, plan.tile, device));
    spread_blocks(plan, problem, device);
    return plan;
  }
  return {};
}

}  // namespace fusednorm
