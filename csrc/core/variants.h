// Lists every kernel that is compiled. A *variant* is a family's kernel with some features
// (features.h) and one way of reaching memory. The planner takes the first that covers a call, so
// the leaner ones come first.
#pragma once

#include <initializer_list>
#include <iterator>

#include "core/features.h"

namespace fusednorm {

// How a kernel reaches memory.
enum Access : unsigned {
  // A call may need these, and any kernel that has them serves the calls that do not.
  kUnaligned = 1 << 0,      // Some operands do not move in whole aligned vectors.
  kStreaming = 1 << 1,      // The rows are too wide to stay on chip, so each pass reads them again.
  kRowParameters = 1 << 2,  // Forward: the weight or the bias differs from row to row.

  // These take fewer instructions, and a call must allow them.
  kPlainParameters = 1 << 3,  // The weight and the bias are aligned, and have x's dtype.
  kUniform = 1 << 4,          // No operand is wider than the format, as fp32 is beside bf16.
  kPacked = 1 << 5,  // Each step is rounded to a 16-bit format, so the arithmetic is done in it.
  kOffset = 1 << 6,  // Backward: see access/offset.cuh. The rows must be one cohort.

  // The planner asks for these by name. Held and short kernels give the bits of the usual one, so
  // it may choose them by the number of rows.
  kHeld = 1 << 7,          // Forward: x is the only full-size input, and waits in registers.
  kShort = 1 << 8,         // Every operand waits in registers. It is for calls of few rows.
  kChannelsLast = 1 << 9,  // Group kernels: a vector holds adjacent channels, not positions.
  kSegmented = 1 << 10,    // Backward, in place of streaming: see access/segment.cuh.
  kTransposed = 1 << 11,   // An input runs across the rows: see access/transposed.cuh.
  kSlab = 1 << 12,         // Group kernels: whole groups stay on chip, and are read once.

  // One launch can run two calls, such as a layer's queries and keys. It runs a single one too.
  kPaired = 1 << 13,
  // The row has at least a warp, so the distance between a thread's vectors is a constant.
  kWholeWarps = 1 << 14,
};
inline constexpr const char* kAccessWords[] = {
    "unaligned", "streaming",  "row_parameters", "plain",  "uniform",
    "packed",    "offset",     "held",           "short",  "channels_last",
    "segmented", "transposed", "slab",           "paired", "whole_warps"};
constexpr unsigned kNeededAccess = kUnaligned | kStreaming | kRowParameters;
constexpr unsigned kShortUniform = kShort | kUniform;
constexpr unsigned kShortWide = kShortUniform | kWholeWarps;
constexpr unsigned kGeneral = kUnaligned | kRowParameters;

enum class Family {
  kRowForward,
  kRowBackward,
  kColumnForward,
  kColumnBackward,
  kGroupForward,
  kGroupBackward
};
inline constexpr const char* kFamilyNames[] = {"row_forward",    "row_backward",
                                               "column_forward", "column_backward",
                                               "group_forward",  "group_backward"};

enum class Formats {
  kAll,
  kMixedOnly,   // For calls that models seldom make: the mixed format's kernel serves every dtype.
  kNarrowOnly,  // For a shortcut in the 16-bit formats. The mixed one takes a later variant.
};

constexpr int kMostVectors = 4;  // Where a kernel is compiled for a number of vectors per thread.

struct Variant {
  Family family;
  unsigned features;
  unsigned access;
  // There is a kernel for each of these numbers of vectors per thread. 0 stands for a kernel that
  // takes the number at run time.
  unsigned vector_counts = 0;
  Formats formats;

  constexpr Variant(Family family, unsigned features, unsigned access,
                    std::initializer_list<int> counts = {0}, Formats formats = Formats::kAll)
      : family(family), features(features), access(access), formats(formats) {
    for (const int count : counts) vector_counts |= 1u << count;
  }

