// Which kernels are compiled. Each variant exists once per format; the planner takes the first one
// whose features cover a call.
#pragma once

#include <iterator>

#include "params.h"

namespace fusednorm {

// The dtype of a kernel's full-size operands. The fp32 kernels also serve every mix of dtypes: they
// move four elements per vector and read each operand's dtype at run time.
using Format = DType;
constexpr Format kMixed = DType::kFloat32;

FUSEDNORM_INLINE constexpr int vector_size(Format format) { return kVectorBytes / size_of(format); }

// What a kernel is able to do. A feature that is compiled in is still switched at run time, except
// for kRotate and kQuantise, which always apply.
enum Feature : unsigned {
  kAdd = 1 << 0,        // residual and branch_scale
  kGate = 1 << 1,       // gate, before or after
  kModulate = 1 << 2,   // Forward: scale and shift. Backward: only those with a value per row.
  kCentre = 1 << 3,     // Backward: a mean, or a need for kGradSum.
  kBranch = 1 << 4,     // Backward: a gradient for branch_scale.
  kRagged = 1 << 5,     // Operands that do not move in whole aligned vectors.
  kStreaming = 1 << 6,  // Rows too wide to stay on chip, which are read again for each pass.
  kRotate = 1 << 7,     // cos and sin, after a weight alone.
  kQuantise = 1 << 8,   // Forward: FP8 output.
  kFlat = 1 << 9,       // A twin for flat rows in phase, or for spans of adjacent rows.
  kSmall = 1 << 10,     // A twin for flat rows that take one wave, where latency is all.
  kHeld = 1 << 11,      // Implied by kSmall, and by a forward variant's fixed count of vectors.
  kSkewed = 1 << 12,    // Implied by is_skewed.
};
constexpr unsigned kForwardStages = kAdd | kGate | kModulate;
constexpr unsigned kBackwardStages = kForwardStages | kCentre | kBranch;

// A twin gives the bits of the variant without that feature, in fewer instructions. So the planner
// is free to choose it by a call's layout and size.

enum class Family {
  kRowForward,
  kRowBackward,
  kColumnForward,
  kColumnBackward,
  kSpanForward,
  kSpanBackward
};

struct Variant {
  Family family;
  unsigned features;
  int vectors;  // Per thread, or in a span its columns; 0 if chosen at run time.
};

// These forward variants need Problem::plain_parameters, and leave other calls to those with kAdd.
FUSEDNORM_INLINE constexpr bool needs_plain_parameters(unsigned features) {
  return features == kRagged || features == kQuantise;
}

// These backward variants skew their rows (device/seat.cuh). They need Problem::one_group,
// and leave other calls to those with kModulate.
FUSEDNORM_INLINE constexpr bool is_skewed(Family family, unsigned features) {
  return family == Family::kRowBackward &&
         (features & ~(kFlat | kAdd | kGate | kCentre)) == kRagged;
}

// A forward variant with a fixed count of vectors holds x in registers. It needs plain parameters
// too, and x to be the only full-size input.
constexpr int kMostHeldVectors = 4;
constexpr int kMostHeldThreads = 576;  // Two such blocks fit in a multiprocessor's registers.

constexpr int kMaxForwardThreads = 1024;
// Leaves each thread 128 registers, which its column sums need.
constexpr int kMaxBackwardThreads = 512;

inline constexpr Variant kVariants[] = {
    {Family::kRowForward, 0, 0},
    {Family::kRowForward, 0, 2},
    {Family::kRowForward, 0, 3},
    {Family::kRowForward, 0, 4},
    {Family::kRowForward, kAdd, 0},
    {Family::kRowForward, kGate, 0},
    {Family::kRowForward, kModulate, 0},
    {Family::kRowForward, kModulate, 2},
    {Family::kRowForward, kModulate, 3},
    {Family::kRowForward, kModulate, 4},
    {Family::kRowForward, kAdd | kModulate, 0},
    {Family::kRowForward, kRagged, 0},
    {Family::kRowForward, kRagged | kForwardStages, 0},
    {Family::kRowForward, kRagged | kForwardStages | kStreaming, 0},
    {Family::kRowForward, kRotate, 0},
    {Family::kRowForward, kRagged | kRotate, 0},
    {Family::kRowForward, kRagged | kRotate | kStreaming, 0},
    {Family::kRowForward, kQuantise, 0},
    {Family::kRowForward, kQuantise, 4},
    {Family::kRowForward, kAdd | kQuantise, 0},
    {Family::kRowForward, kRagged | kAdd | kQuantise, 0},
    {Family::kRowForward, kRagged | kAdd | kQuantise | kStreaming, 0},
    {Family::kRowForward, kSmall, 2},
    {Family::kRowForward, kSmall, 3},
    {Family::kRowForward, kSmall, 4},

    {Family::kRowBackward, 0, 2},
    {Family::kRowBackward, 0, 3},
    {Family::kRowBackward, 0, 4},
    {Family::kRowBackward, kCentre, 2},
    {Family::kRowBackward, kCentre, 3},
    {Family::kRowBackward, kCentre, 4},
    {Family::kRowBackward, kAdd | kCentre, 2},
    {Family::kRowBackward, kAdd | kCentre, 3},
    {Family::kRowBackward, kGate, 2},
    {Family::kRowBackward, kGate, 3},
    {Family::kRowBackward, kBackwardStages & ~kGate, 2},
    {Family::kRowBackward, kRagged | kCentre, 2},
    {Family::kRowBackward, kRagged | kCentre, 3},
    {Family::kRowBackward, kRagged | kAdd | kCentre, 2},
    {Family::kRowBackward, kRagged | kAdd | kCentre, 3},
    {Family::kRowBackward, kRagged | kGate, 2},
    {Family::kRowBackward, kRagged | kGate, 3},
    {Family::kRowBackward, kRagged | kBackwardStages, 2},
    {Family::kRowBackward, kRagged | kBackwardStages | kStreaming, 0},
    {Family::kRowBackward, kRotate, 2},
    {Family::kRowBackward, kRagged | kRotate, 1},
    {Family::kRowBackward, kRagged | kRotate | kStreaming, 0},
    {Family::kRowBackward, kSmall, 2},
    {Family::kRowBackward, kSmall, 3},
    {Family::kRowBackward, kSmall | kCentre, 2},
    {Family::kRowBackward, kSmall | kCentre, 3},
    {Family::kRowBackward, kFlat | kRagged | kCentre, 2},
    {Family::kRowBackward, kFlat | kRagged | kCentre, 3},
    {Family::kRowBackward, kFlat | kRagged | kAdd | kCentre, 2},
    {Family::kRowBackward, kFlat | kRagged | kAdd | kCentre, 3},
    {Family::kRowBackward, kFlat | kRagged | kGate, 2},
    {Family::kRowBackward, kFlat | kRagged | kGate, 3},

    {Family::kColumnForward, 0, 0},
    {Family::kColumnForward, kRagged, 0},
    {Family::kColumnBackward, kCentre, 0},
    {Family::kColumnBackward, kRagged | kCentre, 0},

    {Family::kSpanForward, kRagged, 14},
    {Family::kSpanForward, kRagged, 18},
    {Family::kSpanForward, kRagged, 22},
    {Family::kSpanForward, kRagged | kFlat, 14},
    {Family::kSpanForward, kRagged | kFlat, 18},
    {Family::kSpanForward, kRagged | kFlat, 22},
    {Family::kSpanBackward, kRagged, 14},
    {Family::kSpanBackward, kRagged, 18},
    {Family::kSpanBackward, kRagged, 22},
    {Family::kSpanBackward, kRagged | kFlat, 14},
    {Family::kSpanBackward, kRagged | kFlat, 18},
    {Family::kSpanBackward, kRagged | kFlat, 22},
};
constexpr int kVariantCount = static_cast<int>(std::size(kVariants));

// The entry point of kVariants[variant] in one format. Each format is its own translation unit.
const void* float16_kernel(int variant);
const void* bfloat16_kernel(int variant);
const void* mixed_kernel(int variant);
const void* finalize_kernel();

}  // namespace fusednorm
