#include "families/plan.h"

#include <stdexcept>

namespace fusednorm {

bool has_dense_rows(const Operand& operand, const Shape& shape, uint32_t group_rows) {
  const uint32_t inside[] = {shape.rows, shape.middle.value * shape.inner.value, shape.inner.value,
                             1};
  for (int dim = 0; dim < kRowDims; ++dim) {
    const int64_t groups = inside[dim + 1] / group_rows;
    if (inside[dim] > inside[dim + 1] &&
        operand.row_strides[dim] != groups * shape.width * size_of(operand.dtype))
      return false;
  }
  return true;
}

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
