// Fits the row kernels' preferred tiles to the device.
#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "families/row/row_tuning.h"

namespace fusednorm {
namespace {

bool is_forward(const Problem& problem) { return problem.family == Family::kRowForward; }

int most_vectors(const Problem& problem) {
  int most = kMostVectors;
  while (most > 0 && !kernel_with(problem, most)) --most;
  return most;
}

// A forward tile without a buffer asks for a held kernel, unless its rows are streamed.
std::optional<Kernel> kernel_for(const Problem& problem, const Tile& tile) {
  if (problem.access & kStreaming) return kernel_with(problem, 0);
  if (!is_forward(problem)) return kernel_with(problem, tile.vectors);
  if (tile.buffers > 0) return kernel_with(problem, 0);
  if (problem.streams > 1) return {};
  return special_kernel(problem, kHeld, tile.vectors, tile.vectors);
}

// Lays out a tile's shared memory. There is no plan if it does not fit, or if there is no kernel.
std::optional<Plan> realise(const Problem& problem, const std::optional<Kernel>& kernel, Tile tile,
                            const DeviceFacts& device) {
  if (!kernel) return {};
  Plan plan{*kernel, tile};
  const int warps = tile.threads * tile.rows / kWarpSize;
  SharedLayout& shared = plan.shared;
  shared.row_shares = tile.threads / kWarpSize * tile.cluster;
  shared.extra_offset = round_up(kBlockScratchBytes + 2 * warps * tile.cluster * kPairBytes, 128);
  int64_t bytes = shared.extra_offset;
  if (!(problem.access & kUnaligned)) {
    shared.prefetch_words =
        std::max((tile.vectors + 1) / 2, problem.features & kRotate ? tile.buffers : 0);
    bytes += int64_t{last_prefetch(is_forward(problem), problem.features) + 1} *
             shared.prefetch_words * warps * kWarpSize * sizeof(float);
  } else if (problem.access & kPlainParameters) {
    bytes += warps * fewest_rows(tile) * 2 * kVectorBytes;
  }
  shared.slots_offset = static_cast<int>(bytes);
  if (tile.buffers > 0) {
    if (tile.vectors > device.shared_bytes / kWarpBytes) return {};
    const int spare = problem.access & kUnaligned ? fewest_rows(tile) : 0;
    plan.stream_bytes = tile.vectors * kWarpBytes + spare * kVectorBytes;
    shared.stats_offset = shared.buffer_bytes =
        (problem.streams - problem.transposed_streams) * plan.stream_bytes;
    // A thread's statistics lie at the position of its first slot.
    if (!is_forward(problem)) shared.buffer_bytes += spare > 1 ? plan.stream_bytes : kWarpBytes;
    bytes += int64_t{warps} * tile.buffers * shared.buffer_bytes;
  }
  if (problem.transposed_streams) {
    const int count = vector_size(problem.format);
    shared.tiles_offset = static_cast<int>(bytes);
    shared.tiles_bytes = problem.transposed_streams * problem.width / count *
                         transposed_vector_pitch(count, tile.rows * size_of(problem.format));
    bytes += int64_t{tile.buffers} * shared.tiles_bytes;
    // Backward folds its column sums from the start of the slots on.
    const int sums = warps * kWarpSize * tile.vectors * count * sizeof(float);
    if (!is_forward(problem)) bytes = std::max<int64_t>(bytes, shared.slots_offset + sums);
  }
  if (bytes > device.shared_bytes) return {};
  shared.bytes = static_cast<int>(bytes);
  return plan;
}

std::optional<Plan> realise(const Problem& problem, const Tile& tile, const DeviceFacts& device) {
  return realise(problem, kernel_for(problem, tile), tile, device);
}

// Plans the preferred tile. Until that fits in shared memory, it gives up buffers, then rows, and
// then adds blocks to the cluster.
std::optional<Plan> fit_on_chip(const Problem& problem, const DeviceFacts& device) {
  const int max_cluster = largest_cluster(device);
  const std::optional<Tile> preferred =
      is_forward(problem) ? forward_tile(problem, max_cluster)
                          : backward_tile(problem, most_vectors(problem), max_cluster);
  if (!preferred) return {};
  Tile tile = *preferred;
  for (; tile.threads < problem.least_threads; tile.threads *= 2) {
    tile.vectors = static_cast<int>(ceil_div(tile.vectors, 2));
    tile.rows = static_cast<int>(ceil_div(tile.rows, 2));
  }
  if (!is_forward(problem)) {
    tile = for_short_cohorts(problem, tile, device);
    // Few rows are better spread over the device than stacked in a few blocks.
    const int blocks = suits_one_block(problem, tile) ? 1 : usable_multiprocessors(device);
    int64_t share = std::min<int64_t>(problem.cohort_rows, ceil_div(problem.rows, blocks));
    // The two calls of a pair must agree on a tile, so it cannot depend on their rows.
    if (problem.access & kPaired && problem.is_one_cohort) share = tile.rows;
    tile.rows =
        std::min<int64_t>(tile.rows, ceil_div(share, fewest_rows(tile)) * fewest_rows(tile));
  } else if (suits_registers(problem, tile)) {
    Tile held = tile;
    held.buffers = 0;
    if (auto plan = realise(problem, held, device)) return plan;
  }
  for (;;) {
    if (auto plan = realise(problem, tile, device)) return plan;
    if (tile.buffers > 2) {
      --tile.buffers;
    } else if (tile.rows > fewest_rows(tile)) {
      tile.rows -= fewest_rows(tile);
    } else if (tile.cluster < max_cluster && tile.threads > 2 * kWarpSize) {
      const int threads_in_row = tile.threads * tile.cluster;
      tile.cluster = std::min(2 * tile.cluster, max_cluster);
      tile.threads = round_up(static_cast<int>(ceil_div(threads_in_row, tile.cluster)), kWarpSize);
    } else if (tile.buffers == 2) {
      tile.buffers = 1;
    } else {
      return {};
    }
  }
}

// Plans the streaming access, which serves rows of any width.
Plan stream(Problem& problem, const DeviceFacts& device) {
  problem.needed_access |= kStreaming;
  cover(problem);
  const int threads = is_forward(problem) ? kMaxForwardThreads : kMaxBackwardThreads;
  const int cluster = largest_cluster(device);
  const int vectors = ceil_div(problem.width, vector_size(problem.format) * threads * cluster);
  return realise(problem, {vectors, threads, 1, cluster, 0}, device).value();
}

bool is_valid(const Problem& problem, const Tile& tile, const DeviceFacts& device) {
  const int threads = tile.threads * tile.rows;
  const bool forward = is_forward(problem), narrow = tile.threads <= kWarpSize;
  const int spare = problem.is_offset() ? ceil_div(tile.threads, kWarpSize) : 0;
  const int64_t vectors = (int64_t{tile.vectors} * tile.threads - spare) * tile.cluster;
  return tile.vectors > 0 && tile.rows > 0 && threads > 0 && threads % kWarpSize == 0 &&
         threads <= (forward ? kMaxForwardThreads : kMaxBackwardThreads) &&
         (narrow ? kWarpSize % tile.threads : tile.threads % kWarpSize) == 0 &&
         (!forward || tile.rows == 1 || narrow) && tile.cluster >= 1 &&
         tile.cluster <= (narrow ? 1 : largest_cluster(device)) && tile.buffers >= !forward &&
         tile.buffers <= (forward ? 1 : kMaxBuffers) && tile.blocks_per_multiprocessor > 0 &&
         tile.threads >= problem.least_threads &&
         vectors * vector_size(problem.format) >= problem.width;
}

void size_grid(Plan& plan, const Problem& problem, const DeviceFacts& device) {
  const Tile& tile = plan.tile;
  const int64_t tiles = ceil_div(problem.cohort_rows, tile.rows);
  if (is_forward(problem)) {
    plan.blocks = tiles, plan.cold_blocks = cold_blocks(tile, device);
    const unsigned features = plan.kernel.traits().features, access = plan.kernel.traits().access;
    if (looks_ahead(features, access)) plan.lookahead = preferred_lookahead(problem, tile, device);
    if (may_halve(features, access) && tile.vectors > kMostVectors && tile.threads >= kWarpSize)
      plan.halved_vectors = tile.vectors;
    return;
  }
  const int64_t cohorts = problem.rows / problem.cohort_rows;
  const uint32_t slices =
      suits_one_block(problem, tile)
          ? 1
          : choose_slices(cohorts, tiles, resident_blocks(problem, tile, device));
  // A thread's offset rows must be a whole number of vectors apart.
  const int count = vector_size(problem.format);
  const uint32_t unit = problem.is_offset() ? count / std::gcd(count, problem.width) : 1;
  assign_rows(plan, problem, {problem.cohort_rows, static_cast<uint32_t>(tile.rows), unit}, slices,
              device);
  if (device.paces) plan.pace = preferred_pace(problem, tile, tiles / slices, device);
  if (plan.pace.cycles > 0.f) plan.pace.blocks = plan.crews[1].first_block;
}

// To the planner, each segment of a cohort's rows is a cohort of its own.
std::optional<Plan> plan_segments(Problem problem, const DeviceFacts& device) {
  if (is_forward(problem) || problem.needed_access || problem.needed_features & ~kSegmentedFeatures)
    return {};
  const int width = kSegmentTile.vectors * kSegmentTile.threads * vector_size(problem.format);
  const int64_t segments = ceil_div(problem.width, width);
  if (segments > kMostSegments || segments * problem.rows > kMaxRows) return {};
  problem.features = kSegmentedFeatures, problem.access = kSegmented;
  problem.width = width, problem.rows *= segments, problem.is_in_segments = true;
  std::optional<Plan> plan;
  for (Tile tile = kSegmentTile; !plan && tile.buffers > 0; --tile.buffers)
    plan = realise(problem, tile, device);
  if (!plan) return {};
  size_grid(*plan, problem, device);
  plan->segments = segments, plan->blocks /= segments;
  return plan;
}

// Persistent blocks pay only where they keep column sums, or the call is short. Otherwise many
// small blocks, which the device starts in order, read memory more evenly.
bool suits_brief_blocks(const Problem& problem, const DeviceFacts& device) {
  const double bytes = 1. * problem.rows * problem.width * size_of(problem.format);
  return !is_forward(problem) && !(problem.features & kFullScale) &&
         !(problem.access & kUnaligned) && bytes * problem.streams > device.l2_bytes;
}

Plan in_brief_blocks(Tile tile, const Problem& problem, const DeviceFacts& device) {
  constexpr int kThreads = 128, kSteps = 4;
  tile.rows = std::max(fewest_rows(tile), kThreads / tile.threads);
  tile.buffers = 2;
  Plan plan = realise(problem, tile, device).value();
  const uint32_t rows = problem.cohort_rows;
  plan.slices = ceil_div(problem.cohort_rows, tile.rows * kSteps);
  plan.crews[0] = {0, 0, 0, rows, Divisor(plan.slices), Divisor(plan.slices * tile.rows)};
  plan.blocks = problem.rows / problem.cohort_rows * plan.slices;
  return plan;
}

// Without a norm, the columns of a row do not depend on each other. So a wide row is cut into equal
// segments, each of which a block takes on its own.
Plan plan_without_norm(Problem problem, const DeviceFacts& device) {
  const int count = vector_size(problem.format), width = problem.width;
  const int most =
      count * kMostSegmentThreads * (is_forward(problem) ? kMostVectors : most_vectors(problem));
  const bool is_cut = width > most;
  if (is_cut) problem.width = round_up(ceil_div(width, ceil_div(width, most)), count);
  Plan plan = fit_on_chip(problem, device).value();
  const int segments = is_cut ? ceil_div(width, plan.tile.vectors * plan.tile.threads * count) : 1;
  if (is_cut && !is_forward(problem)) problem.rows *= segments, problem.is_in_segments = true;
  if (suits_brief_blocks(problem, device)) {
    plan = in_brief_blocks(plan.tile, problem, device);
  } else {
    size_grid(plan, problem, device);
  }
  plan.segments = segments;
  if (!is_forward(problem)) plan.blocks /= segments;
  return plan;
}

// Plans a forward call on a short kernel that has from `least` to `most` vectors.
std::optional<Plan> plan_short(const Problem& problem, const Tile& tile, int least, int most,
                               const DeviceFacts& device) {
  const std::optional<Kernel> kernel = special_kernel(problem, kShort, least, most);
  if (!kernel || !suits_short_kernel(problem, *kernel, tile, device)) return {};
  std::optional<Plan> plan = realise(problem, kernel, tile, device);
  if (plan) size_grid(*plan, problem, device);
  return plan;
}

// The same plan with a lane for each vector, if the row then fits in a warp.
std::optional<Plan> spread(const Tile& usual, const Problem& problem, const DeviceFacts& device) {
  const int lanes = usual.threads * power_of_two_above(usual.vectors);
  if (usual.vectors > kMostVectors || lanes > kWarpSize) return {};
  std::optional<Plan> plan =
      plan_short(problem, spread_tile(lanes), kSpreadVectors, kSpreadVectors, device);
  if (plan) plan->unspread_threads = usual.threads;
  return plan;
}

// The same plan on a short kernel, if the call has few enough rows and there is one for it.
std::optional<Plan> shortened(const Plan& usual, Problem problem, const DeviceFacts& device) {
  Tile tile = usual.tile;
  if (!problem.is_one_cohort || tile.cluster > 1) return {};
  if (!is_forward(problem)) {
    const bool takes_one_step = usual.crews[0].step_rows.value >= problem.rows;
    const auto kernel = special_kernel(problem, kShort, tile.vectors, tile.vectors);
    if (!takes_one_step || !kernel) return {};
    Plan plan = usual;
    plan.kernel = *kernel;
    return plan;
  }
  if (const auto plan = spread(tile, problem, device)) return plan;
  tile.buffers = 0;
  if (usual.halved_vectors) {
    tile.vectors = static_cast<int>(ceil_div(tile.vectors, 2));
    tile.threads *= 2;
    tile.rows = 1;
  }
  if (tile.threads >= kWarpSize) problem.allowed_access |= kWholeWarps;
  std::optional<Plan> plan =
      plan_short(problem, tile, std::max(tile.vectors, kSpreadVectors + 1), kMostVectors, device);
  if (plan) plan->halved_vectors = usual.halved_vectors;
  return plan;
}

}  // namespace

Plan plan_rows(Problem problem, const DeviceFacts& device, const std::optional<Tile>& forced) {
  cover(problem);
  if (problem.features & kNoNorm) return plan_without_norm(problem, device);
  std::optional<Plan> plan = !forced ? fit_on_chip(problem, device)
                             : is_valid(problem, *forced, device)
                                 ? realise(problem, *forced, device)
                                 : std::nullopt;
  if (!plan && forced)
    throw std::invalid_argument("fusednorm: the forced tile cannot run this call");
  if (!plan) {
    if (const auto segmented = plan_segments(problem, device)) return *segmented;
    plan = stream(problem, device);
  }
  size_grid(*plan, problem, device);
  return shortened(*plan, problem, device).value_or(*plan);
}

// A row is split as a contiguous one is, which gives it the same bits.
std::optional<Plan> plan_transposed_rows(Problem problem, const DeviceFacts& device) {
  const unsigned features = is_forward(problem) ? kAnyNorm : kLayerGradient;
  if (problem.needed_access || problem.needed_features & ~features || !problem.is_one_cohort)
    return {};
  Problem copied = problem;
  copied.transposed_streams = 0;
  cover(copied);
  const std::optional<Plan> contiguous = fit_on_chip(copied, device);
  if (!contiguous) return {};
  problem.features = features, problem.access = kTransposed;
  const std::optional<Tile> tile = transposed_tile(problem, contiguous->tile);
  if (!tile) return {};
  std::optional<Plan> plan = realise(problem, *tile, device);
  if (plan) size_grid(*plan, problem, device);
  return plan;
}

}  // namespace fusednorm
