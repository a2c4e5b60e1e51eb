// Which tile is fastest: a table of measured widths, and rules for the rest. Whether a tile fits
// the device is for row_plan.cpp to settle.
#pragma once

#include <algorithm>

#include "families/plan.h"

namespace fusednorm {

// The rows that fill a warp.
inline int fewest_rows(const Tile& tile) { return std::max(1, kWarpSize / tile.threads); }

// The best tile among clusters of at most `max_cluster` blocks. Backward tiles have at most
// `max_vectors` vectors per thread, so a row may be too wide for any.
std::optional<Tile> forward_tile(const Problem& problem, int max_cluster);
std::optional<Tile> backward_tile(const Problem& problem, int max_vectors, int max_cluster);

// Adds rows and buffers to a row's split, for a call with a transposed input. There is no tile if
// transposing that input first is faster.
std::optional<Tile> transposed_tile(const Problem& problem, Tile split);

// The tile of the segmented backward. A multiprocessor has two blocks, so that one works while the
// other starts.
constexpr Tile kSegmentTile{3, 256, 1, 1, 2, 2};
constexpr int kMostSegmentThreads = 256;  // For a row without a norm.
// Each segment reads the sums of all, which past this many are more bytes than its own columns.
constexpr int kMostSegments = 2048;

Tile for_short_cohorts(const Problem& problem, Tile tile, const DeviceFacts& device);  // Backward.
bool suits_registers(const Problem& problem, const Tile& tile);                        // Forward.
bool suits_one_block(const Problem& problem, const Tile& tile);                        // Backward.
bool suits_short_kernel(const Problem& problem, const Kernel& kernel, const Tile& tile,
                        const DeviceFacts& device);  // Forward.
inline Tile spread_tile(int lanes) { return {kSpreadVectors, lanes, 128 / lanes, 1, 0}; }
// How many of forward's first blocks find L1 cold, and so prefetch the weight and the bias.
uint32_t cold_blocks(const Tile& tile, const DeviceFacts& device);
Lookahead preferred_lookahead(const Problem& problem, const Tile& tile, const DeviceFacts& device);

// For a persistent kernel whose blocks each take about `steps` tiles.
Pace preferred_pace(const Problem& problem, const Tile& tile, int64_t steps,
                    const DeviceFacts& device);

}  // namespace fusednorm
