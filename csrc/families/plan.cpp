// What the planners share: finding a kernel among the variants, and naming it.
#include "families/plan.h"

#include <stdexcept>

namespace fusednorm {
namespace {

// Whether the variant can run the problem, if the planner also allows the `special` access.
bool serves(const Variant& variant, const Problem& problem, unsigned special = 0) {
  const unsigned allowed = kNeededAccess | kPaired | problem.allowed_access | special;
  constexpr unsigned kAlwaysApplied = kNoNorm | kRotate | kQuantise;
  return variant.family == problem.family &&
         !(variant.features & kAlwaysApplied & ~problem.needed_features) &&
         variant.serves(problem.format) && !(problem.needed_features & ~variant.features) &&
         !((problem.needed_access | special) & ~variant.access) && !(variant.access & ~allowed);
}

template <size_t kCount>
std::string words_of(unsigned bits, const char* const (&words)[kCount], const char* separator) {
  std::string text;
  for (size_t bit = 0; bit < kCount; ++bit) {
    if (bits >> bit & 1) text.append(separator).append(words[bit]);
  }
  return text;
}

}  // namespace

void cover(Problem& problem) {
  for (const Variant& variant : kVariants) {
    if (!serves(variant, problem)) continue;
    problem.features = variant.features;
    problem.access = variant.access;
    problem.format = variant.format_for(problem.format);
    return;
  }
  throw std::invalid_argument("fusednorm: no kernel combines these stages");
}

std::optional<Kernel> kernel_with(const Problem& problem, int vectors) {
  for (int i = 0; i < kVariantCount; ++i) {
    const Variant& variant = kVariants[i];
    if (variant.family == problem.family && variant.features == problem.features &&
        variant.access == problem.access && variant.has_vectors(vectors)) {
      return Kernel{variant.format_for(problem.format), i, vectors};
    }
  }
  return {};
}

std::optional<Kernel> special_kernel(const Problem& problem, Access special, int least_vectors,
                                     int most_vectors) {
  for (int i = 0; i < kVariantCount; ++i) {
    if (!serves(kVariants[i], problem, special)) continue;
    for (int vectors = least_vectors; vectors <= most_vectors; ++vectors) {
      if (kVariants[i].has_vectors(vectors)) return Kernel{problem.format, i, vectors};
    }
  }
  return {};
}

int largest_cluster(const DeviceFacts& device) {
  int size = 1;
  while (device.clusters && size < kMaxCluster && device.resident_clusters[size + 1] > 0) ++size;
  return size;
}

std::string feature_words(unsigned features, const char* separator) {
  return words_of(features, kFeatureWords, separator);
}

// One word stands for the features of the norm itself, where a kernel has them all.
std::string Kernel::name() const {
  static const char* const kFormatWords[] = {"<mixed", "<fp16", "<bf16"};
  const unsigned features = traits().features;
  const bool has_any_norm = (features & kAnyNorm) == kAnyNorm;
  return std::string(kFamilyNames[static_cast<int>(traits().family)]) +
         kFormatWords[static_cast<int>(format)] + (has_any_norm ? ",any_norm" : "") +
         feature_words(has_any_norm ? features & ~kAnyNorm : features, ",") +
         words_of(traits().access, kAccessWords, ",") +
         (vectors ? "," + std::to_string(vectors) : "") + ">";
}

std::string describe(const Plan& plan) {
  const Tile& tile = plan.tile;
  return plan.kernel.name() + ", tile " + std::to_string(tile.vectors) + " vectors x " +
         std::to_string(tile.threads) + " threads x " + std::to_string(tile.rows) +
         (plan.along_rows ? " lanes" : " rows") +
         (tile.cluster > 1 ? ", cluster of " + std::to_string(tile.cluster) : "");
}

}  // namespace fusednorm
