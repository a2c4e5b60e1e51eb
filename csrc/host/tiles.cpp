// The figures come from `python -m benchmarks.tune` on an H100 (docs/performance.md).
#include "host/tiles.h"

#include <algorithm>
#include <cmath>

namespace fusednorm {
namespace {

// For plain norms of 16-bit rows.
struct Tuned {
  int width;
  struct {
    int vectors, threads, rows;
  } forward;
  Tile backward;
};

// clang-format off
constexpr Tuned kTuned[] = {
    {64,    {3, 4, 32},  {2, 4, 80, 1, 4, 1}},
    {72,    {3, 4, 64},  {3, 4, 96, 1, 3, 1}},
    {88,    {4, 4, 64},  {2, 8, 32, 1, 3, 2}},
    {104,   {2, 8, 16},  {2, 8, 64, 1, 3, 1}},
    {128,   {4, 4, 32},  {2, 8, 32, 1, 2, 2}},
    {192,   {3, 8, 32},  {3, 8, 32, 1, 3, 1}},
    {256,   {3, 16, 16}, {2, 16, 24, 1, 3, 1}},
    {320,   {3, 16, 16}, {3, 16, 16, 1, 2, 2}},
    {384,   {3, 16, 16}, {3, 16, 24, 1, 2, 1}},
    {512,   {3, 32, 4},  {2, 32, 12, 1, 3, 1}},
    {640,   {4, 32, 4},  {3, 32, 8, 1, 2, 2}},
    {768,   {4, 32, 4},  {2, 64, 4, 1, 3, 2}},
    {1024,  {2, 64, 1},  {2, 64, 8, 1, 2, 1}},
    {1152,  {3, 64, 1},  {3, 64, 4, 1, 2, 2}},
    {1280,  {3, 64, 1},  {3, 64, 8, 1, 2, 1}},
    {1536,  {3, 64, 1},  {3, 64, 4, 1, 3, 1}},
    {1600,  {3, 96, 1},  {4, 64, 3, 1, 2, 2}},
    {1792,  {2, 128, 1}, {3, 96, 2, 1, 3, 2}},
    {2048,  {2, 128, 1}, {3, 96, 5, 1, 2, 1}},
    {2240,  {3, 96, 1},  {3, 96, 2, 1, 2, 2}},
    {2560,  {3, 128, 1}, {3, 128, 4, 1, 2, 1}},
    {3072,  {3, 128, 1}, {3, 128, 2, 1, 3, 1}},
    {3584,  {3, 160, 1}, {2, 224, 2, 1, 3, 1}},
    {4096,  {2, 256, 1}, {2, 256, 2, 1, 2, 1}},
    {5120,  {4, 160, 1}, {3, 224, 2, 1, 2, 1}},
    {6144,  {3, 256, 1}, {3, 256, 2, 1, 2, 1}},
    {7168,  {4, 224, 1}, {2, 448, 1, 1, 3, 1}},
    {8192,  {4, 256, 1}, {2, 512, 1, 1, 3, 1}},
    {12288, {4, 384, 1}, {3, 256, 2, 2, 2, 1}},
    {16384, {4, 512, 1}, {2, 512, 1, 2, 3, 1}},
};
// clang-format on

// Backward, for 16-bit rows that share lines: ranges of widths where the rules choose badly.
struct TunedRange {
  int above, most;
  bool skewed;
  Tile tile;
};

constexpr TunedRange kTunedRanges[] = {
    {12160, 13680, true, {3, 192, 1, 3, 2, 2}},
    {18432, 20480, false, {3, 224, 2, 4, 2, 1}},
    {24576, 25600, false, {4, 224, 2, 4, 2, 1}},
    {28672, 32768, false, {4, 128, 3, 8, 2, 1}},
};

const Tuned* find_tuned(const Problem& problem) {
  if (problem.format == kMixed) return nullptr;
  const auto found = std::find_if(std::begin(kTuned), std::end(kTuned),
                                  [&](const Tuned& tuned) { return tuned.width == problem.width; });
  return found == std::end(kTuned) ? nullptr : found;
}

const Tile* find_tuned_backward(const Problem& problem) {
  if (problem.format == kMixed || problem.streams != 2 || problem.features & kRotate)
    return nullptr;
  for (const TunedRange& range : kTunedRanges) {
    const bool within = range.above < problem.width && problem.width <= range.most;
    if (within && range.skewed == problem.skewed() && problem.shares_lines()) return &range.tile;
  }
  const Tuned* tuned = problem.skewed() ? nullptr : find_tuned(problem);
  return tuned ? &tuned->backward : nullptr;
}

int vectors_in_row(const Problem& problem) {
  return static_cast<int>(ceil_div(problem.width, vector_size(problem.format)));
}

// The split of `vectors` with the least cost(vectors per thread, threads); none if no split has few
// enough threads. Each warp's share of the row leaves `spare` vectors free.
template <class Cost>
std::optional<Tile> cheapest_split(int vectors, int spare, int most_each, int most_threads,
                                   Cost cost) {
  std::optional<Tile> best;
  double best_cost = 0;
  for (int each = std::min(2, most_each); each <= most_each; ++each) {
    const int needed = static_cast<int>(ceil_div(vectors + spare, each));
    const int warps = static_cast<int>(ceil_div(vectors, each * kWarpSize - spare));
    const int threads = needed <= kWarpSize ? power_of_two_above(needed) : warps * kWarpSize;
    if (threads > most_threads) continue;
    // With very few lanes to a row, a request covers parts of too many lines.
    const int enough = vectors >= 8 ? 4 : std::min(2, vectors - 1);
    const double total = cost(each, threads) + (threads < enough ? 1 : 0);
    if (!best || total < best_cost) best = Tile{each, threads}, best_cost = total;
  }
  return best;
}

// The share of `room` threads that whole blocks, or rows, of `threads` can fill.
double filled(int room, int threads) {
  const int unit = std::max(threads, kWarpSize);
  return 1.0 * (room / unit * unit) / room;
}

// What a kind of forward kernel wants of its tile.
struct Appetite {
  double vectors;             // Per thread.
  double keenness;            // The cost of each factor of two away from that.
  int room;                   // Threads on a multiprocessor that its registers allow.
  int most_per_block = 2560;  // Past this many vectors, too few blocks hide each other's phases,
  int in_cluster = 1280;      // and a cluster's blocks take about this many each.
};

// These have more arithmetic than the memory system hides, and most of it is per thread.
bool is_busy(const Problem& problem) {
  return problem.features & kRotate || (problem.features & kQuantise && problem.main_streams == 1);
}

Appetite forward_appetite(const Problem& problem) {
  if (problem.is_odd()) {
    constexpr int kMostPerBlock = 3072;
    // A cluster's fp32 rows are faster in fewer threads. Aligned ones can be much slower so.
    const bool fewer_threads = problem.format == kMixed && problem.main_streams == 1 &&
                               vectors_in_row(problem) > kMostPerBlock;
    return {fewer_threads ? 7. : 5., 0.3, 1280, kMostPerBlock, 2560};
  }
  if (is_busy(problem)) return {4, 0.12, 1024};
  const bool wide = int64_t{vectors_in_row(problem)} * problem.main_streams > 1024;
  return {wide ? 4. : problem.main_streams == 1 ? 3. : 2., 0.2, 1536};
}

// The cost of a few lanes to a row, whose stores then cover parts of sectors.
double sector_cost(const Problem& problem, int each, int threads) {
  if (problem.is_odd()) return 0.2 * each / threads;
  const int vectors = vectors_in_row(problem);
  return threads < 8 && vectors > 12 && vectors % 2 != 0 ? 0.2 : 0;
}

// The cluster that holds a row in the fewest registers. Empty if one block can, or no cluster.
std::optional<Tile> held_in_cluster(int vectors, int max_cluster) {
  if (vectors <= kMostHeldVectors * kMostHeldThreads) return {};
  std::optional<Tile> best;
  double best_cost = 0;
  for (int cluster = 2; cluster <= max_cluster; ++cluster) {
    const int threads = round_up(ceil_div(vectors, cluster * kMostHeldVectors), kWarpSize);
    if (threads < 160 || threads > kMostHeldThreads) continue;
    const double cost = 1.0 * threads * cluster * kMostHeldVectors / vectors /
                            filled(2 * kMostHeldThreads, threads) +
                        0.0002 * threads;
    if (!best || cost < best_cost)
      best = Tile{kMostHeldVectors, threads, 1, cluster}, best_cost = cost;
  }
  return best;
}

std::optional<Tile> forward_tile(const Problem& problem, int max_cluster) {
  const bool plain = problem.main_streams == 1 && !problem.is_odd() && !is_busy(problem);
  if (const Tuned* tuned = plain ? find_tuned(problem) : nullptr) {
    return Tile{tuned->forward.vectors, tuned->forward.threads, tuned->forward.rows};
  }
  if (plain && holds_in_clusters(problem)) {
    if (const auto tile = held_in_cluster(vectors_in_row(problem), max_cluster)) return tile;
  }

  const Appetite wants = forward_appetite(problem);
  const int64_t load = int64_t{vectors_in_row(problem)} * problem.main_streams;
  const int cluster = load <= wants.most_per_block
                          ? 1
                          : std::min<int64_t>(max_cluster, ceil_div(load, wants.in_cluster));
  const int share = static_cast<int>(ceil_div(vectors_in_row(problem), cluster));
  const auto cost = [&](int each, int threads) {
    return 1.0 * each * threads / share / filled(wants.room, threads) +
           sector_cost(problem, each, threads) +
           wants.keenness * std::abs(std::log2(each / wants.vectors));
  };
  const bool holdable = plain && share <= kMostHeldVectors * kMostHeldThreads && cluster == 1;
  std::optional<Tile> tile =
      holdable ? cheapest_split(share, 0, kMostHeldVectors, kMostHeldThreads, cost)
               : cheapest_split(share, 0, 16, kMaxForwardThreads, cost);
  if (!tile) return {};
  tile->cluster = cluster;
  tile->rows = tile->threads <= kWarpSize ? 128 / tile->threads : 1;
  return tile;
}

// Instructions for each vector of the row, roughly, as a multiple of the fewest possible. Padding
// counts, and so does a step's own work, as that of some more vectors.
double backward_work(const Problem& problem, const Tile& tile) {
  const double step = problem.skewed() ? 2 : 0.5;
  return (tile.vectors + step) * tile.threads * tile.cluster / vectors_in_row(problem);
}

double backward_cost(const Problem& problem, const Tile& tile, bool wide) {
  // The share of multiprocessors that clusters of each size can use. It differs a little between
  // cards of one model, and a row's bits should not.
  constexpr double kUsable[kMaxCluster + 1] = {0, 1, 1, 0.83, 0.91, 0.83, 0.77, 0.8, 0.91};
  const double work = backward_work(problem, tile),
               warps = filled(kMaxBackwardThreads, tile.threads);
  if (!wide && !problem.skewed()) return work / warps + (tile.vectors == 4 ? 0.2 : 0);
  const double time = work / std::sqrt(warps) / kUsable[tile.cluster];
  // Two rows in a block halve the partial sums, which matters less where arithmetic is the limit.
  const bool alone = 2 * tile.threads > kMaxBackwardThreads;
  if (!problem.skewed()) return time + (alone ? 0.3 : 0);
  return time + (alone ? 0.1 : 0) + 0.02 * tile.cluster + 12.0 / tile.threads;
}

// The vectors, threads and cluster.
std::optional<Tile> backward_split(const Problem& problem, int max_vectors, int max_cluster) {
  constexpr int kLeastInCluster = 384;  // Vectors for each block.
  const int vectors = vectors_in_row(problem);
  const bool wide = vectors > max_vectors * kLeastInCluster;
  const int needed = static_cast<int>(ceil_div(vectors, max_vectors * kLeastInCluster));
  const int largest = wide ? std::min(std::max(vectors / kLeastInCluster, needed), max_cluster) : 1;
  const auto cost = [&](const Tile& tile) { return backward_cost(problem, tile, wide); };
  std::optional<Tile> best;
  for (int cluster = 1; cluster <= largest; ++cluster) {
    const int share = static_cast<int>(ceil_div(vectors, cluster));
    std::optional<Tile> tile =
        cheapest_split(share, problem.skewed(), max_vectors, kMaxBackwardThreads,
                       [&](int each, int threads) { return cost({each, threads, 1, cluster}); });
    if (!tile) continue;
    tile->cluster = cluster;
    if (!best || cost(*tile) < cost(*best)) best = tile;
  }
  return best;
}

// How many units, of one row or of one warp's rows, a multiprocessor takes in a step.
int units_per_step(const Problem& problem, const Tile& tile, int unit_bytes) {
  const int unit = std::max(tile.threads, kWarpSize), most = kMaxBackwardThreads / unit;
  const bool bound_by_arithmetic =
      problem.features & kRotate ||
      (problem.skewed() ? problem.features & (kAdd | kGate) : problem.is_odd());
  if (tile.cluster > 1 || bound_by_arithmetic) return most;
  if (problem.skewed() && tile.threads < kWarpSize) return most * 3 / 4;
  const int bytes = (problem.skewed() ? 32 : 48) * 1024;
  return std::clamp<int>((bytes + unit_bytes / 2) / unit_bytes, ceil_div(256, unit), most);
}

// Several blocks on a multiprocessor fill each other's waits at barriers.
int blocks_for(const Problem& problem, const Tile& tile, int units) {
  // In clusters that pays only for skewed rows, and three blocks are at times much slower than one.
  if (tile.cluster > 1) return problem.skewed() && tile.cluster > 2 && units == 2 ? 2 : 1;
  const bool halves = problem.skewed()   ? tile.threads > kWarpSize && tile.threads <= 128
                      : problem.is_odd() ? tile.threads > kWarpSize
                                         : tile.threads >= 8 && tile.threads <= 64;
  return halves && units % 2 == 0 ? 2 : 1;
}

std::optional<Tile> backward_tile(const Problem& problem, int max_vectors, int max_cluster) {
  const Tile* tuned = find_tuned_backward(problem);
  if (tuned && tuned->vectors <= max_vectors && tuned->cluster <= max_cluster) return *tuned;

  std::optional<Tile> tile = backward_split(problem, max_vectors, max_cluster);
  if (!tile) return {};
  const int share = static_cast<int>(ceil_div(vectors_in_row(problem), tile->cluster));
  const int unit_rows = std::max(1, kWarpSize / tile->threads);
  const int unit_bytes = unit_rows * share * problem.streams * kVectorBytes;
  const int units = units_per_step(problem, *tile, unit_bytes);
  tile->blocks_per_multiprocessor = blocks_for(problem, *tile, units);
  tile->rows = units / tile->blocks_per_multiprocessor * unit_rows;
  tile->stages = !problem.skewed() && units * unit_bytes <= 28 * 1024 ? 3 : 2;
  return tile;
}

// Threads take about six channels each, and the rest of the block lies along the rows.
Tile column_tile(const Problem& problem) {
  constexpr int kThreads = 512;
  const bool forward = problem.family == Family::kColumnForward;
  Tile tile;
  if (problem.features & kRagged) {
    // A thread's sums are serial, so it must not take too many channels.
    tile.threads =
        std::clamp(power_of_two_above(problem.width / 128), kThreads / kWarpSize, kThreads);
    tile.stages = 0;
  } else {
    const int least = !forward && problem.width > 64 ? 32 : vector_size(problem.format);
    const int most = problem.width <= 2048 ? kThreads / 2 : kThreads;
    tile.threads = std::clamp(power_of_two_above(ceil_div(problem.width, 6)), least, most);
    tile.stages = forward ? 1 : 2;
  }
  tile.rows = std::min(kThreads / tile.threads, kWarpSize);
  tile.vectors = static_cast<int>(ceil_div(problem.width, tile.threads));
  tile.blocks_per_multiprocessor = kThreads / (tile.threads * tile.rows);
  return tile;
}

// The most lanes of a warp whose windows start in the same bank of shared memory.
int bank_conflicts(const Problem& problem, int threads, int columns) {
  int lanes_in_bank[kWarpSize] = {};
  for (int thread = 0; thread < threads; ++thread) {
    const int start = window_start(thread, threads, columns, problem.width);
    for (int row = 0; row < kWarpSize / threads; ++row) {
      ++lanes_in_bank[(row * problem.width + start) * size_of(problem.format) / 4 % kWarpSize];
    }
  }
  return *std::max_element(std::begin(lanes_in_bank), std::end(lanes_in_bank));
}

// Time on chip, as a multiple of the least. The memory system hides up to about 1.4.
double span_cost(const Problem& problem, int threads, int columns) {
  const double per_conflict = problem.format == kMixed ? 0.4 : 0.28;
  return 1.0 * threads * columns / problem.width *
         std::max(1.0, per_conflict * bank_conflicts(problem, threads, columns));
}

}  // namespace

bool holds_in_clusters(const Problem& problem) {
  return problem.format != kMixed && problem.shares_lines();
}

std::optional<Tile> preferred_span_tile(const Problem& problem) {
  // The row kernels are as fast on wider rows, and past this cost.
  if (problem.width > 512) return {};
  const bool mixed = problem.format == kMixed;
  double best_cost = problem.width < 128 ? (mixed ? 1.5 : 1.7) : (mixed ? 1.35 : 1.5);
  std::optional<Tile> best;
  for (const Variant& variant : kVariants) {
    if (variant.family != problem.family || variant.features != problem.features) continue;
    const int threads = power_of_two_above(ceil_div(problem.width, variant.vectors));
    if (!windows_cover(threads, variant.vectors, problem.width)) continue;
    const double cost = span_cost(problem, threads, variant.vectors);
    if (cost < best_cost) best = Tile{variant.vectors, threads}, best_cost = cost;
  }
  if (!best) return {};
  const bool light = problem.family == Family::kSpanForward && !mixed;
  best->rows = (light ? 512 : 384) / best->threads;
  best->stages = light ? 3 : 2;
  return best;
}

std::optional<Tile> preferred_tile(const Problem& problem, int max_vectors, int max_cluster) {
  if (problem.family == Family::kRowForward) return forward_tile(problem, max_cluster);
  if (problem.family == Family::kRowBackward)
    return backward_tile(problem, max_vectors, max_cluster);
  return column_tile(problem);
}

Pace preferred_pace(const Problem& problem, const Tile& tile, int64_t steps) {
  // A multiprocessor's share of the bandwidth, and how old a reading of the others' progress is.
  constexpr float kBytesPerCycle = 11.5f, kReadingCycles = 2000.f;
  // Blocks need a while to drift apart, and ragged rows never saturate the memory.
  if (problem.family != Family::kRowBackward || problem.features & kRagged || steps < 10) return {};
  // In a cluster, any block's idling holds up the others. That costs more than it gains in padded
  // LayerNorm, and in larger clusters if rows are fp32 or do not start on whole lines.
  const bool mixed = problem.format == kMixed;
  const bool padded =
      backward_work(problem, tile) > 1.35 * filled(kMaxBackwardThreads, tile.threads);
  if (tile.cluster > 1 && problem.features & kCentre && !mixed && padded) return {};
  if (tile.cluster > (problem.shares_lines() ? 2 : mixed ? 4 : kMaxCluster)) return {};
  const float bytes = 1.f * tile.blocks_per_multiprocessor * tile.rows * problem.width /
                      tile.cluster * size_of(problem.format) * (problem.streams + 1);
  const float step_cycles = bytes / kBytesPerCycle;
  return {step_cycles / 2, kReadingCycles / step_cycles, tile.threads <= kWarpSize};
}

std::vector<int> tuned_widths() {
  std::vector<int> widths;
  for (const Tuned& tuned : kTuned) widths.push_back(tuned.width);
  return widths;
}

}  // namespace fusednorm
