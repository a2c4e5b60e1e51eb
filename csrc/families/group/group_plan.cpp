#include <algorithm>
#include <cstdlib>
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
  if (!moves_in_vectors(p, vector_size(problem.format)) &&
      moves_in_vectors(p, vector_size(kMixed))) {
    problem.format = kMixed;
  }
  const int count =
      moves_in_vectors(p, vector_size(problem.format)) ? vector_size(problem.format) : 1;
  problem.access = (count == 1 ? kUnaligned : 0u) | (p.channels_last ? kChannelsLast : 0u);

  // Lanes lie along memory. With the channels last, eight of them cover a line.
  const int vectors = group_vectors(count);
  const int lanes =
      p.channels_last ? std::min(power_of_two_above(p.channels / count), count == 1 ? kWarpSize : 8)
                      : power_of_two_above(
                            std::min<int64_t>(ceil_div(p.positions, count * vectors), kWarpSize));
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
  // Each step trails the one before by about the blocks that are resident, and so seldom waits.
  const char* tune = std::getenv("FUSEDNORM_SLACK");
  const int slack = device.multiprocessors * (tune ? std::atoi(tune) : 8) / (p.grad_out ? 12 : 8);
  p.head = std::min(tiles, unit_tiles + slack);
  p.lead = p.merges + slack;

  Plan plan{problem.format, variant_with(problem, 0), {vectors, lanes, rows}};
  plan.blocks = 2 * p.tiles + p.lead;
  plan.shared.bytes =
      kBlockScratchBytes + (1 + kGroupThreads / kWarpSize) * std::max(lanes * count, 2) * kPair;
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
