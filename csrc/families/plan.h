// The planners: pure functions from a problem and a device's facts to a kernel, a tile and a grid.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "core/params.h"
#include "core/variants.h"
#include "families/cards.h"

namespace fusednorm {

// All that a planner knows about a call.
struct Problem {
  Family family;
  Format format;
  unsigned needed_features = 0;
  unsigned needed_access = 0;   // These are bits of kNeededAccess.
  unsigned allowed_access = 0;  // These are the shortcuts that the call allows, such as kUniform.
  // `cover` sets these two to those of the variant that will run the call.
  unsigned features = 0;
  unsigned access = 0;

  int width = 0;
  uint32_t rows = 0;
  uint32_t rows_beside = 0;  // These are the rows of another call, which may share the launch.
  uint32_t cohort_rows = 0;
  bool is_in_segments = false;  // If so, `width` is a segment's, and `rows` counts segments.
  bool is_one_cohort = true;  // All the rows share their parameters, and go in the output's order.
  int streams = 0;            // How many inputs are full-size.
  int main_streams = 1;       // See `Needs`.
  int transposed_streams = 0;
  int64_t dense_row_bytes = 0;  // Forward: a row's size, if x's rows lie aligned and back to back.
  int piece_bytes = 0;          // The column kernels move this much of x in one access.
  int least_threads = 1;        // A row needs this many, which is a power of two up to a warp.
  const CardTuning* card = &kMemoryBound;

  bool is_odd() const { return width % vector_size(format) != 0; }
  bool is_offset() const { return access & kOffset; }
};

// One compiled kernel. `vectors` is 0 if it takes that number at run time.
struct Kernel {
  Format format;
  int variant;
  int vectors;

  const Variant& traits() const { return kVariants[variant]; }
  std::string name() const;
};

struct Plan {
  Kernel kernel;
  Tile tile;
  SharedLayout shared = {};
  Pace pace = {};
  Lookahead lookahead = {};
  bool along_rows = false;   // Whether threadIdx.x counts the tile's rows, and not its threads.
  int stream_bytes = 0;      // What one full-size input takes of one warp's buffer.
  uint32_t blocks = 0;       // This counts neither a cluster's ranks nor a row's segments.
  uint32_t cold_blocks = 0;  // Forward: the blocks that prefetch the weight and the bias.
  int unspread_threads = 0;  // Forward: see `KernelHeader`.
  int halved_vectors = 0;    // Forward: see `KernelHeader`.
  uint32_t slices = 0;       // Backward: how many blocks each cohort has.
  Crew crews[2] = {};        // Backward: which rows those blocks take.
  uint32_t segments = 1;     // How many blocks share a row without being a cluster.
  bool finalizes = true;     // Backward: whether the column sums go to scratch memory first.
};

// Each family's planner. What decides a row's bits (its vectors, threads and cluster, and the
// kernel unless that is held or short) never depends on the number of rows. A `forced` tile is for
// tuning, and one that cannot run throws std::invalid_argument.
Plan plan_rows(Problem problem, const DeviceFacts& device, const std::optional<Tile>& forced);
// For rows with transposed inputs. There is no plan unless enough of the rows fit in a block.
std::optional<Plan> plan_transposed_rows(Problem problem, const DeviceFacts& device);
// There is no plan unless a tile fits on chip.
std::optional<Plan> plan_columns(Problem problem, const DeviceFacts& device,
                                 const std::optional<Tile>& forced);

// Gives the problem the features, access and format of the leanest variant that can serve it.
void cover(Problem& problem);
// The kernel with exactly the problem's features and access, and that many vectors.
std::optional<Kernel> kernel_with(const Problem& problem, int vectors);
// The leanest kernel that serves the problem with the `special` access, kHeld or kShort, and has at
// least `least_vectors` but at most `most_vectors`.
std::optional<Kernel> special_kernel(const Problem& problem, Access special, int least_vectors,
                                     int most_vectors);

int largest_cluster(const DeviceFacts& device);

// One multiprocessor can simply be left to another stream, which costs nothing.
inline int usable_multiprocessors(const DeviceFacts& device) {
  return std::max(1, device.multiprocessors - std::min(device.spare_multiprocessors, 1));
}

// What a cohort's persistent blocks deal out. A crew starts and steps by multiples of `unit`.
struct Workload {
  uint32_t rows, tile_rows, unit;
};

// These three are for persistent kernels (crews.cpp). They find how many blocks fit on the device
// at once, how many should share each cohort's tiles, and the grid and crews for about that many.
int64_t resident_blocks(const Problem& problem, const Tile& tile, const DeviceFacts& device);
uint32_t choose_slices(int64_t cohorts, int64_t tiles, int64_t resident);
void assign_rows(Plan& plan, const Problem& problem, const Workload& work, uint32_t slices,
                 const DeviceFacts& device);

constexpr int kPairBytes = 2 * sizeof(float);
constexpr int kWarpBytes = kWarpSize * kVectorBytes;

// The plan in words, for `fusednorm.explain`.
std::string describe(const Plan& plan);

// Names the bits of a set of features, with `separator` before each.
std::string feature_words(unsigned features, const char* separator);

}  // namespace fusednorm
