// GroupNorm of [samples, channels, positions], contiguous or with the channels last.
//
// A group may be far larger than any chip, so each tile is visited twice: once to reduce it to a
// partial for each channel, and once to apply the group's result. In between, the partials of a
// group are merged in a fixed order. All three happen in one launch, in which the second visit
// trails the first by so few blocks that it usually finds the tile in L2.
#pragma once

#include "families/plan.h"
#include "stages/modulate.h"
#include "stages/pre_bias.h"

namespace fusednorm {

constexpr int kMostGroupThreads = 256;
constexpr int kMostSegmentPositions = 1 << 12;

FUSEDNORM_INLINE constexpr int group_vector_size(Format format, unsigned access) {
  return access & kUnaligned ? 1 : vector_size(format);
}
FUSEDNORM_INLINE constexpr int group_slot_bytes(int vector_size) {
  return vector_size == 1 ? sizeof(float) : kVectorBytes;
}
constexpr int kGroupCoefficientBytes = 32;

// Full-size operands are dense and of one layout. The others have a stride for the sample in their
// innermost row dimension. In backward, `out` is the input's gradient.
struct GroupParams : PerOperand<Operand> {
  Options options;
  Rounding rounding;
  ModulateHost modulate;
  Operand grad_out, out;
  bool channels_last = false;
  uint32_t samples = 0, channels = 0, positions = 0;
  Divisor group_channels;
  int vectors = 0;  // Per thread.
  // Shared memory holds the sums over a tile's channels, their coefficients, and then the tile.
  int coefficients_offset = 0, slots_offset = 0;

  // A unit is the channels of whole groups of one sample. Its tiles wait for nothing outside it.
  uint32_t unit_channels = 0, tiles = 0;
  Divisor sample_units, unit_tiles, channel_tiles;
  Divisor segments;                // Each channel's partials,
  uint32_t segment_positions = 0;  // and the positions in each but the last.
  int merge_threads = 0;           // For each group: a warp, or the block.
  int merge_lanes = 0;             // Backward: those of them that share a channel.
  uint32_t merges = 0;             // How many of a unit's tiles come with groups to merge.
  uint32_t head = 0;               // The first visits that precede all other work.
  uint32_t lead = 0;               // How many tiles the merges are ahead of the second visits.

  float* stats = nullptr;        // [sample][group]: the mean (see `mean_shift`) and rstd.
  uint32_t* counters = nullptr;  // [unit]: its first visits, and then its merges, that are done.
  float* partials = nullptr;     // [sample][channel][segment]: two floats, or in backward four.
  float* means = nullptr;  // Backward, [sample][group]: as Moments::input_gradient takes them.
  float* normed_sums = nullptr;  // Backward, [sample][channel]: the sums of n, for pre_bias.
  Partials sums;                 // Backward, [sample][channel]: for finalize.
};

struct ClearParams {
  uint32_t* words;
  uint32_t count;
};
const void* clear_kernel();

// Completes `p` but for its scratch memory. What decides a bit depends on one sample alone.
Plan plan_groups(GroupParams& p, const DeviceFacts& device);
// Lays the scratch memory out from `start`, and returns its size in floats.
int64_t place_scratch(GroupParams& p, float* start);

}  // namespace fusednorm
