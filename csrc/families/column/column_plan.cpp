// The planner of the column kernels. It chooses a cluster and a tile, and shrinks the tile until it
// fits in shared memory.
#include <algorithm>
#include <stdexcept>

#include "families/plan.h"

namespace fusednorm {
namespace {

// Past some width a block's piece of each channel is too short, and a cluster shares them out.
int preferred_cluster(const Problem& problem, bool forward, int max_cluster) {
  const bool unaligned = problem.access & kUnaligned;
  if (forward && !unaligned) return 1;
  const int most_channels = !unaligned ? 1024 : forward ? 128 : problem.piece_bytes > 2 ? 256 : 512;
  return std::min(power_of_two_above(ceil_div(problem.width, most_channels)), max_cluster);
}

// Threads take six to eight channels each, and the rest of the block lies along the rows.
Tile preferred_tile(const Problem& problem, bool forward, int cluster) {
  constexpr int kThreads = 512, kLeastBlock = 128;
  const bool unaligned = problem.access & kUnaligned;
  const int width = ceil_div(problem.width, cluster);
  // Where instructions set the time, small blocks wait for each other less.
  const bool is_heavy = width <= 256 && (problem.features & kImageStages ||
                                         (forward && problem.card->prefers_small_column_blocks));
  const int least =
      forward || unaligned || is_heavy || width <= 64 ? vector_size(problem.format) : 32;
  const int each = unaligned || is_heavy || (forward && width > 768) ? 8 : 6;
  const int threads = std::clamp(power_of_two_above(ceil_div(width, each)), least,
                                 width <= 2048 ? kThreads / 2 : kThreads);
  int lanes = forward && threads == kThreads / 2 ? 4 : kThreads / threads;
  if (unaligned) {
    // Pieces that straddle sectors should be long, but single elements need many blocks instead.
    const int wanted = problem.piece_bytes > 2 ? (forward && threads > 16 ? 8 : 16)
                       : forward               ? 8
                                               : 4;
    lanes = std::min(lanes, std::max(wanted, kLeastBlock / threads));
  } else if (is_heavy) {
    lanes = std::max(4, (forward ? 2 : 1) * kLeastBlock / threads);
  }
  lanes = std::min(lanes, kWarpSize);
  const int vectors = ceil_div(width, threads), buffers = forward || unaligned ? 1 : 2;
  return {vectors, threads, lanes, cluster, buffers, std::max(kThreads / (threads * lanes), 1)};
}

}  // namespace

std::optional<Plan> plan_columns(Problem problem, const DeviceFacts& device,
                                 const std::optional<Tile>& forced) {
  const bool forward = problem.family == Family::kColumnForward;
  if (problem.needed_access & ~kUnaligned) return {};
  const int banks = problem.needed_features & kPreBias ? 2 : 1;  // Of ChannelSums.
  cover(problem);
  const int cluster = preferred_cluster(problem, forward, largest_cluster(device));
  Tile tile = forced.value_or(preferred_tile(problem, forward, cluster));
  if (tile.vectors != ceil_div(problem.width, tile.threads * tile.cluster) ||
      tile.cluster > largest_cluster(device) || tile.threads < vector_size(problem.format) ||
      tile.threads * tile.rows > (forward ? kMaxForwardThreads : kMaxBackwardThreads)) {
    throw std::invalid_argument("fusednorm: that tile cannot run the column kernels");
  }
  if (tile.vectors > device.shared_bytes / kWarpBytes) return {};
  // Gives up buffers and then lanes, until the tile fits.
  for (; tile.threads * tile.rows >= kWarpSize;
       tile.buffers > 1 ? --tile.buffers : tile.rows /= 2) {
    Plan plan{kernel_with(problem, 0).value(), tile};
    const int warps = tile.threads * tile.rows / kWarpSize,
              rows = tile.rows * vector_size(problem.format);
    SharedLayout& shared = plan.shared;
    plan.along_rows = true, plan.stream_bytes = tile.vectors * kWarpBytes;
    shared.extra_offset = round_up(kBlockScratchBytes + (1 + warps) * rows * kPairBytes, 128);
    shared.cluster_sums_offset = shared.extra_offset + round_up(rows * kPairBytes, 128);
    shared.slots_offset =
        shared.cluster_sums_offset +
        (tile.cluster > 1 ? round_up(2 * tile.cluster * rows * kPairBytes, 128) : 0);
    shared.buffer_bytes = problem.streams * plan.stream_bytes;
    shared.bytes = shared.sums_offset =
        shared.slots_offset + warps * tile.buffers * shared.buffer_bytes;

    if (!forward)
      shared.bytes +=
          tile.vectors * tile.threads * (banks * tile.rows * kPairBytes + sizeof(float));
    if (shared.bytes > device.shared_bytes) continue;
    const uint32_t tiles = ceil_div(problem.rows, rows);
    if (forward) return plan.blocks = tiles, plan;
    int& resident = plan.tile.blocks_per_multiprocessor;
    resident = std::clamp(device.shared_bytes / (shared.bytes + 1024), 1, resident);
    const uint32_t slices = choose_slices(1, tiles, resident_blocks(problem, plan.tile, device));
    assign_rows(plan, problem, {tiles, 1, 1}, slices, device);
    return plan;
  }
  return {};
}

}  // namespace fusednorm
