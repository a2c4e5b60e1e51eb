#include <algorithm>
#include <stdexcept>
#include <utility>

#include "families/group/group.h"

namespace fusednorm {
namespace {

// Whether whole aligned vectors of `count` elements serve every full-size operand.
bool moves_in_vectors(const GroupParams& p, int count) {
  const auto aligned = [&](const Operand& operand) {
    return reinterpret_cast<uintptr_t>(operand.data) % (count * size_of(operand.dtype)) == 0;
  };
  return (p.channels_last ? p.channels : p.positions) % count == 0 && aligned(p.x) &&
         aligned(p.grad_out) && aligned(p.out);
}

// Small units waste their last tile, and large ones do not stay in L2.
uint32_t unit_channels(const GroupParams& p) {
  constexpr int64_t kLeastElements = 1 << 17;
  uint32_t channels = p.channels_last ? p.channels : p.group_channels.value;
  while (p.channels % channels != 0 ||
         (channels < p.channels && int64_t{channels} * p.positions < kLeastElements)) {
    channels += p.group_channels.value;
  }
  return channels;
}

}  // namespace

Plan plan_groups(GroupParams& p, const DeviceFacts& device) {
  const DType own = p.x.dtype;
  const auto is_own = [&](const Operand& operand) { return !operand || operand.dtype == own; };
  const auto converts = [&](DType dtype) { return dtype == own || dtype == DType::kFloat32; };
  const bool uniform = is_own(p.grad_out) && is_own(p.out) && converts(p.rounding.factor) &&
                       converts(p.rounding.result);
  Problem problem{p.grad_out ? Family::kGroupBackward : Family::kGroupForward,
                  uniform ? own : kMixed};
  problem.access = p.channels_last ? kChannelsLast : 0u;
  if (!moves_in_vectors(p, vector_size(kMixed))) {
    problem.access |= kUnaligned;
  } else if (!moves_in_vectors(p, group_vector_size(problem.format, problem.access))) {
    problem.format = kMixed;
  }

  // Lanes lie along memory. With the channels last, they cover a line.
  const int count = group_vector_size(problem.format, problem.access);
  const int vectors = group_vectors(problem.format, count);
  const int lanes = p.channels_last ? std::min(power_of_two_above(p.channels / count),
                                               count == 1 ? kWarpSize : vectors)
                                    : power_of_two_above(std::min<int64_t>(
                                          ceil_div(p.positions, count * vectors), kWarpSize));
  const int rows = kGroupThreads / lanes;
  p.unit_channels = unit_channels(p);
  p.sample_units = Divisor(p.channels / p.unit_channels);
  p.segment_positions = vectors * (p.channels_last ? rows : lanes * count);
  p.segments = Divisor(ceil_div(p.positions, p.segment_positions));
  p.channel_tiles = Divisor(ceil_div(p.channels, lanes * count));
  const int64_t segments = int64_t{p.unit_channels} * p.segments.value;
  const int64_t unit_tiles = p.channels_last ? int64_t{p.channel_tiles.value} * p.segments.value
                                             : ceil_div(segments, rows);
  const int64_t tiles = unit_tiles * p.sample_units.value * p.samples;
  if (std::max(tiles, segments) > 1 << 29) {
    throw std::invalid_argument(
        "fusednorm: a group norm's limit is 2^29 tiles, and 2^29 partial sums in a unit");
  }
  p.unit_tiles = Divisor(unit_tiles), p.tiles = tiles;

  p.merge_threads =
      int64_t{p.group_channels.value} * p.segments.value > 256 ? kGroupThreads : kWarpSize;
  p.merge_lanes = power_of_two_above(std::min<uint32_t>(p.segments.value, kWarpSize));
  const int groups = p.unit_channels / p.group_channels.value;
  p.merges = std::min(ceil_div(groups, kGroupThreads / p.merge_threads), unit_tiles);
  // Each step trails the one before by about the blocks that are resident, and so seldom waits,
  // but by less if the tiles in between would then leave L2.
  const int64_t elements = kGroupThreads * vectors * count, written = elements * size_of(own);
  const int64_t read = written + (p.grad_out ? elements * size_of(p.grad_out.dtype) : 0);
  const int64_t spare = (device.l2_bytes * 0.45 - unit_tiles * read) / (2 * (read + written));
  const int slack =
      std::clamp<int64_t>(spare, device.multiprocessors / 4, device.multiprocessors * 3 / 2);
  p.head = std::min(tiles, unit_tiles + slack);
  p.lead = p.merges + slack;

  Plan plan{problem.format, variant_with(problem, 0), {vectors, lanes, rows}};
  plan.blocks = 2 * p.tiles + p.lead;
  const int tile_channels = p.channels_last ? lanes * count : 0;
  plan.shared.bytes = group_sums_bytes(tile_channels) + tile_channels * kGroupCoefficientBytes;
  return plan;
}

int64_t place_scratch(GroupParams& p, float* start) {
  int64_t used = 0;
  const auto take = [&](int64_t floats) {
    const int64_t at = std::exchange(used, used + ceil_div(floats, 4) * 4);
    return start ? start + at : nullptr;
  };
  const int64_t samples = p.samples, channels = samples * p.channels;
  p.counters = reinterpret_cast<uint32_t*>(take(samples * p.sample_units.value));
  p.partials = take(channels * p.segments.value * (p.grad_out ? 4 : 2));
  if (!p.grad_out) return used;
  p.means = take(2 * channels / p.group_channels.value);
  p.sums.pitch = round_up(p.channels, kFinalizeColumns);
  for (float*& sum : p.sums.sums) sum = take(samples * p.sums.pitch);
  return used;
}

}  // namespace fusednorm
