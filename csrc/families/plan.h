// From a problem and a device's facts to a kernel, a tile and a grid. Pure functions.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/runtime.h"
#include "core/variants.h"

namespace fusednorm {

struct Problem {
  Family family;
  Format format;
  unsigned stages;
  unsigned access;
  int width;
  int streams;  // Full-size inputs, each of which is staged.
  uint32_t rows;
  uint32_t group_rows;
  // Forward: x and a residual or gate. Operands that are full-size only in some shapes are left
  // out, so that the tile, and with it a row's bits, stay the same in the others.
  int main_streams = 1;
  bool plain_parameters = false;  // The weight and bias are aligned, of x's dtype, and not offset.
  bool flat = false;              // Each operand has one stride between rows.
  bool one_group = true;    // Backward: no scale of either kind, and rows go in the output's order.
  bool in_phase = false;    // Backward: flat rows of every input are as misaligned as grad_x's.
  bool is_starved = false;  // As DeviceFacts::is_starved.
  int64_t dense_row_bytes = 0;  // Forward: of x, if its rows are whole vectors, back to back.
  int transposed_streams = 0;
  int piece_bytes = 0;    // Columns: of x, in one access.
  int least_threads = 1;  // Per row: a power of two up to a warp.

  bool is_odd() const { return width % vector_size(format) != 0; }
  bool is_offset() const { return access & kOffset; }
};

struct Plan {
  Format format;
  int variant;
  Tile tile;
  SharedLayout shared = {};
  Pace pace = {};
  bool along_rows = false;   // Whether threadIdx.x counts the tile's rows, not its threads.
  int stream_bytes = 0;      // Of one stream in one warp's stage.
  uint32_t blocks = 0;       // Not counting a cluster's ranks or a row's segments.
  uint32_t cold_blocks = 0;  // Forward: those that prefetch the weight and bias.
  Lookahead lookahead = {};  // Forward.
  uint32_t slices = 0;       // Backward: blocks per group.
  Crew crews[2] = {};        // Backward: which rows those take.
  uint32_t segments = 1;     // Backward: of each row.
  bool finalizes = true;     // Backward: whether the sums go to scratch first.
};

// Each family's planner. What decides a row's bits (vectors, threads, cluster, and the kernel up to
// its specialisations) never depends on the row count. A `forced` tile is for tuning; one that
// cannot run throws std::invalid_argument.
Plan plan_rows(Problem problem, const DeviceFacts& device, const std::optional<Tile>& forced);
// For rows with transposed streams. Empty unless enough of them fit in a block.
std::optional<Plan> plan_transposed_rows(Problem problem, const DeviceFacts& device);
// Empty unless a tile fits on chip.
std::optional<Plan> plan_columns(Problem problem, const DeviceFacts& device,
                                 const std::optional<Tile>& forced);
// Where each block has a whole group, its sums may be the gradients themselves. If so, this points
// the partials at them, and returns true.
bool sum_into_gradients(BackwardParams& p, const Plan& plan);
// Fills in a job for each gradient that needs one, and returns how many there are.
unsigned plan_finalize(const BackwardParams& p, FinalizeParams& finalize);

// Whether the operand has one row for each group of the shape's rows, back to back in their order.
bool has_dense_rows(const Operand& operand, const Shape& shape, uint32_t group_rows);

// Gives the problem the stages, access and format of the leanest kernels that can serve it.
void cover(Problem& problem);
// The variant with exactly those and this many vectors, or a negative number.
int variant_with(const Problem& problem, int vectors);

int largest_cluster(const DeviceFacts& device);

// What a group's persistent blocks deal out. A crew starts and steps by multiples of `unit`.
struct Workload {
  uint32_t rows, tile_rows, unit;
};

// Persistent kernels: how many blocks fit on the device at once, how many should share each group's
// tiles, and the grid and crews for about that many.
int64_t resident_blocks(const Problem& problem, const Tile& tile, const DeviceFacts& device);
uint32_t choose_slices(int64_t groups, int64_t tiles, int64_t resident);
void assign_rows(Plan& plan, const Problem& problem, const Workload& work, uint32_t slices,
                 const DeviceFacts& device);

constexpr int kPair = 2 * sizeof(float);
constexpr int kWarpBytes = kWarpSize * kVectorBytes;

std::string kernel_name(Format format, int variant, int vectors);
std::string describe(const Plan& plan);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int multiple) { return (a + multiple - 1) / multiple * multiple; }
constexpr int power_of_two_above(int64_t at_least) {
  int power = 1;
  while (power < at_least) power *= 2;
  return power;
}

}  // namespace fusednorm
