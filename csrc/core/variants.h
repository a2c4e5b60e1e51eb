// Which kernels are compiled, and what a call needs of one. Most variants exist once per format;
// the planner takes the first that covers a call.
#pragma once

#include <iterator>

#include "core/params.h"

namespace fusednorm {

// The dtype of a kernel's full-size operands. The fp32 kernels also serve every mix of dtypes: they
// move four elements per vector and read each operand's dtype at run time.
using Format = DType;
constexpr Format kMixed = DType::kFloat32;

FUSEDNORM_INLINE constexpr int vector_size(Format format) { return kVectorBytes / size_of(format); }

// What a kernel can compute. A stage that is compiled in is still switched at run time, except for
// kRotate and kQuantise, which always apply.
enum Stage : unsigned {
  kAdd = 1 << 0,
  kGate = 1 << 1,
  kModulate = 1 << 2,  // In backward, only a scale with a value for every row.
  kCentre = 1 << 3,    // Backward: a mean, or a need for kGradSum.
  kBranch = 1 << 4,    // Backward: a gradient for branch_scale.
  kRotate = 1 << 5,
  kQuantise = 1 << 6,
  kActivate = 1 << 7,
  kPreBias = 1 << 8,
  kL2 = 1 << 9,
  kDrop = 1 << 10,   // With kAdd: stages/drop.cuh, and exact_sum.
  kHeads = 1 << 11,  // With kRotate: a mean, a bias, or several heads to a row.
};
inline constexpr const char* kStageNames[] = {"add",      "gate",   "modulate", "centre",
                                              "branch",   "rotate", "quantise", "activate",
                                              "pre_bias", "l2",     "drop",     "heads"};
constexpr unsigned kForwardStages = kAdd | kDrop | kGate | kModulate;
constexpr unsigned kBackwardStages = kForwardStages | kCentre | kBranch;
constexpr unsigned kImageStages = kPreBias | kL2 | kActivate;
constexpr unsigned kSegmentedStages = kAdd | kCentre;

inline unsigned shared_stages(const KernelParams& p) {
  const bool drops = p.seed || p.options.branch_gain != 1 || is_one_to_a_row(p.branch_scale);
  const bool heads = p.cos && (p.options.centre || p.bias || p.options.head_size);
  return (drops ? kAdd | kDrop : 0u) | (heads ? kHeads : 0u) | (p.gate ? kGate : 0u) |
         (p.cos ? kRotate : 0u) | (p.pre_bias ? kPreBias : 0u) | (p.options.l2 ? kL2 : 0u) |
         (p.options.out_activation != Activation::kNone ? kActivate : 0u);
}

inline unsigned stages_of(const ForwardParams& p) {
  return shared_stages(p) | (p.residual ? kAdd : 0u) | (p.options.exact_sum ? kDrop : 0u) |
         (p.scale ? kModulate : 0u) | (p.quantisation.values ? kQuantise : 0u);
}

inline unsigned stages_of(const BackwardParams& p) {
  return (p.grad_summed || p.grad.residual || p.branch_scale ? kAdd : 0u) |
         (p.scale.staged() ? kModulate : 0u) |
         (p.options.centre || p.needs(kGradSum) ? kCentre : 0u) | (p.branch ? kBranch : 0u) |
         shared_stages(p);
}

// Whether a backward kernel with these stages gathers a sum.
FUSEDNORM_INLINE constexpr bool gathers(unsigned stages, int sum) {
  return sum == kNormedSum || stages & (sum == kGradSum ? kCentre : kBranch | kPreBias);
}

// How a kernel reaches memory. A call may need the first three, and may allow the next two.
// Then come three specialisations: they give the bits of the variant without them in fewer
// instructions, so the planner is free to choose them by a call's layout and size.
enum Access : unsigned {
  kUnaligned = 1 << 0,        // Operands that do not move in whole aligned vectors.
  kStreaming = 1 << 1,        // Rows too wide to stay on chip, which are read again for each pass.
  kRowParameters = 1 << 2,    // Forward: a weight or bias that differs from row to row.
  kPlainParameters = 1 << 3,  // The weight and bias are aligned, of x's dtype, and not offset.
  kOffset = 1 << 4,           // Backward: see access/offset.cuh. It needs Problem::one_group.
  kHeld = 1 << 5,             // In registers. Parameters are plain, and x is the only stream.
  kInPhase = 1 << 6,          // Offset rows that need no shifting.
  kSmall = 1 << 7,            // Held rows with one stride that take one wave, where latency is all.
  kChannelsLast = 1 << 8,     // Groups: a vector holds adjacent channels, not adjacent positions.
  kSegmented = 1 << 9,        // Backward, in place of streaming: see access/segment.cuh.
  kTransposed = 1 << 10,      // An input runs across the rows: see access/transposed.cuh.
};
inline constexpr const char* kAccessNames[] = {
    "unaligned", "streaming", "row_parameters", "plain",     "offset",    "held",
    "in_phase",  "small",     "channels_last",  "segmented", "transposed"};
constexpr unsigned kGeneral = kUnaligned | kRowParameters;

// Whether a forward row kernel takes a Lookahead. In the others, its instructions would cost more
// than it gains.
FUSEDNORM_INLINE constexpr bool looks_ahead(unsigned stages, unsigned access) {
  return !(stages & ~(kAdd | kGate)) && !(access & (kUnaligned | kTransposed));
}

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

struct Variant {
  Family family;
  unsigned stages;
  unsigned access;
  // There is a kernel for each of these counts of vectors per thread. 0 is a count set at run time.
  int least_vectors = 0, most_vectors = 0;
  bool mixed_only = false;

