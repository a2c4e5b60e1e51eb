// Chooses the row kernels' tiles. The table and the rules' constants come from `python -m
// benchmarks.tune` on an H100. What differs on other cards is in families/cards.h.
#include "families/row/row_tuning.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fusednorm {
namespace {

// The fastest tiles for plain norms of 16-bit rows. Each lists `Tile`'s members in order: vectors,
// threads, rows, and then cluster, buffers and blocks for each multiprocessor.
struct Tuned {
  int width;
  Tile forward, backward;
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

const Tuned* find_tuned(const Problem& problem) {
  if (problem.format == kMixed || !problem.card->uses_measured_tiles) return nullptr;
  const auto found = std::find_if(std::begin(kTuned), std::end(kTuned),
                                  [&](const Tuned& tuned) { return tuned.width == problem.width; });
  return found == std::end(kTuned) ? nullptr : found;
}

int vectors_in_row(const Problem& problem) {
  return static_cast<int>(ceil_div(problem.width, vector_size(problem.format)));
}

// The split of `vectors` with the least cost(vectors per thread, threads); none if no split has few
// enough threads. Each warp's share of the row leaves `spare` vectors free.
template <class Cost>
std::optional<Tile> cheapest_split(const Problem& problem, int vectors, int spare, int most_each,
                                   int most_threads, Cost cost) {
  std::optional<Tile> best;
  double best_cost = 0;
  for (int each = std::min(2, most_each); each <= most_each; ++each) {
    const int needed = static_cast<int>(ceil_div(vectors + spare, each));
    const int warps = static_cast<int>(ceil_div(vectors, each * kWarpSize - spare));
    const int threads = needed <= kWarpSize ? power_of_two_above(needed) : warps * kWarpSize;
    if (threads > most_threads) continue;
    // With very few lanes to a row, a request covers parts of too many lines.
    const bool rotates = problem.family == Family::kRowForward && problem.features & kRotate;
    const int for_four_lanes = rotates ? problem.card->rotated_vectors_for_four_lanes : 8;
    const int enough = vectors >= for_four_lanes ? 4 : std::min(2, vectors - 1);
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
struct TileTarget {
  double vectors;        // A thread should have this many.
  double penalty;        // This is the cost of each factor of two away from that.
  int resident_threads;  // The kernel's registers allow this many on a multiprocessor.
};

// Whether the kernel has more arithmetic than its waits for memory can hide. Most of that work is
// done once for each thread.
bool is_busy(const Problem& problem) {
  return problem.features & kRotate || (problem.features & kQuantise && problem.main_streams == 1);
}

TileTarget forward_target(const Problem& problem) {
  if (problem.is_odd()) return {5, 0.3, 1280};
  if (is_busy(problem)) return {problem.features & kHeads ? 6. : 4., 0.12, 1024};
  const bool wide = int64_t{vectors_in_row(problem)} * problem.main_streams > 1024;
  return {wide ? 4. : problem.card->forward_vectors[problem.main_streams - 1], 0.2, 1536};
}

// The tuning that prices a step of backward. More vectors to a thread amortise a step's own work,
// but narrow rows need their lanes more, so those take the memory-bound numbers on any card.
const CardTuning& tuning_of_steps(const Problem& problem) {
  return vectors_in_row(problem) > kWarpSize ? *problem.card : kMemoryBound;
}

// Instructions for each vector of the row, roughly, as a multiple of the fewest possible. Padding
// counts, and so does a step's own work, as that of some more vectors.
double backward_work(const Problem& problem, const Tile& tile) {
  const double step = problem.is_offset() ? 2 : tuning_of_steps(problem).step_overhead;
  return (tile.vectors + step) * tile.threads * tile.cluster / vectors_in_row(problem);
}

double backward_cost(const Problem& problem, const Tile& tile, bool wide) {
  // The share of multiprocessors that clusters of each size can use. It differs a little between
  // cards of one model, and a row's bits should not.
  constexpr double kUsable[kMaxCluster + 1] = {0, 1, 1, 0.83, 0.91, 0.83, 0.77, 0.8, 0.91};
  const double work = backward_work(problem, tile),
               warps = filled(kMaxBackwardThreads, tile.threads);
  if (!wide && !problem.is_offset())
    return work / warps + (tile.vectors == 4 ? tuning_of_steps(problem).four_vector_penalty : 0);
  const double time = work / std::sqrt(warps) / kUsable[tile.cluster];
  // Two rows in a block halve the partial sums, which matters less where arithmetic is the limit.
  const bool alone = 2 * tile.threads > kMaxBackwardThreads;
  if (!problem.is_offset()) return time + (alone ? problem.card->single_row_penalty : 0);
  return time + (alone ? 0.1 : 0) + 0.02 * tile.cluster + 12.0 / tile.threads;
}

// Chooses the vectors, threads and cluster of a backward tile.
std::optional<Tile> backward_split(const Problem& problem, int max_vectors, int max_cluster) {
  // Vectors for each block. The general unaligned kernel needs every warp that can be resident.
  const int least = problem.is_odd() && !problem.is_offset() ? 192 : 384;
  const int vectors = vectors_in_row(problem);
  const bool wide = vectors > max_vectors * least;
  const int needed = static_cast<int>(ceil_div(vectors, max_vectors * least));
  const int largest = wide ? std::min(std::max(vectors / least, needed), max_cluster) : 1;
  const auto cost = [&](const Tile& tile) { return backward_cost(problem, tile, wide); };
  std::optional<Tile> best;
  for (int cluster = 1; cluster <= largest; ++cluster) {
    const int share = static_cast<int>(ceil_div(vectors, cluster));
    std::optional<Tile> tile =
        cheapest_split(problem, share, problem.is_offset(), max_vectors, kMaxBackwardThreads,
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
      problem.features & kRotate || (!problem.is_offset() && problem.is_odd());
  if (tile.cluster > 1 || bound_by_arithmetic) return most;
  const int bytes = problem.is_offset() ? 32 * 1024 : problem.card->step_bytes;
  return std::clamp<int>((bytes + unit_bytes / 2) / unit_bytes, ceil_div(256, unit), most);
}

// Several blocks on a multiprocessor fill each other's waits at barriers.
int blocks_for(const Problem& problem, const Tile& tile, int units) {
  // Four blocks cannot be paced, which matters only where memory sets the time.
  const CardTuning& card = *problem.card;
  const bool is_slow = problem.features & kRotate
                           ? backward_work(problem, tile) > card.rotation_work_for_four_blocks
                           : problem.is_offset() && card.offset_takes_four_blocks;
  if (is_slow && tile.cluster == 1) return std::gcd(units, 4);
  const int least = card.least_threads_for_two_blocks;
  const bool halves = problem.is_odd() ? tile.threads > kWarpSize && tile.threads <= 128
                                       : tile.threads >= least && tile.threads <= 64;
  return halves && tile.cluster == 1 && units % 2 == 0 ? 2 : 1;
}

}  // namespace

std::optional<Tile> forward_tile(const Problem& problem, int max_cluster) {
  const bool plain = problem.main_streams == 1 && !problem.is_odd() && !is_busy(problem);
  if (const Tuned* tuned = plain ? find_tuned(problem) : nullptr) return tuned->forward;

  const TileTarget target = forward_target(problem);
  const int64_t load = int64_t{vectors_in_row(problem)} * problem.main_streams;
  // Past 2560 vectors, too few blocks hide each other's phases.
  const int cluster = load <= 2560 ? 1 : std::min<int64_t>(max_cluster, ceil_div(load, 1280));
  const int share = static_cast<int>(ceil_div(vectors_in_row(problem), cluster));
  const auto cost = [&](int each, int threads) {
    return 1.0 * each * threads / share / filled(target.resident_threads, threads) +
           target.penalty * std::abs(std::log2(each / target.vectors));
  };
  // Held and short kernels have few vectors, so a row that they could serve takes no more, or twice
  // as many if its tile can be halved.
  const bool can_halve = is_busy(problem) && may_halve(problem.features, problem.access) &&
                         share > kMostVectors * kWarpSize;
  const int most_each = can_halve ? 2 * kMostVectors : kMostVectors;
  const bool holdable = !problem.is_odd() && !(problem.features & kRotate) &&
                        share <= kMostVectors * kMostHeldThreads && cluster == 1;
  std::optional<Tile> tile =
      holdable ? cheapest_split(problem, share, 0, most_each, kMostHeldThreads, cost)
               : cheapest_split(problem, share, 0, 16, kMaxForwardThreads, cost);
  if (!tile) return {};
  tile->cluster = cluster;
  tile->rows = tile->threads <= kWarpSize ? 128 / tile->threads : 1;
  return tile;
}

std::optional<Tile> backward_tile(const Problem& problem, int max_vectors, int max_cluster) {
  const bool plain = problem.streams == 2 && !(problem.features & kRotate) && !problem.is_offset();
  if (const Tuned* tuned = plain ? find_tuned(problem) : nullptr) {
    const Tile& tile = tuned->backward;
    if (tile.vectors <= max_vectors && tile.cluster <= max_cluster) return tile;
  }

  std::optional<Tile> tile = backward_split(problem, max_vectors, max_cluster);
  if (!tile) return {};
  const int share = static_cast<int>(ceil_div(vectors_in_row(problem), tile->cluster));
  const int unit_rows = fewest_rows(*tile);
  const int unit_bytes = unit_rows * share * problem.streams * kVectorBytes;
  const int units = units_per_step(problem, *tile, unit_bytes);
  tile->blocks_per_multiprocessor = blocks_for(problem, *tile, units);
  tile->rows = units / tile->blocks_per_multiprocessor * unit_rows;
  const int small_step = problem.features ? 28 * 1024 : problem.card->plain_three_buffer_bytes;
  tile->buffers = !problem.is_offset() && units * unit_bytes <= small_step ? 3 : 2;
  return tile;
}

// A column of the tile should be two sectors long. If it is under half a sector, transposing the
// input first is faster.
std::optional<Tile> transposed_tile(const Problem& problem, Tile tile) {
  constexpr int kLeastThreads = 128, kMostThreads = kMaxBackwardThreads;
  const int size = size_of(problem.format);
  tile.rows = std::max(2 * kSectorBytes / size, kLeastThreads / tile.threads);
  while (tile.rows * tile.threads > kMostThreads) tile.rows /= 2;
  if (tile.cluster > 1 || tile.threads < 2 || 2 * tile.rows * size < kSectorBytes) return {};
  tile.buffers = problem.family == Family::kRowForward ? 1 : 2;
  tile.blocks_per_multiprocessor = kMostThreads / (tile.rows * tile.threads);
  return tile;
}

// A block that has few steps is mostly starting or folding its sums. So where there are cohorts
// enough, a multiprocessor takes the tile's rows in more blocks, which hide each other's waits.
Tile for_short_cohorts(const Problem& problem, Tile tile, const DeviceFacts& device) {
  constexpr uint32_t kFewSteps = 16;
  const int unit_rows = fewest_rows(tile);
  const int units = tile.rows / unit_rows * tile.blocks_per_multiprocessor;
  const int64_t cohorts = problem.rows / problem.cohort_rows / device.multiprocessors;
  if (tile.cluster > 1 || cohorts <= tile.blocks_per_multiprocessor ||
      problem.cohort_rows >= kFewSteps * tile.rows) {
    return tile;
  }
  const int block_units = static_cast<int>(std::max<int64_t>(1, units / cohorts));
  tile.rows = block_units * unit_rows;
  tile.blocks_per_multiprocessor = units / block_units;
  return tile;
}

// Registers are a little faster than slots and give the same bits. Wide fp32 rows and clusters are
// the exceptions: they need the higher occupancy that slots allow.
bool suits_registers(const Problem& problem, const Tile& tile) {
  return tile.cluster == 1 && tile.threads <= (problem.format == kMixed ? 128 : kMostHeldThreads);
}

// One block needs no second launch for its sums. But it has to fold its rows' sums, and that is
// soon slower than the launch.
bool suits_one_block(const Problem& problem, const Tile& tile) {
  constexpr int64_t kMostElements = 4096;
  return problem.rows == problem.cohort_rows && !(problem.access & kUnaligned) &&
         problem.rows <= 1u * tile.rows && int64_t{problem.rows} * problem.width <= kMostElements;
}

// A short kernel's registers allow fewer threads at once than the usual kernel's, so it suits calls
// that would fill the device only about once. A lean one, which neither centres nor rotates, stays
// faster up to more rows.
bool suits_short_kernel(const Problem& problem, const Kernel& kernel, const Tile& tile,
                        const DeviceFacts& device) {
  const bool is_lean = !(kernel.traits().features & (kCentre | kRotate));
  const double most_fills = is_lean ? 2 : tile.vectors == kSpreadVectors ? 1.25 : 0.5;
  const int64_t threads = (int64_t{problem.rows} + problem.rows_beside) * tile.threads;
  return tile.threads * tile.rows <= kMostShortThreads &&
         threads <= most_fills * device.resident_threads * device.multiprocessors;
}

// A cluster's weights do not fit in L1, so a prefetch would fetch them twice.
uint32_t cold_blocks(const Tile& tile, const DeviceFacts& device) {
  return tile.cluster == 1 ? 2 * device.multiprocessors : 0;
}

// An x that fits in L2 has usually just been written there, and needs no hints.
Lookahead preferred_lookahead(const Problem& problem, const Tile& tile, const DeviceFacts& device) {
  constexpr uint32_t kMostHintBytes = (1 << 20) - kVectorBytes;  // The instruction has 16 bits.
  const float cycles = problem.card->lookahead_cycles;
  if (cycles == 0 || problem.rows * problem.dense_row_bytes <= device.l2_bytes) return {};
  const int64_t tile_bytes = tile.rows * problem.dense_row_bytes;
  if (tile_bytes > kMostHintBytes) return {};
  const uint32_t whole_tiles = problem.rows / tile.rows;
  const uint32_t lead =
      std::ceil(cycles * device.bytes_per_cycle * device.multiprocessors / tile_bytes);
  return {whole_tiles - std::min(lead, whole_tiles), lead, static_cast<uint32_t>(tile_bytes)};
}

Pace preferred_pace(const Problem& problem, const Tile& tile, int64_t steps,
                    const DeviceFacts& device) {
  // How much of the peak bandwidth is reached, and the age of a reading of the others' progress.
  constexpr float kEfficiency = 0.9f, kReadingCycles = 2000.f;
  // Blocks need a while to drift apart, and only whole aligned rows saturate the memory.
  if (problem.access & (kUnaligned | kTransposed | kSegmented) || steps < 10) return {};
  if (tile.blocks_per_multiprocessor > 2) return {};  // They would queue for the one counter.
  // In a cluster, any block's idling holds up the others. That costs more than it gains in padded
  // LayerNorm, and in larger clusters if rows are fp32.
  const bool mixed = problem.format == kMixed;
  const bool padded =
      backward_work(problem, tile) > 1.35 * filled(kMaxBackwardThreads, tile.threads);
  if (tile.cluster > 1 && problem.features & kCentre && !mixed && padded) return {};
  if (tile.cluster > (mixed ? 4 : kMaxCluster)) return {};
  const CardTuning& card = *problem.card;
  const bool is_light = !problem.features && !mixed && tile.vectors == kMostVectors;
  const bool is_heavy = problem.streams > 2 || (problem.features && tile.vectors == 2);
  if (is_heavy && !card.paces_heavy_kernels) return {};
  if (tile.cluster > (is_light ? card.most_paced_light_cluster : card.most_paced_cluster))
    return {};
  const float slack_cycles = kReadingCycles * (is_light ? 1 : card.slack_readings);
  const float bytes = 1.f * tile.blocks_per_multiprocessor * tile.rows * problem.width /
                      tile.cluster * size_of(problem.format) * (problem.streams + 1);
  const float step_cycles = bytes / (kEfficiency * device.bytes_per_cycle);
  return {step_cycles / 2, slack_cycles / step_cycles, tile.threads <= kWarpSize};
}

}  // namespace fusednorm