  constexpr bool has_vectors(int count) const {
    return count <= kMostVectors && vector_counts >> count & 1;
  }
  constexpr bool serves(Format format) const {
    return format != kMixed || formats != Formats::kNarrowOnly;
  }
  // The format of the kernel that serves a call of that one.
  constexpr Format format_for(Format wanted) const {
    return formats == Formats::kMixedOnly ? kMixed : wanted;
  }
  constexpr bool is_compiled_for(Format format) const {
    return serves(format) && format_for(format) == format;
  }
};

// A short kernel of one vector is *spread*: it gives each vector of a narrow row a lane of its own,
// and adds their sums in the order of the row's usual tile.
constexpr int kSpreadVectors = 1;

// Much of an FP8 kernel's work is done once for each thread, so a long call may want more vectors
// to a thread than a short kernel holds. Such a tile is *halved*: a short call gives each half of a
// warp's stretch to a warp of its own, and a long call adds the halves' sums as those two would.
FUSEDNORM_INLINE constexpr bool may_halve(unsigned features, unsigned access) {
  return features & kQuantise && !(access & (kHeld | kStreaming));
}

constexpr int kMostHeldThreads = 576;   // Two such blocks fit in a multiprocessor's registers.
constexpr int kMostShortThreads = 512;  // Each thread has 128 registers, for its operands.
constexpr int kMaxForwardThreads = 1024;
constexpr int kMaxBackwardThreads = 512;  // Each thread has 128 registers, for its column sums.

// The features of the norm itself. Most forward kernels have all of them.
constexpr unsigned kAnyNorm = kCentre | kWeightOffset | kBias | kStepwise;
constexpr unsigned kAnyUnoffsetNorm = kAnyNorm & ~kWeightOffset;
constexpr unsigned kLayerGradient = kCentre | kBiasGradient;
constexpr unsigned kScaledAdd = kAdd | kBranchScale;
constexpr unsigned kAnyAdd = kScaledAdd | kBranchExtras;
constexpr unsigned kAnyPointwise = kNoNorm | kStepwise;
constexpr unsigned kAnyFp8 = kQuantise | kFoundScale | kE5m2;
constexpr unsigned kAdaGradient = kLayerGradient | kAdd | kBranchGradient | kFullScale;
constexpr unsigned kSegmentedFeatures = kLayerGradient | kAdd;

// Whether a forward row kernel takes a `Lookahead`. In the others, its instructions would cost more
// than it gains.
FUSEDNORM_INLINE constexpr bool looks_ahead(unsigned features, unsigned access) {
  return !(features & ~(kAnyNorm | kScaledAdd | kGate)) &&
         !(access & (kUnaligned | kTransposed | kShort));
}

constexpr Formats kRare = Formats::kMixedOnly, kNarrow = Formats::kNarrowOnly;

// clang-format off
inline constexpr Variant kVariants[] = {
    {Family::kRowForward, kAnyNorm, 0},
    {Family::kRowForward, kAnyNorm | kScaledAdd, 0},
    {Family::kRowForward, kAnyNorm | kGate, kRowParameters},
    {Family::kRowForward, kAnyNorm | kModulate, 0},
    {Family::kRowForward, kAnyNorm | kScaledAdd | kModulate, 0},
    {Family::kRowForward, kAnyNorm | kAnyAdd | kModulate, 0},
    {Family::kRowForward, kAnyUnoffsetNorm, kUnaligned | kPlainParameters},
    {Family::kRowForward, kAnyNorm | kAnyAdd | kGate | kModulate, kGeneral},
    {Family::kRowForward, kAnyNorm | kAnyAdd | kGate | kModulate, kGeneral | kStreaming},
    {Family::kRowForward, kAnyNorm | kImageStages, 0},
    {Family::kRowForward, kAnyNorm | kImageStages, kGeneral, {0}, kRare},
    {Family::kRowForward, kAnyNorm | kImageStages, kGeneral | kStreaming, {0}, kRare},
    {Family::kRowForward, kRotate, kUniform | kPaired, {0}, kNarrow},
    {Family::kRowForward, kRotate | kStepwise, kUniform | kPacked | kPaired, {0}, kNarrow},
    {Family::kRowForward, kRotate | kStepwise | kWeightOffset, kPaired},
    {Family::kRowForward, kAnyNorm | kRotate | kHeads, kRowParameters},
    {Family::kRowForward, kAnyNorm | kRotate | kHeads, kGeneral, {0}, kRare},
    {Family::kRowForward, kAnyNorm | kRotate | kHeads, kGeneral | kStreaming, {0}, kRare},
    {Family::kRowForward, kAnyUnoffsetNorm | kAnyFp8, kPlainParameters},
    {Family::kRowForward, kAnyNorm | kScaledAdd | kAnyFp8, 0},
    {Family::kRowForward, kAnyNorm | kScaledAdd | kAnyFp8, kUnaligned},
    {Family::kRowForward, kAnyNorm | kScaledAdd | kAnyFp8, kUnaligned | kStreaming, {0}, kRare},
    {Family::kRowForward, kAnyUnoffsetNorm, kHeld | kPlainParameters, {2, 3, 4}},
    {Family::kRowForward, kAnyUnoffsetNorm | kModulate, kHeld | kPlainParameters, {2, 3, 4}},
    {Family::kRowForward, kAnyUnoffsetNorm | kAnyFp8, kHeld | kPlainParameters, {4}},
    {Family::kRowForward, kAnyNorm, kTransposed},

    // In a short call each branch on an option costs measurable time, so the RMSNorms that language
    // models decode with have kernels without such branches.
    {Family::kRowForward, 0, kShortWide, {2, 4}, kNarrow},
    {Family::kRowForward, kStepwise, kShortWide | kPacked, {2, 4}, kNarrow},
    {Family::kRowForward, kAdd, kShortWide, {2, 4}, kNarrow},
    {Family::kRowForward, kAdd | kStepwise, kShortWide | kPacked, {2, 4}, kNarrow},
    {Family::kRowForward, kQuantise, kShortWide, {4}, kNarrow},
    {Family::kRowForward, kAdd | kQuantise, kShortWide, {2, 4}, kNarrow},
    {Family::kRowForward, kRotate, kShortUniform | kPaired, {kSpreadVectors}, kNarrow},
    {Family::kRowForward, kAnyNorm, kShortWide, {2}, kNarrow},
    {Family::kRowForward, kAnyNorm, kShortWide, {4}},
    {Family::kRowForward, kAnyNorm, kShortUniform, {kSpreadVectors}},
    {Family::kRowForward, kAnyNorm | kScaledAdd, kShortWide, {4}, kNarrow},
    {Family::kRowForward, kAnyNorm | kGate, kShortWide, {4}, kNarrow},
    {Family::kRowForward, kAnyNorm | kGate, kShortUniform, {kSpreadVectors}, kNarrow},
    {Family::kRowForward, kAnyNorm | kModulate, kShortWide, {4}, kNarrow},
    {Family::kRowForward, kAnyNorm | kAdd | kAnyFp8, kShortWide, {4}, kNarrow},
    {Family::kRowForward, kAnyNorm | kRotate, kShort | kPlainParameters | kPaired, {kSpreadVectors}, kNarrow},

    {Family::kRowBackward, 0, 0, {2, 3, 4}},
    {Family::kRowBackward, kLayerGradient, 0, {2, 3, 4}},
    {Family::kRowBackward, kLayerGradient | kAdd, 0, {2, 3}},
    {Family::kRowBackward, kLayerGradient | kAnyAdd, 0, {2}},
    {Family::kRowBackward, kGate, 0, {2, 3}, kNarrow},
    {Family::kRowBackward, kLayerGradient | kGate, 0, {2}},
    {Family::kRowBackward, kAdaGradient, 0, {2}},
    {Family::kRowBackward, kAdaGradient | kAnyAdd, 0, {2}},
    {Family::kRowBackward, kLayerGradient, kUnaligned | kOffset, {2, 3}},
    {Family::kRowBackward, kLayerGradient | kAdd, kUnaligned, {2}},
    {Family::kRowBackward, kLayerGradient | kGate, kUnaligned, {2}},
    {Family::kRowBackward, kAdaGradient | kAnyAdd, kUnaligned, {2}, kRare},
    {Family::kRowBackward, kAdaGradient | kAnyAdd | kGate, kUnaligned | kStreaming, {0}, kRare},
    {Family::kRowBackward, kLayerGradient | kImageStages, 0, {2}},
    {Family::kRowBackward, kLayerGradient | kImageStages, kUnaligned, {2}, kRare},
    {Family::kRowBackward, kLayerGradient | kImageStages, kUnaligned | kStreaming, {0}, kRare},
    {Family::kRowBackward, kRotate, kPaired, {2, 3}},
    {Family::kRowBackward, kRotate | kHeads, 0, {2, 3}, kNarrow},
    {Family::kRowBackward, kLayerGradient | kRotate | kHeads, 0, {2}},
    {Family::kRowBackward, kLayerGradient | kRotate | kHeads, kUnaligned, {1}, kRare},
    {Family::kRowBackward, kLayerGradient | kRotate | kHeads, kUnaligned | kStreaming, {0}, kRare},
    {Family::kRowBackward, kSegmentedFeatures, kSegmented, {3}},
    {Family::kRowBackward, kLayerGradient, kTransposed, {2, 3}},
    {Family::kRowBackward, 0, kShortUniform, {2, 3, 4}},
    {Family::kRowBackward, kLayerGradient, kShortUniform, {2, 3}},
    {Family::kRowBackward, kLayerGradient, kShortUniform, {4}, kNarrow},

    {Family::kRowForward, kAnyPointwise | kGate, 0},
    {Family::kRowForward, kAnyPointwise | kModulate, 0},
    {Family::kRowForward, kAnyPointwise | kGate | kModulate, kUnaligned, {0}, kRare},
    {Family::kRowForward, kAnyPointwise | kRotate, 0},
    {Family::kRowForward, kAnyPointwise | kRotate, kUnaligned, {0}, kRare},
    {Family::kRowBackward, kNoNorm | kGate, 0, {2}},
    {Family::kRowBackward, kNoNorm | kFullScale, 0, {2}},
    {Family::kRowBackward, kNoNorm | kGate | kFullScale, kUnaligned, {2}},
    {Family::kRowBackward, kNoNorm | kRotate, 0, {2}},
    {Family::kRowBackward, kNoNorm | kRotate, kUnaligned, {1}, kRare},

    {Family::kColumnForward, kAnyNorm, 0},
    {Family::kColumnForward, kAnyNorm | kImageStages, 0},
    {Family::kColumnForward, kAnyNorm, kUnaligned},
    {Family::kColumnForward, kAnyNorm | kImageStages, kUnaligned, {0}, kRare},
    {Family::kColumnBackward, kLayerGradient, 0},
    {Family::kColumnBackward, kL2 | kActivate, 0},
    {Family::kColumnBackward, kLayerGradient | kImageStages, 0},
    {Family::kColumnBackward, kLayerGradient, kUnaligned},
    {Family::kColumnBackward, kLayerGradient | kImageStages, kUnaligned, {0}, kRare},

    // The group kernels fold their stages into coefficients for each channel, and need no features.
    {Family::kGroupForward, 0, 0},
    {Family::kGroupForward, 0, kChannelsLast},
    {Family::kGroupForward, 0, kUnaligned},
    {Family::kGroupForward, 0, kUnaligned | kChannelsLast, {0}, kRare},
    {Family::kGroupForward, 0, kSlab},
    {Family::kGroupForward, 0, kSlab | kChannelsLast},
    {Family::kGroupBackward, 0, 0},
    {Family::kGroupBackward, 0, kChannelsLast},
    {Family::kGroupBackward, 0, kUnaligned},
    {Family::kGroupBackward, 0, kUnaligned | kChannelsLast, {0}, kRare},
    {Family::kGroupBackward, 0, kSlab},
    {Family::kGroupBackward, 0, kSlab | kChannelsLast},
};
// clang-format on
constexpr int kVariantCount = static_cast<int>(std::size(kVariants));

// Whether some forward kernel runs each combination of stages, at any width and with any strides.
constexpr bool serves_every_combination() {
  for (const Combination& combination : kCombinations) {
    bool is_served = combination.extent == Extent::kGroups;
    // Rows without a norm are cut into segments, and never streamed.
    const bool has_norm = combination.extent != Extent::kNothing;
    const unsigned features = combination.stages | (has_norm ? kAnyNorm : kAnyPointwise);
    for (const Variant& variant : kVariants) {
      is_served |= variant.family == Family::kRowForward && !(features & ~variant.features) &&
                   variant.access & (has_norm ? kStreaming : kUnaligned);
    }
    if (!is_served) return false;
  }
  return true;
}
static_assert(serves_every_combination());

// Each format's variants are dealt out to this many translation units, which compile side by side.
constexpr int kUnits = 5;
// Returns a variant's entry point. families/units/ instantiates this for each format and unit.
template <Format kFormat, int kUnit>
const void* find_kernel(int variant, int vectors);

}  // namespace fusednorm