  constexpr Format format_for(Format wanted) const { return mixed_only ? kMixed : wanted; }
};

// For calls that models seldom make: the mixed format's kernel serves every dtype.
constexpr Variant rare(Variant variant) { return variant.mixed_only = true, variant; }

constexpr int kMostHeldVectors = 4;
constexpr int kMostHeldThreads = 576;  // Two such blocks fit in a multiprocessor's registers.
constexpr int kMaxForwardThreads = 1024;
// Leaves each thread 128 registers, which its column sums need.
constexpr int kMaxBackwardThreads = 512;

inline constexpr Variant kVariants[] = {
    {Family::kRowForward, 0, 0},
    {Family::kRowForward, kAdd, 0},

    {Family::kRowForward, kGate, kRowParameters},
    {Family::kRowForward, kModulate, 0},
    {Family::kRowForward, kAdd | kModulate, 0},
    {Family::kRowForward, kAdd | kDrop | kModulate, 0},
    {Family::kRowForward, 0, kUnaligned | kPlainParameters},
    {Family::kRowForward, kForwardStages, kGeneral},
    {Family::kRowForward, kForwardStages, kGeneral | kStreaming},
    {Family::kRowForward, kImageStages, 0},
    rare({Family::kRowForward, kImageStages, kGeneral}),
    rare({Family::kRowForward, kImageStages, kGeneral | kStreaming}),
    {Family::kRowForward, kRotate, 0},
    {Family::kRowForward, kRotate | kHeads, kRowParameters},
    rare({Family::kRowForward, kRotate | kHeads, kGeneral}),
    rare({Family::kRowForward, kRotate | kHeads, kGeneral | kStreaming}),
    {Family::kRowForward, kQuantise, kPlainParameters},
    {Family::kRowForward, kAdd | kQuantise, 0},
    {Family::kRowForward, kAdd | kQuantise, kUnaligned},
    rare({Family::kRowForward, kAdd | kQuantise, kUnaligned | kStreaming}),
    {Family::kRowForward, 0, kHeld, 2, 4},
    {Family::kRowForward, kModulate, kHeld, 2, 4},
    {Family::kRowForward, kQuantise, kHeld, 4, 4},
    {Family::kRowForward, 0, kSmall, 2, 4},
    {Family::kRowForward, 0, kTransposed},

    {Family::kRowBackward, 0, 0, 2, 4},
    {Family::kRowBackward, kCentre, 0, 2, 4},
    {Family::kRowBackward, kAdd | kCentre, 0, 2, 3},
    {Family::kRowBackward, kAdd | kDrop | kCentre, 0, 2, 2},
    {Family::kRowBackward, kGate, 0, 2, 3},
    {Family::kRowBackward, kGate | kCentre, 0, 2, 2},
    {Family::kRowBackward, kAdd | kModulate | kCentre | kBranch, 0, 2, 2},
    {Family::kRowBackward, kBackwardStages & ~kGate, 0, 2, 2},
    {Family::kRowBackward, kCentre, kUnaligned | kOffset, 2, 3},
    {Family::kRowBackward, kAdd | kCentre, kUnaligned, 2, 2},
    {Family::kRowBackward, kGate | kCentre, kUnaligned, 2, 2},
    {Family::kRowBackward, kBackwardStages & ~kGate, kUnaligned, 2, 2},
    rare({Family::kRowBackward, kBackwardStages, kUnaligned | kStreaming}),
    {Family::kRowBackward, kCentre | kImageStages, 0, 2, 2},
    rare({Family::kRowBackward, kCentre | kImageStages, kUnaligned, 2, 2}),
    rare({Family::kRowBackward, kCentre | kImageStages, kUnaligned | kStreaming}),
    {Family::kRowBackward, kRotate, 0, 2, 3},
    {Family::kRowBackward, kRotate | kHeads, 0, 2, 3},
    {Family::kRowBackward, kRotate | kHeads | kCentre, 0, 2, 2},
    rare({Family::kRowBackward, kRotate | kHeads | kCentre, kUnaligned, 1, 1}),
    rare({Family::kRowBackward, kRotate | kHeads | kCentre, kUnaligned | kStreaming}),
    {Family::kRowBackward, kSegmentedStages, kSegmented, 3, 3},
    {Family::kRowBackward, kCentre, kTransposed, 2, 3},
    {Family::kRowBackward, 0, kSmall, 2, 4},
    {Family::kRowBackward, kCentre, kSmall, 2, 3},
    {Family::kRowBackward, kCentre, kUnaligned | kOffset | kInPhase, 2, 3},

    {Family::kColumnForward, 0, 0},
    {Family::kColumnForward, kImageStages, 0},
    {Family::kColumnForward, 0, kUnaligned},
    rare({Family::kColumnForward, kImageStages, kUnaligned}),
    {Family::kColumnBackward, kCentre, 0},
    {Family::kColumnBackward, kL2 | kActivate, 0},
    {Family::kColumnBackward, kCentre | kImageStages, 0},
    {Family::kColumnBackward, kCentre, kUnaligned},
    rare({Family::kColumnBackward, kCentre | kImageStages, kUnaligned}),

    {Family::kGroupForward, 0, 0},
    {Family::kGroupForward, 0, kChannelsLast},
    {Family::kGroupForward, 0, kUnaligned},
    rare({Family::kGroupForward, 0, kUnaligned | kChannelsLast}),
    {Family::kGroupBackward, 0, 0},
    {Family::kGroupBackward, 0, kChannelsLast},
    {Family::kGroupBackward, 0, kUnaligned},
    rare({Family::kGroupBackward, 0, kUnaligned | kChannelsLast}),
};
constexpr int kVariantCount = static_cast<int>(std::size(kVariants));

// Each operand that a kernel prefetches into L1 is copied to its own words of shared memory. Those
// that never meet share a number.
enum Prefetch : int {
  kWeightPrefetch = 0,
  kBiasPrefetch = 1,
  kGainPrefetch = 1,
  kBranchScalePrefetch = 2,
  kCosPrefetch = 2,
  kScalePrefetch = 3,
  kSinPrefetch = 3,
  kShiftPrefetch = 4,
};

constexpr Prefetch last_prefetch(Family family, unsigned stages) {
  if (stages & kRotate) return kSinPrefetch;
  if (family == Family::kRowBackward) return kGainPrefetch;
  return stages & kModulate ? kShiftPrefetch : stages & kAdd ? kBranchScalePrefetch : kBiasPrefetch;
}

// Each format's variants are dealt out to this many translation units, which compile side by side.
constexpr int kUnits = 4;
template <Format kFormat, int kUnit>
const void* find_kernel(int variant, int vectors);
const void* finalize_kernel();
const void* clear_kernel();

}  // namespace fusednorm
