// Which tile is fastest: a table of measured widths, and rules for the rest. Whether a tile fits
// the device is for plan.cpp to settle.
#pragma once

#include <vector>

#include "host/plan.h"

namespace fusednorm {

// The best tile among clusters of at most `max_cluster` blocks. Backward tiles have at most
// `max_vectors` vectors per thread, so a row may be too wide for any.
std::optional<Tile> preferred_tile(const Problem& problem, int max_vectors, int max_cluster);

// Whether a cluster's forward blocks are faster with the row in registers than in slots.
bool holds_in_clusters(const Problem& problem);

// For the span kernels. Empty if the row kernels are as fast.
std::optional<Tile> preferred_span_tile(const Problem& problem);

// For a persistent kernel whose blocks each take about `steps` tiles.
Pace preferred_pace(const Problem& problem, const Tile& tile, int64_t steps);

std::vector<int> tuned_widths();

}  // namespace fusednorm
