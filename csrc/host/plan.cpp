#include "host/plan.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "host/tiles.h"

namespace fusednorm {
namespace {

constexpr int kPair = 2 * sizeof(float);

bool is_column(Family family) {
  return family == Family::kColumnForward || family == Family::kColumnBackward;
}

// The features of the leanest kernels that can serve `needed`.
unsigned covering_features(Family family, unsigned needed) {
  for (const Variant& variant : kVariants) {
    if (variant.family == family && (needed & ~variant.features) == 0) return variant.features;
  }
  throw std::invalid_argument("fusednorm: no kernel combines these stages");
}

bool serves(const Variant& variant, const Problem& problem) {
  return variant.family == problem.family && variant.features == problem.features;
}

int most_vectors(const Problem& problem) {
  int most = 0;
  for (const Variant& variant : kVariants) {
    if (serves(variant, problem)) most = std::max(most, variant.vectors);
  }
  return most;
}

int largest_cluster(const DeviceFacts& device) {
  int size = 1;
  while (device.clusters && size < kMaxCluster && device.resident_clusters[size + 1] > 0) ++size;
  return size;
}

// Rows that one vector holds in the column kernels.
int rows_per_lane(const Problem& problem) {
  return problem.features & kRagged ? 1 : vector_size(problem.format);
}

int fewest_rows(const Tile& tile) { return std::max(1, kWarpSize / tile.threads); }

// Few rows are better spread over the device, `share` to a block, than stacked in a few blocks.
void spread_rows(Tile& tile, int64_t share) {
  const int unit = fewest_rows(tile);
  tile.rows = std::min<int64_t>(tile.rows, ceil_div(share, unit) * unit);
}

// The last of those that the problem's row kernel uses.
Sink last_sink(const Problem& problem) {
  if (problem.features & kRotate) return kSinSink;
  if (problem.family == Family::kRowBackward) return kBackwardScaleSink;
  if (problem.features & kModulate) return kShiftSink;
  return problem.features & kAdd ? kBranchScaleSink : kBiasSink;
}

// Negative if there is no such variant.
int variant_with(const Problem& problem, int vectors) {
  for (int i = 0; i < kVariantCount; ++i) {
    if (serves(kVariants[i], problem) && kVariants[i].vectors == vectors) return i;
  }
  return -1;
}

// Negative if no kernel can run the tile.
int find_variant(const Problem& problem, const Tile& tile) {
  const bool holds =
      problem.family == Family::kRowForward && tile.stages == 0 && !(problem.features & kStreaming);
  if (holds && (problem.streams > 1 || !problem.plain_parameters)) return -1;
  if (is_column(problem.family) && (tile.stages == 0) != (rows_per_lane(problem) == 1)) return -1;
  const bool fixed =
      holds || (problem.family == Family::kRowBackward && !(problem.features & kStreaming));
  return variant_with(problem, fixed ? tile.vectors : 0);
}

// Chooses the kernel for a tile and lays out its shared memory. Empty if either is impossible.
std::optional<Plan> realise(const Problem& problem, Tile tile, const DeviceFacts& device) {
  Plan plan{problem.format, find_variant(problem, tile), tile};
  if (plan.variant < 0) return {};

  const int warps = tile.threads * tile.rows / kWarpSize;
  SharedLayout& shared = plan.shared;
  int64_t bytes = is_column(problem.family)
                      ? (1 + warps) * tile.rows * rows_per_lane(problem) * kPair
                      : 2 * warps * tile.cluster * kPair;
  shared.row_shares = tile.threads / kWarpSize * tile.cluster;
  bytes = shared.extra_offset = round_up(kBlockScratchBytes + static_cast<int>(bytes), 128);
  if (is_column(problem.family)) {
    bytes += round_up(tile.rows * rows_per_lane(problem) * kPair, 128);
  } else if (!(problem.features & kRagged)) {
    shared.sinks = std::max((tile.vectors + 1) / 2, problem.features & kRotate ? tile.stages : 0);
    bytes += int64_t{last_sink(problem) + 1} * shared.sinks * warps * kWarpSize * sizeof(float);
  } else if (problem.family == Family::kRowForward && problem.features == kRagged) {
    bytes += warps * fewest_rows(tile) * 2 * kVectorBytes;
  }
  shared.slots_offset = static_cast<int>(bytes);
  if (tile.stages > 0) {
    constexpr int kWarpBytes = kWarpSize * kVectorBytes;
    if (tile.vectors > device.shared_bytes / kWarpBytes) return {};
    const int spare = problem.features & kRagged ? fewest_rows(tile) : 0;
    plan.stream_bytes = tile.vectors * kWarpBytes + spare * kVectorBytes;
    shared.stats_offset = shared.stage_bytes = problem.streams * plan.stream_bytes;
    // A thread's statistics lie at the position of its first slot.
    if (problem.family == Family::kRowBackward) {
      shared.stage_bytes += spare > 1 ? plan.stream_bytes : kWarpBytes;
    }
    bytes += int64_t{warps} * tile.stages * shared.stage_bytes;
  }
  if (problem.family == Family::kColumnBackward) {
    const bool per_lane = tile.stages > 0;
    const int64_t sums =
        int64_t{problem.width} * (per_lane ? tile.rows * kPair + sizeof(float) : kPair);
    if (per_lane || bytes + sums <= device.shared_bytes) {
      shared.sums_offset = static_cast<int>(bytes);
      bytes += sums;
    }
  }
  if (bytes > device.shared_bytes) return {};
  shared.bytes = static_cast<int>(bytes);
  return plan;
}

// One block needs no second launch for its sums, which is worth a few more steps.
bool suits_one_block(const Problem& problem, const Tile& tile) {
  return problem.family == Family::kRowBackward && problem.rows == problem.group_rows &&
         !(problem.features & kRagged) && problem.rows <= 4u * tile.rows;
}

// Gives up depth, then rows, then adds blocks to the cluster, until the tile fits in shared memory.
std::optional<Plan> fit_on_chip(const Problem& problem, const DeviceFacts& device) {
  const int max_cluster = largest_cluster(device);
  const std::optional<Tile> preferred = preferred_tile(problem, most_vectors(problem), max_cluster);
  if (!preferred) return {};
  Tile tile = *preferred;
  for (; tile.threads < problem.least_threads; tile.threads *= 2) {
    tile.vectors = static_cast<int>(ceil_div(tile.vectors, 2));
    tile.rows = static_cast<int>(ceil_div(tile.rows, 2));
  }
  if (problem.family == Family::kRowBackward) {
    const int blocks = suits_one_block(problem, tile) ? 1 : device.multiprocessors;
    spread_rows(tile, std::min<int64_t>(problem.group_rows, ceil_div(problem.rows, blocks)));
  }
  // Registers are a little faster than slots and give the same bits. Wide fp32 rows and most
  // clusters are the exceptions: they need the higher occupancy that slots allow.
  const bool lean = problem.format != kMixed || tile.threads <= 128;
  if (problem.family == Family::kRowForward && (tile.cluster == 1 || holds_in_clusters(problem)) &&
      tile.threads <= kMostHeldThreads && lean) {
    Tile held = tile;
    held.stages = 0;
    if (auto plan = realise(problem, held, device)) return plan;
  }
  for (;;) {
    if (auto plan = realise(problem, tile, device)) return plan;
    if (tile.stages > 2 || (is_column(problem.family) && tile.stages > 1)) {
      --tile.stages;
    } else if (is_column(problem.family)) {
      if (tile.rows == 1 || tile.threads * tile.rows == kWarpSize) return {};
      tile.rows /= 2;
    } else if (tile.rows > fewest_rows(tile)) {
      tile.rows -= fewest_rows(tile);
    } else if (tile.cluster < max_cluster && tile.threads > 2 * kWarpSize) {
      const int threads_in_row = tile.threads * tile.cluster;
      tile.cluster = std::min(2 * tile.cluster, max_cluster);
      tile.threads = round_up(static_cast<int>(ceil_div(threads_in_row, tile.cluster)), kWarpSize);
    } else if (tile.stages == 2) {
      tile.stages = 1;
    } else {
      return {};
    }
  }
}

Plan stream(Problem& problem, const DeviceFacts& device) {
  problem.features = covering_features(problem.family, problem.features | kStreaming);
  Tile tile;
  tile.threads = problem.family == Family::kRowForward ? kMaxForwardThreads : kMaxBackwardThreads;
  tile.cluster = largest_cluster(device);
  tile.vectors = static_cast<int>(
      ceil_div(problem.width, vector_size(problem.format) * tile.threads * tile.cluster));
  tile.stages = 0;
  return realise(problem, tile, device).value();
}

int64_t columns_covered(const Problem& problem, const Tile& tile) {
  const int64_t spare = problem.skewed() ? ceil_div(tile.threads, kWarpSize) : 0;
  return (int64_t{tile.vectors} * tile.threads - spare) * tile.cluster *
         (is_column(problem.family) ? 1 : vector_size(problem.format));
}

Plan force(const Problem& problem, const Tile& tile, const DeviceFacts& device) {
  const bool column = is_column(problem.family);
  const int threads = tile.threads * tile.rows;
  const int lanes = column ? tile.rows : tile.threads;
  const bool forward = problem.family == Family::kRowForward;
  const bool valid =
      tile.vectors > 0 && tile.rows > 0 && threads > 0 && threads % kWarpSize == 0 &&
      threads <= (forward || problem.family == Family::kColumnForward ? kMaxForwardThreads
                                                                      : kMaxBackwardThreads) &&
      (lanes <= kWarpSize ? lanes == power_of_two_above(lanes)
                          : !column && lanes % kWarpSize == 0) &&
      (!forward || tile.rows == 1 || tile.threads <= kWarpSize) && tile.cluster >= 1 &&
      tile.cluster <= (column || tile.threads <= kWarpSize ? 1 : largest_cluster(device)) &&
      tile.stages >= (column || forward ? 0 : 1) && tile.stages <= (forward ? 1 : kMaxStages) &&
      tile.blocks_per_multiprocessor > 0 && (!column || tile.threads >= rows_per_lane(problem)) &&
      tile.threads >= problem.least_threads && columns_covered(problem, tile) >= problem.width;
  const std::optional<Plan> plan = valid ? realise(problem, tile, device) : std::nullopt;
  if (!plan) throw std::invalid_argument("fusednorm: the forced tile cannot run this call");
  return *plan;
}

// How many persistent blocks share each group's tiles, given room for `resident` blocks at once.
uint32_t choose_slices(int64_t groups, int64_t tiles, int64_t resident) {
  // A block's start, fold and partial cost about as much as this many tiles.
  constexpr int kOverheadTiles = 4;
  constexpr int kMaxWaves = 8;
  int64_t best = 1, best_cost = INT64_MAX;
  for (int waves = 1; waves <= (groups > 1 ? kMaxWaves : 1); ++waves) {
    const int64_t slices = std::clamp<int64_t>(waves * resident / groups, 1, tiles);
    const int64_t cost =
        ceil_div(groups * slices, resident) * (ceil_div(tiles, slices) + kOverheadTiles);
    // Another wave must earn its keep: a few idle multiprocessors cost no bandwidth.
    if (cost < best_cost - best_cost / 16) best = slices, best_cost = cost;
  }
  return static_cast<uint32_t>(best);
}

// A thread's skewed rows must be a whole number of vectors apart. This is the most rows up to
// `wanted` that make them so, or else the fewest.
uint32_t rows_in_phase(const Problem& problem, uint32_t wanted) {
  const int count = vector_size(problem.format);
  const uint32_t unit = count / std::gcd(count, problem.width);
  return std::max(unit, wanted / unit * unit);
}

void size_grid(Plan& plan, const Problem& problem, const DeviceFacts& device) {
  // Bounds each kind of partial sum when rows are very wide.
  constexpr int64_t kMaxPartialBytes = 64 << 20;
  const Tile& tile = plan.tile;
  const int tile_rows = tile.rows * (is_column(problem.family) ? rows_per_lane(problem) : 1);
  if (problem.family == Family::kRowForward || problem.family == Family::kColumnForward) {
    plan.blocks = static_cast<uint32_t>(ceil_div(problem.rows, tile_rows));
    // A cluster's weights do not fit in L1, so warming it would fetch them twice.
    plan.cold_blocks = tile.cluster == 1 ? 2 * device.multiprocessors : 0;
    return;
  }
  const int64_t resident =
      std::clamp<int64_t>(kMaxPartialBytes / (int64_t{problem.width} * sizeof(float)), 1,
                          device.resident_clusters[tile.cluster] * tile.blocks_per_multiprocessor);
  const uint32_t groups = problem.rows / problem.group_rows;
  const int64_t tiles = ceil_div(problem.group_rows, tile_rows);
  plan.slices = suits_one_block(problem, tile) ? 1 : choose_slices(groups, tiles, resident);
  plan.step_rows = plan.slices * tile_rows;
  if (problem.skewed() && plan.slices < tiles) {
    plan.step_rows = rows_in_phase(problem, plan.step_rows);
    plan.slices = ceil_div(std::min(plan.step_rows, problem.rows), tile.rows);
  }
  plan.blocks = groups * plan.slices;
  // Where one block more than planned fits, a launch that overlaps the previous kernel may stack
  // blocks on some multiprocessors and leave others empty. Unused shared memory prevents that.
  if (device.overlaps_launches && 2 * int64_t{plan.blocks} > resident) {
    const int crowding = device.shared_bytes / (tile.blocks_per_multiprocessor + 1);
    plan.shared.bytes = std::max(plan.shared.bytes, crowding);
  }
  if (device.paces) plan.pace = preferred_pace(problem, tile, tiles / plan.slices);
}

// Whether every tile can have a block of its own at once, despite a small twin's registers.
bool takes_one_wave(const Plan& plan, const Problem& problem, const DeviceFacts& device) {
  if (problem.family == Family::kRowBackward) return plan.step_rows >= problem.rows;
  const int resident = kMostHeldThreads / (plan.tile.threads * plan.tile.rows);
  return plan.blocks <= 1u * device.multiprocessors * resident;
}

void prefer_twin(Plan& plan, Problem problem, const DeviceFacts& device) {
  if (!problem.flat || !problem.one_group) return;
  if (problem.skewed() && !problem.in_phase) return;
  const bool small = problem.plain_parameters && plan.tile.cluster == 1 && !problem.skewed() &&
                     takes_one_wave(plan, problem, device);
  problem.features |= small ? kSmall : kFlat;
  if (const int twin = variant_with(problem, plan.tile.vectors); twin >= 0) plan.variant = twin;
}

// As realise, for spans.
std::optional<Plan> realise_spans(const Problem& problem, const Tile& tile,
                                  const DeviceFacts& device) {
  const int threads = tile.threads * tile.rows;
  Plan plan{problem.format, variant_with(problem, tile.vectors), tile};
  if (plan.variant < 0 || !windows_cover(tile.threads, tile.vectors, problem.width) ||
      tile.rows < 1 || threads % kWarpSize != 0 || threads > kMaxBackwardThreads ||
      tile.cluster != 1 || tile.stages < 1 || tile.stages > kMaxStages ||
      tile.blocks_per_multiprocessor < 1) {
    return {};
  }
  const int lanes = problem.dense ? kWarpSize : tile.threads;
  plan.stream_bytes =
      kWarpSize / lanes * span_vectors(lanes, tile.vectors, size_of(problem.format)) * kVectorBytes;
  SharedLayout& shared = plan.shared;
  shared.extra_offset = kBlockScratchBytes;
  shared.slots_offset = round_up(kBlockScratchBytes + problem.width * kPair, 128);
  shared.stats_offset = shared.stage_bytes = problem.streams * plan.stream_bytes;
  if (problem.family == Family::kSpanBackward) shared.stage_bytes += kWarpSize * kPair;
  shared.bytes = shared.slots_offset + threads / kWarpSize * tile.stages * shared.stage_bytes;
  if (shared.bytes > device.shared_bytes) return {};
  return plan;
}

// Empty if the problem, or the forced tile, is one for the row or column kernels.
std::optional<Plan> plan_spans(Problem problem, const DeviceFacts& device,
                               const std::optional<Tile>& forced) {
  if (is_column(problem.family) || !problem.is_odd() || !problem.one_group ||
      problem.features & ~(kRagged | kCentre)) {
    return {};
  }
  problem.family =
      problem.family == Family::kRowForward ? Family::kSpanForward : Family::kSpanBackward;
  problem.features = kRagged | (problem.dense ? kFlat : 0u);
  std::optional<Tile> tile = forced ? forced : preferred_span_tile(problem);
  if (!tile) return {};
  if (!forced) spread_rows(*tile, ceil_div(problem.rows, device.multiprocessors));
  std::optional<Plan> plan = realise_spans(problem, *tile, device);
  while (!plan && !forced && (tile->rows -= fewest_rows(*tile)) > 0) {
    plan = realise_spans(problem, *tile, device);
  }
  if (plan) size_grid(*plan, problem, device);
  return plan;
}

}  // namespace

Plan make_plan(const Problem& asked, const DeviceFacts& device, const std::optional<Tile>& forced) {
  if (const std::optional<Plan> plan = plan_spans(asked, device, forced)) return *plan;
  Problem problem = asked;
  if (problem.family == Family::kRowForward && needs_plain_parameters(problem.features) &&
      !problem.plain_parameters) {
    problem.features |= kAdd;
  }
  problem.features = covering_features(problem.family, problem.features);
  if (problem.skewed() && !problem.one_group) {
    problem.features = covering_features(problem.family, problem.features | kModulate);
  }
  std::optional<Plan> plan =
      forced ? force(problem, *forced, device) : fit_on_chip(problem, device);
  if (!plan && is_column(problem.family)) {
    problem.features |= kRagged;  // Which stages nothing, and so takes any number of channels.
    plan = fit_on_chip(problem, device).value();
  }
  if (!plan) plan = stream(problem, device);
  size_grid(*plan, problem, device);
  prefer_twin(*plan, problem, device);
  return *plan;
}

std::string kernel_name(Format format, int index) {
  static const char* const families[] = {"row_forward",     "row_backward", "column_forward",
                                         "column_backward", "span_forward", "span_backward"};
  static const char* const formats[] = {"mixed", "fp16", "bf16"};
  static const char* const features[] = {"add",      "gate",   "modulate",  "centre",
                                         "branch",   "ragged", "streaming", "rotate",
                                         "quantise", "flat",   "small"};
  const Variant& variant = kVariants[index];
  std::string name = families[static_cast<int>(variant.family)];
  name = name + "<" + formats[static_cast<int>(format)];
  for (size_t bit = 0; bit < std::size(features); ++bit) {
    if (variant.features >> bit & 1) name = name + "," + features[bit];
  }
  if (variant.vectors) name += "," + std::to_string(variant.vectors);
  return name + ">";
}

std::string describe(const Plan& plan) {
  const Tile& tile = plan.tile;
  const Family family = kVariants[plan.variant].family;
  const bool span = family == Family::kSpanForward || family == Family::kSpanBackward;
  std::string text = kernel_name(plan.format, plan.variant) + ", tile " +
                     std::to_string(tile.vectors) + (span ? " columns x " : " vectors x ") +
                     std::to_string(tile.threads) + " threads x " + std::to_string(tile.rows) +
                     (is_column(family) ? " lanes" : " rows");
  if (tile.cluster > 1) text += ", cluster of " + std::to_string(tile.cluster);
  return text;
}

}  // namespace fusednorm
