// Shares backward's rows out among persistent blocks.
//
// A block that finds its multiprocessor taken by another stream's kernel runs after all the others,
// which would double the time. So the share of the last multiprocessors goes to a second crew of
// short-lived blocks, which run wherever there is room. The plan fixes each block's rows, so the
// sums do not depend on where or when it runs.
#include <algorithm>

#include "families/plan.h"

namespace fusednorm {
namespace {

// How many blocks fit at once while other kernels have `taken` multiprocessors.
int64_t blocks_beside(int taken, const Problem& problem, const Tile& tile,
                      const DeviceFacts& device) {
  // Bounds each kind of partial sum when rows are very wide.
  constexpr int64_t kMaxPartialBytes = 64 << 20;
  const int64_t clusters = device.resident_clusters[tile.cluster] - ceil_div(taken, tile.cluster);
  const int64_t affordable = kMaxPartialBytes / (int64_t{problem.width} * sizeof(float));
  return std::max<int64_t>(1, std::min(affordable, clusters * tile.blocks_per_multiprocessor));
}

uint32_t step_rows(const Workload& work, uint32_t slices) {
  return std::max(work.unit, slices * work.tile_rows / work.unit * work.unit);
}

// About `slices` blocks in each cohort take `rows` of its rows.
void add_crew(Plan& plan, uint32_t cohorts, const Workload& work, uint32_t first_row, uint32_t rows,
              uint32_t slices) {
  const uint32_t all = slices * work.tile_rows, step = all < rows ? step_rows(work, slices) : all;
  slices = ceil_div(std::min(step, rows), work.tile_rows);
  plan.crews[first_row > 0] = {plan.blocks, plan.slices,     first_row,
                               rows,        Divisor(slices), Divisor(step)};
  plan.slices += slices, plan.blocks = cohorts * plan.slices;
}

struct Split {
  uint32_t early_slices, early_rows, late_slices;
};

// Empty where the call is too short, or the second crew would not help.
std::optional<Split> split_for_other_streams(const Problem& problem, const Tile& tile,
                                             const Workload& work, uint32_t slices,
                                             const DeviceFacts& device) {
  // What a block loses by starting and by folding its sums.
  constexpr double kOverheadCycles = 4000;
  // The least time of a short block, in overheads, and the most that run one after another.
  constexpr double kLeastOverheads = 6, kMostRounds = 6;
  // Larger clusters lose half their places to a few blocks.
  if (tile.cluster > 2 || problem.is_in_segments) return {};
  const int64_t cohorts = problem.rows / problem.cohort_rows;
  const int64_t resident = resident_blocks(problem, tile, device);
  const int64_t early =
      blocks_beside(device.spare_multiprocessors, problem, tile, device) / cohorts;
  if (early == 0 || early >= slices || cohorts * slices > resident) return {};

  const double bytes =
      1. * problem.rows * problem.width * size_of(problem.format) * (problem.streams + 1);
  const double overheads =
      bytes / device.multiprocessors / device.bytes_per_cycle / kOverheadCycles;
  const int rounds = std::min(overheads / kLeastOverheads, kMostRounds);
  if (rounds < 2) return {};
  const int64_t places = resident - early * cohorts;
  const double late = places * (1 - rounds / overheads);  // In early blocks' shares.
  const uint32_t step = step_rows(work, early);
  const uint32_t early_rows =
      ceil_div(work.rows * (early * cohorts / (early * cohorts + late)), step) * step;
  if (early_rows == 0 || early_rows >= work.rows) return {};
  return Split{static_cast<uint32_t>(early), early_rows,
               static_cast<uint32_t>(std::max<int64_t>(1, places * rounds / cohorts))};
}

}  // namespace

int64_t resident_blocks(const Problem& problem, const Tile& tile, const DeviceFacts& device) {
  return blocks_beside(device.multiprocessors - usable_multiprocessors(device), problem, tile,
                       device);
}

uint32_t choose_slices(int64_t cohorts, int64_t tiles, int64_t resident) {
  // A block's start, fold and partial cost about as much as this many tiles.
  constexpr int kOverheadTiles = 4;
  constexpr int kMaxWaves = 8;
  int64_t best = 1, best_cost = INT64_MAX;
  for (int waves = 1; waves <= (cohorts > 1 ? kMaxWaves : 1); ++waves) {
    const int64_t slices = std::clamp<int64_t>(waves * resident / cohorts, 1, tiles);
    const int64_t cost =
        ceil_div(cohorts * slices, resident) * (ceil_div(tiles, slices) + kOverheadTiles);
    // Another wave must save a sixteenth, because a few idle multiprocessors cost no bandwidth.
    if (cost < best_cost - best_cost / 16) best = slices, best_cost = cost;
  }
  return static_cast<uint32_t>(best);
}

void assign_rows(Plan& plan, const Problem& problem, const Workload& work, uint32_t slices,
                 const DeviceFacts& device) {
  const uint32_t cohorts = problem.rows / problem.cohort_rows;
  if (const auto split = split_for_other_streams(problem, plan.tile, work, slices, device)) {
    add_crew(plan, cohorts, work, 0, split->early_rows, split->early_slices);
    add_crew(plan, cohorts, work, split->early_rows, work.rows - split->early_rows,
             split->late_slices);
  } else {
    add_crew(plan, cohorts, work, 0, work.rows, slices);
  }
  // Where one block more than planned fits, a launch that overlaps the previous kernel may stack
  // blocks on some multiprocessors and leave others empty. Unused shared memory prevents that.
  if (device.has_dependent_launch &&
      2 * plan.blocks > resident_blocks(problem, plan.tile, device)) {
    const int crowding = device.shared_bytes / (plan.tile.blocks_per_multiprocessor + 1);
    plan.shared.bytes = std::max(plan.shared.bytes, crowding);
  }
}

}  // namespace fusednorm
