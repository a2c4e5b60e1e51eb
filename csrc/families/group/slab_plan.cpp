// Plans a call of the one-visit group kernels: it chooses a slab and the threads that share it, and
// lays out shared memory.
//
// A sample's bits must not depend on its batch, so the same choice serves a batch of two, which
// wants many small blocks, and a large one, which wants long loops. The thresholds are compromises
// between the two, from sweeps over the shapes of UNets and ResNets on an H200. Sizes are counted
// in vectors of x.
#include <algorithm>
#include <stdexcept>

#include "families/group/group.h"

namespace fusednorm {
namespace {

constexpr int kLeastThreads = 128;  // Smaller blocks are allowed, but are slower.
constexpr int64_t kLargestRaggedSlab = 6144;

struct SlabChoice {
  int groups;   // How many groups a slab has.
  int lanes;    // How many threads of a block share a column: it is a power of two.
  int cluster;  // How many blocks share the slab.
};

// Returns the number of bytes that a block needs.
int lay_out_shared_memory(GroupParams& p, int columns, int elements, int cluster) {
  SlabLayout& slab = p.slab;
  int used = kBlockScratchBytes;
  const auto take = [&](int bytes, int alignment = kVectorBytes) {
    const int at = round_up(used, alignment);
    used = at + bytes;
    return at;
  };
  take((p.grad_out ? 2 : 1) * slab.channels * slab.column_warps.value * kPairBytes);
  slab.totals_offset = take(2 * slab.groups * cluster * kPairBytes);
  p.coefficients_offset =
      take(slab.channels * kGroupCoefficientBytes + (p.channels_last ? columns * kVectorBytes : 0));
  for (Operand* operand : {&p.pre_bias, &p.scale, &p.shift})
    operand->shared_offset = take(slab.channels * sizeof(float));
  const auto hold = [&](const Operand& operand) {
    return operand ? take(elements * size_of(operand.dtype), 128) : 0;
  };
  p.x.shared_offset = hold(p.x), p.grad_out.shared_offset = hold(p.grad_out);
  // Each thread overwrites its own elements of x with the output, if those have the same size.
  const bool overwrites = size_of(p.out.dtype) == size_of(p.x.dtype);
  p.out.shared_offset = overwrites || !slab.stages_output ? p.x.shared_offset : hold(p.out);
  return used;
}

// Fills in the slab's layout, and returns the plan but for its grid.
Plan lay_out(GroupParams& p, Format format, const SlabChoice& choice) {
  const int count = vector_size(format), lanes = choice.lanes;
  const int vector_positions = p.channels_last ? 1 : count;
  SlabLayout& slab = p.slab;
  slab.groups = choice.groups, slab.channels = choice.groups * p.group_channels.value;
  slab.per_sample = Divisor(p.options.groups / choice.groups);
  slab.inverse_group_size = 1 / (static_cast<double>(p.group_channels.value) * p.positions);
  slab.is_ragged = p.positions % vector_positions != 0;
  const int column_vectors = ceil_div(p.positions, choice.cluster * vector_positions);
  slab.positions = slab.is_ragged ? p.positions : column_vectors * vector_positions;

  // The pitch is padded so that the eight lanes of a 16-byte access meet no bank conflict.
  const int columns = slab.channels * vector_positions / count;
  const int threads = round_up(columns * lanes, kWarpSize);
  if (p.channels_last) {
    slab.lines = slab.positions, slab.copy_lanes = Divisor(columns);
    slab.pitch = (columns | 1) * count;
  } else if (slab.is_ragged) {
    slab.lines = 1, slab.copy_lanes = Divisor(threads);
    slab.pitch = p.positions;
  } else {
    slab.lines = slab.channels;
    slab.copy_lanes = Divisor(std::max(lanes, std::min(column_vectors, kWarpSize)));
    slab.pitch = count * (lanes < 8 ? round_up(column_vectors, lanes) | lanes : column_vectors);
  }

  slab.copy_lines = p.channels_last ? lanes : threads / slab.copy_lanes.value;
  const int vectors = ceil_div(column_vectors, lanes);
  slab.stages_output = !p.channels_last && (slab.is_ragged || lanes < 4);
  slab.column_warps = Divisor(ceil_div(lanes, kWarpSize));
  const int group_shares = p.group_channels.value * slab.column_warps.value;
  slab.team_bits = 0;
  while (1 << slab.team_bits < std::min(group_shares, kWarpSize) &&
         slab.groups << (slab.team_bits + 1) <= threads) {
    ++slab.team_bits;
  }

  Problem problem{p.grad_out ? Family::kGroupBackward : Family::kGroupForward, format};
  problem.access = kSlab | (p.channels_last ? kChannelsLast : 0u);
  Plan plan{kernel_with(problem, 0).value(), {vectors, lanes, threads / lanes, choice.cluster}};
  const int elements = (p.channels_last ? slab.positions : slab.channels) * slab.pitch;
  plan.shared.bytes = lay_out_shared_memory(p, columns, elements, choice.cluster);
  return plan;
}

// Returns the largest slab that is worth holding. Clusters of large blocks leave multiprocessors
// idle while they wait for room, so in large batches the two-visit kernels overtake them: sooner in
// backward, which holds two tensors, and in the contiguous format, where those kernels are fastest.
int64_t largest_slab(const GroupParams& p, int64_t sample_vectors) {
  if (!p.channels_last) return p.grad_out ? 4096 : 5120;
  // Small samples seldom fill the card, and then the two-visit kernels' waits cost more.
  if (sample_vectors <= 160 * 1024) return 20480;
  return p.grad_out ? 10240 : 16384;
}

// Returns the least number of groups from `least` on that makes a slab, or 0 if none does. A slab
// must divide the sample, be whole vectors, and have a thread for each channel.
int next_slab_groups(const GroupParams& p, int count, int least) {
  const int64_t size = p.group_channels.value;
  for (int groups = least; groups <= p.options.groups && groups * size <= kMostSlabThreads;
       ++groups) {
    const int64_t elements = groups * size * (p.channels_last ? 1 : p.positions);
    if (p.options.groups % groups == 0 && elements % count == 0) return groups;
  }
  return 0;
}

// Chooses how many threads share each of a block's columns.
int choose_lanes(int columns, int column_vectors, int least) {
  int lanes = least;
  // A thread's fixed work is that of several vectors, so it takes up to eleven of them.
  while (column_vectors > 11 * lanes && 2 * lanes * columns <= kMostSlabThreads) lanes *= 2;
  // A small block is quicker with more threads, if they all have two vectors or more.
  while (lanes * columns < kLeastThreads && column_vectors % (4 * lanes) == 0) lanes *= 2;
  return lanes;
}

// `count` is the number of elements in a vector.
std::optional<SlabChoice> choose_slab(const GroupParams& p, int count, const DeviceFacts& device) {
  const int size = p.group_channels.value;
  const auto slab_vectors = [&](int groups) {
    return int64_t{groups} * size * p.positions / count;
  };
  const int64_t sample_vectors = slab_vectors(p.options.groups);

  // With the channels last, a slab's lines should span two sectors, unless the sample's do not.
  const int line_groups = ceil_div(2 * kSectorBytes, size * size_of(p.x.dtype));
  int groups =
      next_slab_groups(p, count, p.channels_last ? std::min(line_groups, p.options.groups) : 1);
  if (groups == 0) return {};
  const bool is_ragged = !p.channels_last && p.positions % count != 0;
  if (slab_vectors(groups) > (is_ragged ? kLargestRaggedSlab : largest_slab(p, sample_vectors)))
    return {};

  // A sample is spread over about 128 blocks, if that leaves them a reasonable size.
  constexpr int64_t kSmallBlock = 640, kFullBlock = 1280;
  const int64_t block_vectors = std::clamp(sample_vectors / 128, kSmallBlock, kFullBlock);
  // Where the sample is large enough, forward gains a tenth from lines that are whole sectors.
  if (p.channels_last && !p.grad_out && block_vectors == kFullBlock &&
      groups * size * size_of(p.x.dtype) % kSectorBytes != 0 &&
      next_slab_groups(p, count, 2 * groups) == 2 * groups &&
      slab_vectors(2 * groups) <= largest_cluster(device) * kFullBlock) {
    groups *= 2;
  }
  // Two samples of eight slabs should run side by side, with a multiprocessor for each block. An
  // H200 has room for 17 clusters of six, but only for 15 of seven or eight.
  const int most_blocks = std::min(largest_cluster(device), p.options.groups / groups <= 8 ? 6 : 8);
  int cluster =
      is_ragged ? 1 : std::clamp<int64_t>(slab_vectors(groups) / block_vectors, 1, most_blocks);
  const int whole_column = p.channels_last ? p.positions : ceil_div(p.positions, count);
  const int column_vectors = ceil_div(whole_column, cluster);
  cluster = ceil_div(whole_column, column_vectors);  // No block may be left without positions.

  const int column_channels = p.channels_last ? count : 1;
  const int lanes = choose_lanes(groups * size / column_channels, column_vectors, column_channels);
  // A block that is still small takes more groups.
  const auto threads = [&](int groups) { return groups * size / column_channels * lanes; };
  while (threads(groups) <= kLeastThreads / 2) {
    const int more = next_slab_groups(p, count, groups + 1);
    if (more == 0 || threads(more) > 2 * kLeastThreads) break;
    groups = more;
  }
  return SlabChoice{groups, lanes, cluster};
}

}  // namespace

std::optional<Plan> plan_slabs(GroupParams& p, Format format, const DeviceFacts& device) {
  // The kernels number a sample's elements in 32 bits.
  if (int64_t{p.channels} * p.positions > kMaxRows) return {};
  const std::optional<SlabChoice> choice = choose_slab(p, vector_size(format), device);
  if (!choice) return {};
  Plan plan = lay_out(p, format, *choice);
  // Two blocks should fit on a multiprocessor, so that one computes while the other waits for
  // memory. But a ragged slab is better than moving single elements, even if it is alone there.
  if (plan.shared.bytes > device.shared_bytes / (p.slab.is_ragged ? 1 : 2)) return {};
  const int64_t slabs = int64_t{p.samples} * p.slab.per_sample.value;
  if (slabs > 1 << 29) throw std::invalid_argument("fusednorm: a group norm's limit is 2^29 tiles");
  plan.blocks = slabs;
  p.sums.slices = Divisor(choice->cluster);
  // Blocks that start early take whatever room there is, which spreads a larger grid unevenly.
  p.slab.admits_early = slabs * choice->cluster <= (p.grad_out ? 1 : 2) * device.multiprocessors;
  return plan;
}

}  // namespace fusednorm
