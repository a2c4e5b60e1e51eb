#include "host/tiles.h"

#include <algorithm>

namespace fusednorm {
namespace {

int row_threads(int64_t at_least) {
  return at_least <= kWarpSize ? power_of_two_above(at_least)
                               : static_cast<int>(ceil_div(at_least, kWarpSize)) * kWarpSize;
}

Tile split(int vectors, int wanted, int most, int max_threads) {
  Tile best;
  double best_cost = 1e30;
  for (int each = 1; each <= most; ++each) {
    const int threads = row_threads(ceil_div(vectors, each));
    if (threads > max_threads) continue;
    const double cost = 1.0 * each * threads / vectors + 0.1 * std::abs(each - wanted);
    if (cost < best_cost) best_cost = cost, best.vectors = each, best.threads = threads;
  }
  return best;
}

}  // namespace

std::optional<Tile> preferred_tile(const Problem& problem, int max_vectors, int max_cluster) {
  const int vectors = static_cast<int>(ceil_div(problem.width, vector_size(problem.format)));
  Tile tile;
  if (problem.family == Family::kRowForward) {
    const int cluster =
        std::min<int>(max_cluster, ceil_div(int64_t{vectors} * problem.streams, 4096));
    tile = split(ceil_div(vectors, cluster), vectors <= 64 ? 2 : 4, 16, kMaxForwardThreads);
    if (!tile.vectors) return {};
    tile.cluster = cluster;
    tile.rows = tile.threads <= kWarpSize ? 128 / tile.threads : 1;
  } else if (problem.family == Family::kRowBackward) {
    const int cluster = ceil_div(vectors, max_vectors * kMaxBackwardThreads);
    if (cluster > max_cluster) return {};
    tile = split(ceil_div(vectors, cluster), 2, max_vectors, kMaxBackwardThreads);
    tile.cluster = cluster;
    tile.rows = kMaxBackwardThreads / tile.threads;
    const int bytes = tile.rows * problem.streams * ceil_div(vectors, cluster) * kVectorBytes;
    tile.stages = std::clamp(1 + (48 * 1024 + bytes / 2) / bytes, 2, 4);
  } else {
    const bool forward = problem.family == Family::kColumnForward;
    const bool single = problem.features & kRagged;
    tile.rows = single ? 32 : std::clamp(power_of_two_above(1024 / problem.width + 1), 2, 16);
    tile.threads = (forward && !single && problem.width <= 1024 ? 256 : 512) / tile.rows;
    tile.vectors = ceil_div(problem.width, tile.threads);
    tile.stages = single ? 0 : forward ? 1 : 2;
  }
  return tile;
}

std::vector<int> tuned_widths() {
  return {64,   128,  192,  256,  320,  384,  512,  640,  768,  1024, 1152, 1280,  1536,
          1792, 2048, 2240, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 12288, 16384};
}

}  // namespace fusednorm
