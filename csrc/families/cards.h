// The tuning that differs between classes of card. The planners read these numbers, and never ask
// which card they are on. `python -m benchmarks.tune` measures the tiles that they lead to.
#pragma once

#include "core/runtime.h"

namespace fusednorm {

struct CardTuning {
  // Whether plain 16-bit norms take their tiles from the table of measured widths.
  bool uses_measured_tiles;

  // Row forward: the vectors that a thread should have, with one main stream and with two.
  double forward_vectors[2];
  // How many cycles of memory traffic it asks L2 for ahead of time; 0 if it does not.
  float lookahead_cycles;
  // From this many vectors on, a rotated row takes at least four lanes.
  int rotated_vectors_for_four_lanes;
  // Column forward: whether narrow plain norms take the small blocks that the image stages do.
  bool prefers_small_column_blocks;

  // Row backward, for rows wider than a warp: a step's own instructions, counted in vectors, and
  // the cost of the registers that four vectors take.
  double step_overhead, four_vector_penalty;
  // The cost of a block that is too wide for two rows, and so leaves twice the partial sums.
  double single_row_penalty;
  // The bytes that a multiprocessor should take in one step.
  int step_bytes;
  // A plain RMSNorm whose steps are no larger than this gets a third buffer.
  int plain_three_buffer_bytes;
  // A multiprocessor gets four blocks if they rotate and have more work than this for each vector,
  // or if their rows are offset and the flag is set.
  double rotation_work_for_four_blocks;
  bool offset_takes_four_blocks;
  // Aligned rows of this many threads, up to 64, are shared between two blocks.
  int least_threads_for_two_blocks;

  // Pacing. A *light* kernel is a plain 16-bit RMSNorm with four vectors to a thread, and a *heavy*
  // one has a third input, or features and only two vectors.
  bool paces_heavy_kernels;
  int most_paced_cluster, most_paced_light_cluster;
  float slack_readings;  // How far a kernel that is not light may lead, in ages of a reading.
};

// DRAM limits throughput, as on an H100.
inline constexpr CardTuning kMemoryBound = [] {
  CardTuning card{};
  card.uses_measured_tiles = true;
  card.forward_vectors[0] = 3;
  card.forward_vectors[1] = 2;
  card.lookahead_cycles = 0;
  card.rotated_vectors_for_four_lanes = 8;
  card.prefers_small_column_blocks = false;
  card.step_overhead = 0.5;
  card.four_vector_penalty = 0.2;
  card.single_row_penalty = 0.3;
  card.step_bytes = 48 * 1024;
  card.plain_three_buffer_bytes = 28 * 1024;
  card.rotation_work_for_four_blocks = 1.3;
  card.offset_takes_four_blocks = false;
  card.least_threads_for_two_blocks = 8;
  card.paces_heavy_kernels = true;
  card.most_paced_cluster = kMaxCluster;
  card.most_paced_light_cluster = kMaxCluster;
  card.slack_readings = 1;
  return card;
}();

// Instruction issue limits throughput, as on an H200. Threads take more vectors each, and only the
// kernels that can make up for idling are paced.
inline constexpr CardTuning kIssueBound = [] {
  CardTuning card{};
  card.uses_measured_tiles = false;
  card.forward_vectors[0] = 4;
  card.forward_vectors[1] = 4;
  card.lookahead_cycles = 1600;
  card.rotated_vectors_for_four_lanes = 10;
  card.prefers_small_column_blocks = true;
  card.step_overhead = 2;
  card.four_vector_penalty = 0;
  card.single_row_penalty = 0;
  card.step_bytes = 64 * 1024;
  card.plain_three_buffer_bytes = 32 * 1024;
  card.rotation_work_for_four_blocks = 0;
  card.offset_takes_four_blocks = true;
  card.least_threads_for_two_blocks = 32;
  card.paces_heavy_kernels = false;
  card.most_paced_cluster = 1;
  card.most_paced_light_cluster = 2;
  card.slack_readings = 2;
  return card;
}();

// For each multiprocessor, an H100's memory moves 13 bytes in a cycle, and an H200's 19.
inline const CardTuning& tuning_for(const DeviceFacts& device) {
  return device.bytes_per_cycle > 15.f ? kIssueBound : kMemoryBound;
}

}  // namespace fusednorm
