// The pieces of the formula that a kernel can be compiled with, and which of them combine.
//
// A call says which features it needs (stages/host.h), and runs on the first kernel that has them
// all (variants.h). A kernel that has a feature still looks at run time whether the call uses it.
// Only kNoNorm, kRotate and kQuantise always apply.
#pragma once

#include "core/numbers.h"

namespace fusednorm {

// FEATURE(constant, its word in kernels' names and in errors)
#define FUSEDNORM_FEATURES(FEATURE)                                                           \
  FEATURE(kCentre, "centre")              /* The mean is subtracted, as in LayerNorm. */      \
  FEATURE(kWeightOffset, "weight_offset") /* Forward: a number is added to the weight. */     \
  FEATURE(kBias, "bias")                  /* Forward: there is a bias. */                     \
  FEATURE(kStepwise, "stepwise")          /* Forward: intermediate results are rounded. */    \
  FEATURE(kBiasGradient, "bias_gradient") /* Backward: it gathers kGradSum. */                \
  FEATURE(kNoNorm, "no_norm") /* There are no statistics, and the stages act on x itself. */  \
  FEATURE(kAdd, "add")        /* There is a residual. */                                      \
  FEATURE(kBranchScale, "branch_scale")       /* Forward: there is a branch_scale. */         \
  FEATURE(kDropout, "dropout")                /* The branch passes through dropout. */        \
  FEATURE(kBranchGain, "branch_gain")         /* The branch is multiplied by a number. */     \
  FEATURE(kRowScale, "row_scale")             /* branch_scale has one value for each row. */  \
  FEATURE(kExactSum, "exact_sum")             /* Forward: the unrounded sum is normalised. */ \
  FEATURE(kBranchGradient, "branch_gradient") /* Backward: branch_scale gets a gradient. */   \
  FEATURE(kPreBias, "pre_bias")                                                               \
  FEATURE(kGate, "gate")                                                                      \
  FEATURE(kL2, "l2")                                                                          \
  FEATURE(kModulate, "modulate")    /* Forward: there is a scale, and perhaps a shift. */     \
  FEATURE(kFullScale, "full_scale") /* Backward: that scale is full-size. */                  \
  FEATURE(kActivate, "activate")                                                              \
  FEATURE(kRotate, "rotate")                                                                  \
  FEATURE(kHeads, "heads") /* The rotation starts again within a row. */                      \
  FEATURE(kQuantise, "quantise")                                                              \
  FEATURE(kFoundScale, "found_scale") /* No FP8 scale is given, so the kernel finds them. */  \
  FEATURE(kE5m2, "e5m2")

#define FUSEDNORM_BIT(constant, word) constant = 1u << FeatureIndex::constant,
#define FUSEDNORM_WORD(constant, word) word,

struct FeatureIndex {
  enum : int { FUSEDNORM_FEATURES(FUSEDNORM_NAME) };
};
enum Feature : unsigned { FUSEDNORM_FEATURES(FUSEDNORM_BIT) };
inline constexpr const char* kFeatureWords[] = {FUSEDNORM_FEATURES(FUSEDNORM_WORD)};

// The less common options of the residual add. A kernel has all of them or none.
constexpr unsigned kBranchExtras = kDropout | kBranchGain | kRowScale | kExactSum;
// The stages of convolutional models, which are all that the column kernels have.
constexpr unsigned kImageStages = kPreBias | kL2 | kActivate;

// What the statistics of a call span.
enum class Extent {
  kLastDimension,
  kOtherDimension,
  kGroups,   // As in GroupNorm: some channels, and all their positions.
  kNothing,  // The call has no norm, and so no weight or bias.
};

// The largest sets of stages that one call may have. Any of them goes with any norm, weight, bias
// and rounding.
struct Combination {
  Extent extent;
  unsigned stages;
};
inline constexpr Combination kCombinations[] = {
    {Extent::kLastDimension, kAdd | kBranchExtras | kModulate},
    {Extent::kLastDimension, kAdd | kQuantise},
    {Extent::kLastDimension, kGate},
    {Extent::kLastDimension, kRotate},
    {Extent::kLastDimension, kImageStages},
    {Extent::kOtherDimension, kImageStages},
    {Extent::kGroups, kPreBias | kModulate | kActivate},
    {Extent::kNothing, kGate},
    {Extent::kNothing, kRotate},
    {Extent::kNothing, kModulate},
};

// The sums over rows that backward gathers for each column, from which the gradients of parameters
// are made. Here n is the normalised value, and g is the gradient of n * weight + bias.
enum ColumnSum : int {
  kNormedSum,       // The sum of g * n.
  kGradSum,         // The sum of g.
  kBranchScaleSum,  // The sum of the branch times the gradient of its scaled value.
  kPreBiasSum,      // The sum of the gradient of x + pre_bias.
  kColumnSums
};

// The features that a backward kernel needs in order to gather a sum.
FUSEDNORM_INLINE constexpr unsigned features_to_gather(int sum) {
  if (sum == kGradSum) return kBiasGradient;
  if (sum == kBranchScaleSum) return kBranchGradient;
  return sum == kPreBiasSum ? unsigned{kPreBias} : 0u;
}

FUSEDNORM_INLINE constexpr bool gathers(unsigned features, int sum) {
  if (sum == kNormedSum && features & kNoNorm) return features & kFullScale;
  return !(features_to_gather(sum) & ~features);
}

// A prefetch into L1 is a copy of one word to shared memory, and each operand that a kernel
// prefetches needs words of its own. Operands that never meet in one kernel share a number.
enum Prefetch : int {
  kNoPrefetch = -1,
  kWeightPrefetch = 0,
  kBiasPrefetch = 1,
  kSharedScalePrefetch = 1,
  kBranchScalePrefetch = 2,
  kCosPrefetch = 2,
  kScalePrefetch = 3,
  kSinPrefetch = 3,
  kShiftPrefetch = 4,
};

// The highest number that such a kernel uses, from which the planner sizes shared memory.
constexpr Prefetch last_prefetch(bool is_forward, unsigned features) {
  if (features & kRotate) return kSinPrefetch;
  if (!is_forward) return kSharedScalePrefetch;
  if (features & kModulate) return kShiftPrefetch;
  return features & kAdd ? kBranchScalePrefetch : kBiasPrefetch;
}

}  // namespace fusednorm
