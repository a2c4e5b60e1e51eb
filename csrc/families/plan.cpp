#include "families/plan.h"

#include <algorithm>
#include <stdexcept>

namespace fusednorm {

void cover(Problem& problem) {
  constexpr unsigned kNeeds = kUnaligned | kStreaming | kRowParameters;
  const unsigned allowed = kNeeds | (problem.plain_parameters ? kPlainParameters : 0u) |
                           (problem.one_group ? kOffset : 0u);
  for (const Variant& variant : kVariants) {
    if (variant.family != problem.family || problem.stages & ~variant.stages) continue;
    if (problem.access & kNeeds & ~variant.access || variant.access & ~allowed) continue;
    problem.stages = variant.stages, problem.access = variant.access;
    problem.format = variant.format_for(problem.format);
    return;
  }
  throw std::invalid_argument("fusednorm: no kernel combines these stages");
}

int variant_with(const Problem& problem, int vectors) {
  for (int i = 0; i < kVariantCount; ++i) {
    const Variant& variant = kVariants[i];
    if (variant.family == problem.family && variant.stages == problem.stages &&
        variant.access == problem.access && variant.least_vectors <= vectors &&
        vectors <= variant.most_vectors) {
      return i;
    }
  }
  return -1;
}

int largest_cluster(const DeviceFacts& device) {
  int size = 1;
  while (device.clusters && size < kMaxCluster && device.resident_clusters[size + 1] > 0) ++size;
  return size;
}

int64_t resident_blocks(const Problem& problem, const Tile& tile, const DeviceFacts& device) {
  // Bounds each kind of partial sum when rows are very wide.
  constexpr int64_t kMaxPartialBytes = 64 << 20;
  const int64_t clusters =
      device.resident_clusters[tile.cluster] - ceil_div(device.spare_multiprocessors, tile.cluster);
  const int64_t affordable = kMaxPartialBytes / (int64_t{problem.width} * sizeof(float));
  return std::max<int64_t>(1, std::min(affordable, clusters * tile.blocks_per_multiprocessor));
}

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

void spread_blocks(Plan& plan, const Problem& problem, const DeviceFacts& device) {
  plan.blocks = problem.rows / problem.group_rows * plan.slices;
  // Where one block more than planned fits, a launch that overlaps the previous kernel may stack
  // blocks on some multiprocessors and leave others empty. Unused shared memory prevents that.
  if (device.overlaps_launches && 2 * plan.blocks > resident_blocks(problem, plan.tile, device)) {
    const int crowding = device.shared_bytes / (plan.tile.blocks_per_multiprocessor + 1);
    plan.shared.bytes = std::max(plan.shared.bytes, crowding);
  }
}

std::string kernel_name(Format format, int index, int vectors) {
  static const char* const formats[] = {"<mixed", "<fp16", "<bf16"};
  const Variant& variant = kVariants[index];
  std::string name = kFamilyNames[static_cast<int>(variant.family)];
  name += formats[static_cast<int>(format)];
  const auto list = [&](const auto& names, unsigned bits) {
    for (size_t bit = 0; bit < std::size(names); ++bit) {
      if (bits >> bit & 1) name = name + "," + names[bit];
    }
  };
  list(kStageNames, variant.stages), list(kAccessNames, variant.access);
  return name + (variant.most_vectors ? "," + std::to_string(vectors) : "") + ">";
}

std::string describe(const Plan& plan) {
  const Tile& tile = plan.tile;
  return kernel_name(plan.format, plan.variant, plan.tile.vectors) + ", tile " +
         std::to_string(tile.vectors) + " vectors x " + std::to_string(tile.threads) +
         " threads x " + std::to_string(tile.rows) + (plan.along_rows ? " lanes" : " rows") +
         (tile.cluster > 1 ? ", cluster of " + std::to_string(tile.cluster) : "");
}

}  // namespace fusednorm
