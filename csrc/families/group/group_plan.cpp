// Plans a call of the group kernels. Unless slab_plan.cpp has a plan for it, this chooses a
// two-visit kernel, cuts the input into units and tiles, and lays out shared and scratch memory.
// group.h explains those terms.
#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "families/finalize/finalize.h"
#include "families/group/group.h"

namespace fusednorm {
namespace {

constexpr int kLineVectors = 128 / kVectorBytes;

// Whether every full-size operand starts at a multiple of a vector of `count` elements.
bool is_aligned(const GroupParams& p, int count) {
  const auto aligned = [&](const Operand& operand) {
    return reinterpret_cast<uintptr_t>(operand.data) % (count * size_of(operand.dtype)) == 0;
  };
  return aligned(p.x) && aligned(p.grad_out) && aligned(p.out);
}

// Whether a two-visit kernel can move those operands in whole aligned vectors.
bool moves_in_vectors(const GroupParams& p, int count) {
  return (p.channels_last ? p.channels : p.positions) % count == 0 && is_aligned(p, count);
}

// Chooses how many channels a unit has. A small unit wastes much of its last tile, and a large one
// does not stay in L2 between the visits.
uint32_t unit_channels(const GroupParams& p, int tile_channels) {
  constexpr int64_t kLeastElements = 1 << 17;
  const int64_t step = std::lcm<int64_t>(p.group_channels.value, tile_channels);
  int64_t channels = step;
  while (channels < p.channels &&
         (p.channels % channels != 0 || channels * p.positions < kLeastElements)) {
    channels += step;
  }
  return std::min<int64_t>(channels, p.channels);
}

// Cuts each channel into segments, and returns the tile. The tile's `threads` are those that lie
// along memory, and `count` is the number of elements in a vector.
Tile cut_into_segments(GroupParams& p, int threads, int wanted_vectors, int count,
                       const DeviceFacts& device) {
  const int vector_bytes = threads * group_slot_bytes(count) * (p.grad_out ? 2 : 1);
  // At least two blocks must fit on a multiprocessor.
  const int most = std::clamp(device.shared_bytes * 7 / 16 / vector_bytes, 1, wanted_vectors);
  const int64_t along = (p.channels_last ? p.channels : p.positions) / count;
  const int64_t useful =
      p.channels_last ? (count == 1 ? kWarpSize : kLineVectors)
                      : std::max<int64_t>(ceil_div(along, most), count == 1 ? 4 : kLineVectors);
  const int lanes = power_of_two_above(std::min<int64_t>({along, useful, kWarpSize}));
  const int step = p.channels_last ? threads / lanes : lanes * count;
  p.segments = Divisor(ceil_div(p.positions, std::min(step * most, kMostSegmentPositions)));
  p.vectors = ceil_div(p.positions, int64_t{step} * p.segments.value);
  p.segment_positions = p.vectors * step;
  return {p.vectors, lanes, threads / lanes};
}

int64_t group_partials(const GroupParams& p) {
  return int64_t{p.group_channels.value} * p.segments.value;
}

Tile choose_tile(GroupParams& p, int count, const DeviceFacts& device) {
  constexpr int kThreads = kMostGroupThreads / 2;
  // More vectors spread a tile's fixed work, and fewer let more blocks hide each other's waits.
  const int many = count == 1 ? 32 : 16;
  const bool has_few = count > 1 && (p.channels_last ? p.positions <= 256 : bool(p.grad_out));
  const Tile tile = cut_into_segments(p, kThreads, has_few ? many / 2 : many, count, device);
  if (group_partials(p) < 1024) return tile;
  // Longer segments leave a large group fewer partials to merge.
  return cut_into_segments(p, p.channels_last ? kMostGroupThreads : kThreads, many, count, device);
}

// Decides who merges, and how far the merges trail the first visits and the second visits trail the
// merges. A longer distance means less waiting, but the tiles in between must stay in L2.
void schedule(GroupParams& p, int threads, int64_t tile_elements, const DeviceFacts& device) {
  const bool takes_block =
      group_partials(p) > 256 || (p.grad_out && p.group_channels.value > kWarpSize);
  p.merge_threads = takes_block ? threads : kWarpSize;
  p.merge_lanes =
      std::clamp(p.merge_threads / power_of_two_above(p.group_channels.value), 1, kWarpSize);
  const int groups = p.unit_channels / p.group_channels.value;
  p.merges = std::min<int64_t>(ceil_div(groups, threads / p.merge_threads), p.unit_tiles.value);
  const double written = tile_elements * size_of(p.x.dtype), read = written * (p.grad_out ? 2 : 1);
  // The shares are fitted to timings on an H100.
  const double room =
      std::max(0.27 * device.l2_bytes - 0.7 * p.unit_tiles.value * read, 0.1 * device.l2_bytes);
  const int64_t slack = std::max<int64_t>(room / (read + written), device.multiprocessors / 4);
  p.head = std::min<int64_t>(p.tiles, p.unit_tiles.value + slack);
  p.lead = p.merges + slack / 2;
}

// Returns how many bytes of shared memory a block needs.
int lay_out_shared_memory(GroupParams& p, int threads, int count, int tile_channels) {
  const int sums = (1 + threads / kWarpSize) * tile_channels * kPairBytes;
  p.coefficients_offset = round_up(kBlockScratchBytes + sums, kVectorBytes);
  p.slots_offset = round_up(p.coefficients_offset + tile_channels * kGroupCoefficientBytes, 128);
  const int stream_bytes = threads * p.vectors * group_slot_bytes(count);
  p.x.shared_offset = 0, p.grad_out.shared_offset = stream_bytes;
  return p.slots_offset + (p.grad_out ? 2 : 1) * stream_bytes;
}

Plan plan_two_visits(GroupParams& p, Format format, const DeviceFacts& device) {
  Problem problem{p.grad_out ? Family::kGroupBackward : Family::kGroupForward, format};
  problem.access = p.channels_last ? kChannelsLast : 0u;
  if (!moves_in_vectors(p, vector_size(kMixed))) {
    problem.access |= kUnaligned;
  } else if (!moves_in_vectors(p, group_vector_size(problem.format, problem.access))) {
    problem.format = kMixed;
  }

  const int count = group_vector_size(problem.format, problem.access);
  const Tile tile = choose_tile(p, count, device);
  const int threads = tile.threads * tile.rows;

  const int tile_channels = p.channels_last ? tile.threads * count : 1;
  p.unit_channels = unit_channels(p, tile_channels);
  p.sample_units = Divisor(p.channels / p.unit_channels);
  p.channel_tiles = Divisor(ceil_div(p.unit_channels, tile_channels));
  const int64_t segments = int64_t{p.unit_channels} * p.segments.value;
  const int64_t unit_tiles = p.channels_last ? int64_t{p.channel_tiles.value} * p.segments.value
                                             : ceil_div(segments, tile.rows);
  const int64_t tiles = unit_tiles * p.sample_units.value * p.samples;
  if (std::max(tiles, segments) > 1 << 29) {
    throw std::invalid_argument(
        "fusednorm: a group norm's limit is 2^29 tiles, and 2^29 partial sums in a unit");
  }
  p.unit_tiles = Divisor(unit_tiles), p.tiles = tiles;
  schedule(p, threads, threads * p.vectors * count, device);

  Plan plan{kernel_with(problem, 0).value(), tile};
  plan.blocks = 2 * p.tiles + p.lead;
  plan.shared.bytes = lay_out_shared_memory(p, threads, count, tile_channels);
  return plan;
}

}  // namespace

Plan plan_groups(GroupParams& p, const DeviceFacts& device) {
  const DType own = p.x.dtype;
  const auto is_own = [&](const Operand& operand) { return !operand || operand.dtype == own; };
  const auto converts = [&](DType dtype) { return dtype == own || dtype == DType::kFloat32; };
  const bool uniform = is_own(p.grad_out) && is_own(p.out) &&
                       converts(p.modulate.factor_rounding) && converts(p.rounding.result);
  const Format format = uniform ? own : kMixed;
  if (is_aligned(p, vector_size(format))) {
    if (const std::optional<Plan> plan = plan_slabs(p, format, device)) return *plan;
  }
  return plan_two_visits(p, format, device);
}

int64_t place_scratch(GroupParams& p, float* start) {
  int64_t used = 0;
  const auto take = [&](int64_t floats) {
    const int64_t at = std::exchange(used, used + ceil_div(floats, 4) * 4);
    return start ? start + at : nullptr;
  };
  const int64_t samples = p.samples, channels = samples * p.channels;
  if (p.grad_out) {
    p.sums.pitch = round_up(p.channels, kFinalizeColumns);
    const int64_t floats = samples * p.sums.slices.value * p.sums.pitch;
    p.sums.sums[kNormedSum] = take(floats), p.sums.sums[kGradSum] = take(floats);
    if (p.pre_bias) p.sums.sums[kPreBiasSum] = take(floats);
  }
  if (!p.visits_twice()) return used;
  p.counters = reinterpret_cast<uint32_t*>(take(samples * p.sample_units.value));
  p.partials = take(channels * p.segments.value * (p.grad_out ? 4 : 2));
  if (!p.grad_out) return used;
  p.means = take(2 * channels / p.group_channels.value);
  p.normed_sums = take(channels);
  return used;
}

}  // namespace fusednorm
