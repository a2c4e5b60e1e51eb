// The arguments and the planner of the group kernels, which compute GroupNorm and InstanceNorm. The
// input is [samples, channels, positions], and is either contiguous or has its channels last.
//
// Where a group fits on chip, a *one-visit* kernel reads it once. A block holds a *slab*, which is
// a few whole groups of one sample, in shared memory from the statistics to the output. On sm_90
// and newer, the blocks of a cluster may share out the positions of a larger slab.
//
// Any other input takes a *two-visit* kernel. The input is cut into *tiles*, and each is visited by
// two different blocks. The first visit reduces each *segment*, which is a run of one channel's
// positions, to a *partial* result. The partials of a group are then merged in a fixed order, and
// the second visit applies the merged result to the tile. All three steps happen in one launch, in
// which the second visit trails the first by so few blocks that it usually finds the tile in L2.
#pragma once

#include "families/plan.h"
#include "stages/modulate.h"
#include "stages/pre_bias.h"

namespace fusednorm {

constexpr int kMostSlabThreads = 512;
constexpr int kMostGroupThreads = 256;  // This is for the two-visit kernels.
constexpr int kMostSegmentPositions = 1 << 12;

// How many elements a thread moves in one access. The unaligned kernels move them one by one.
FUSEDNORM_INLINE constexpr int group_vector_size(Format format, unsigned access) {
  return access & kUnaligned ? 1 : vector_size(format);
}
// The shared memory that one such vector waits in.
FUSEDNORM_INLINE constexpr int group_slot_bytes(int vector_size) {
  return vector_size == 1 ? sizeof(float) : kVectorBytes;
}
constexpr int kGroupCoefficientBytes = 32;  // The most that one channel's coefficients may take.

// How a one-visit kernel holds its slab. A *line* is a run of a block's elements that is contiguous
// in global memory: a channel's positions, or with the channels last a position's channels.
struct SlabLayout {
  int groups = 0, channels = 0;  // How many of each a slab has.
  Divisor per_sample;            // How many slabs a sample has.
  uint32_t positions = 0;        // How many positions each block of a cluster holds, but the last.
  float inverse_group_size = 0.f;
  // A contiguous slab is *ragged* if its channels are no whole number of vectors. It is then copied
  // as one line, and threads pick their channel's elements out of shared memory.
  bool is_ragged = false;
  // The output goes through shared memory where the threads' own stores would not coalesce.
  bool stages_output = false;
  // Whether the next kernel may start as soon as the input has arrived, or only after the output.
  bool admits_early = false;
  // A block has up to `lines` lines. It copies `copy_lines` at a time, with `copy_lanes` threads
  // along each.
  int lines = 0, copy_lines = 0;
  Divisor copy_lanes;
  // How many elements apart the channels, or with the channels last the positions, lie in shared
  // memory.
  int pitch = 0;
  Divisor column_warps;   // How many warps share a channel.
  int team_bits = 0;      // The base-2 logarithm of the number of lanes that sum one group.
  int totals_offset = 0;  // Where in shared memory the groups' sums from each block arrive.
};

// The full-size operands are dense, and all have the same layout. Every other operand has a value
// for each channel, and its innermost row stride leads from one sample to the next. In backward,
// `out` is the input's gradient.
struct GroupParams : PerOperand<Operand> {
  Options options;
  Rounding rounding;
  ModulateHost modulate;
  Operand grad_out, out;
  bool channels_last = false;
  uint32_t samples = 0, channels = 0, positions = 0;
  Divisor group_channels;  // How many channels a group has.
  // Each group's mean (see `ChannelStages::mean_shift`) and rstd, as [sample][group].
  float* stats = nullptr;
  // Backward leaves these sums, which finalize turns into the parameters' gradients. They are
  // [sample][block of a cluster][channel].
  Partials sums;
  // Shared memory holds the sums over a block's channels, their coefficients, and then its data.
  int coefficients_offset = 0;
  SlabLayout slab;

  // The remaining members are for the two-visit kernels.
  int slots_offset = 0;  // Where the tile starts in shared memory.
  int vectors = 0;       // How many vectors of a tile each thread has.
  // A *unit* is a run of whole groups of one sample. Its tiles wait for nothing outside it.
  uint32_t unit_channels = 0;
  uint32_t tiles = 0;              // How many tiles the whole call has.
  Divisor sample_units;            // How many units a sample has.
  Divisor unit_tiles;              // How many tiles a unit has.
  Divisor channel_tiles;           // With the channels last, how many tiles span a unit's channels.
  Divisor segments;                // How many segments, and so partials, a channel has.
  uint32_t segment_positions = 0;  // How many positions each segment but the last has.
  int merge_threads = 0;           // A group is merged by this many threads: a warp, or the block.
  int merge_lanes = 0;             // In backward, this many of those threads share a channel.
  uint32_t merges = 0;             // How many blocks share the merging of a unit's groups.
  uint32_t head = 0;               // How many first visits precede all other work.
  uint32_t lead = 0;               // How many tiles the merges are ahead of the second visits.

  // Each unit counts its finished first visits here, and then its finished merges.
  uint32_t* counters = nullptr;
  // The partials are [sample][channel][segment], and each is two floats, or in backward four.
  float* partials = nullptr;
  // The last two are for backward. These are the two means of each group that
  // Moments::input_gradient takes, as [sample][group].
  float* means = nullptr;
  // The sums of the normalised values, as [sample][channel], which pre_bias's gradient needs.
  float* normed_sums = nullptr;

  bool visits_twice() const { return tiles > 0; }
};

// The arguments of the kernel that zeroes the counters.
struct ClearParams {
  uint32_t* words;
  uint32_t count;
};
const void* clear_kernel();

// Chooses the kernel and its tile, and fills in all of `p` but the pointers to scratch memory. No
// choice that affects a result's bits depends on the number of samples.
Plan plan_groups(GroupParams& p, const DeviceFacts& device);
// The part of that which plans a one-visit kernel in the given format. There is no plan if no slab
// fits on chip, or if the two-visit kernel is faster.
std::optional<Plan> plan_slabs(GroupParams& p, Format format, const DeviceFacts& device);
// Points `p` at scratch memory that begins at `start`, and returns its size in floats. With a null
// `start` it only finds the size.
int64_t place_scratch(GroupParams& p, float* start);

}  // namespace fusednorm
