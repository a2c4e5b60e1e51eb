// One thread's share of a tile of the two-visit kernels: where its vectors lie, how they reach
// shared memory, and how they are summed. threadIdx.x runs along memory. In a contiguous input that
// is along the positions, and threadIdx.y picks a segment. With the channels last it is along the
// channels, and threadIdx.y picks a position.
#pragma once

#include "device/reduce.cuh"
#include "families/group/stages.cuh"

namespace fusednorm {

template <class P, bool kChannelsLast>
class GroupTile {
 public:
  static constexpr int N = P::kSize;
  // How many channels a vector spans. All of a thread's vectors span the same ones.
  static constexpr int kChannels = kChannelsLast ? N : 1;
  static constexpr bool kHasLoopForRectifiers = true;

  uint32_t unit, sample, channel, segment;
  uint32_t served;  // The channel whose coefficients the thread looks up: see `spread`.

  FUSEDNORM_DEVICE GroupTile(const GroupParams& p, uint32_t tile) : p_(p) {
    unit = p.unit_tiles.quotient(tile), sample = p.sample_units.quotient(unit);
    tile -= unit * p.unit_tiles.value;
    if constexpr (kChannelsLast) {
      segment = p.channel_tiles.quotient(tile);
      channel = ((tile - segment * p.channel_tiles.value) * blockDim.x + threadIdx.x) * N;
    } else {
      const uint32_t index = tile * blockDim.y + threadIdx.y;
      channel = p.segments.quotient(index), segment = index - channel * p.segments.value;
    }
    served = channel;
    if constexpr (kChannelsLast)
      served += (thread_in_block() & (blockDim.x * N - 1)) - threadIdx.x * N;
    const uint32_t unit_start = (unit - sample * p.sample_units.value) * p.unit_channels;
    exists_ = channel < p.unit_channels;
    channel = unit_start + (exists_ ? channel : 0);
    served = unit_start + (served < p.unit_channels ? served : 0);
    const uint32_t first =
        segment * p.segment_positions + (kChannelsLast ? threadIdx.y : threadIdx.x * N);
    const uint32_t step = kChannelsLast ? blockDim.y : blockDim.x * N;
    const int left =
        exists_ && first < p.positions ? (p.positions - first + step - 1) >> (__ffs(step) - 1) : 0;
    vectors_ = left < p.vectors ? left : p.vectors;
    slots_ = arch::shared_memory() + p.slots_offset + thread_in_block() * kSlotBytes;
    start_ = kChannelsLast ? (int64_t{sample} * p.positions + first) * p.channels + channel
                           : (int64_t{sample} * p.channels + channel) * p.positions + first;
    step_ = kChannelsLast ? int64_t{step} * p.channels : step;
  }

  // Calls visit(v) for each of the thread's vectors. The loop is unrolled by hand, because the
  // compiler may test for the end after every vector, and their loads then no longer overlap.
  template <int kUnroll = N == 1 ? 4 : 2, class Visit>
  FUSEDNORM_DEVICE void for_each_vector(Visit visit) const {
    int v = 0;
#pragma unroll 1
    for (; kUnroll > 1 && v + kUnroll <= vectors_; v += kUnroll) {
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) visit(v + i);
    }
#pragma unroll 1
    for (; v < vectors_; ++v) visit(v);
  }

  // Starts the asynchronous copies of x and, in backward, of the output's gradient. A thread reads
  // only what it has copied itself, so no barrier is needed.
  template <bool kBackward, bool kLast>
  FUSEDNORM_DEVICE void fetch() const {
    for_each_vector<N == 1 ? 8 : 4>([&](int v) {
      copy<kLast>(p_.x, v);
      if constexpr (kBackward) copy<kLast>(p_.grad_out, v);
    });
    arch::end_copy_batch();
  }

  FUSEDNORM_DEVICE Values<N> read(const Operand& from, int v) const {
    return P::unpack(load_bytes<kSlotBytes>(slot(from, v)), from.dtype);
  }

  // Replaces a vector in shared memory.
  FUSEDNORM_DEVICE void write(const Operand& to, int v, const Values<N>& values) const {
    store_bytes<kSlotBytes>(slot(to, v), P::pack(values, to.dtype));
  }

  // Waits for the copies, after which the tile holds what is to be normalised.
  FUSEDNORM_DEVICE void settle() const {
    arch::wait_for_copies(0);
    add_rounded_pre_bias(p_, *this);
  }

  FUSEDNORM_DEVICE void store(const Operand& to, int v, const Values<N>& values) const {
    P::template store<true>(address(to, v), P::pack(values, to.dtype), to.dtype);
  }

  // Returns the vector in which each element is the operand's value for that element's channel.
  FUSEDNORM_DEVICE Values<N> values_of(const Operand& operand) const {
    const auto own = tabulate<kChannels>(
        [&](int k) { return ChannelValue(operand, sample, channel + k).or_else(0.f); });
    return tabulate<N>([&](int i) { return own[i % kChannels]; });
  }

  // Returns the entry of the served channel's group in a table of pairs that is [sample][group].
  FUSEDNORM_DEVICE float2 of_group(const float* table) const {
    const int64_t index = int64_t{sample} * p_.options.groups + p_.group_channels.quotient(served);
    return arch::as_global(reinterpret_cast<const float2*>(table))[index];
  }

  // Looking up the coefficients of all its channels would take a thread long. So each thread looks
  // up those of one *served* channel, and this exchanges them through shared memory. Every thread
  // of the block must call this, at most once.
  template <class Coefficients>
  FUSEDNORM_DEVICE void spread(const Coefficients& found, Coefficients (&own)[kChannels]) const {
    static_assert(sizeof(Coefficients) <= kGroupCoefficientBytes);
    if constexpr (kChannelsLast) {
      const int count = blockDim.x * N, t = thread_in_block();
      auto* table = reinterpret_cast<Coefficients*>(arch::shared_memory() + p_.coefficients_offset);
      if (t < count) table[t % N * blockDim.x + t / N] = found;
      arch::sync_block();
#pragma unroll
      for (int k = 0; k < N; ++k) own[k] = table[k * blockDim.x + threadIdx.x];
    } else {
      own[0] = found;
    }
  }

  // Sums each channel's pair over the segment. Every thread of the block must call this.
  FUSEDNORM_DEVICE void sum_over_segment(float2 (&sums)[kChannels]) const {
    if constexpr (kChannelsLast) {
      sum_over_channels(sums, [](float2 total) { return total; });
    } else {
      sums[0] = reduce_lanes(sums[0], blockDim.x, Sum{});
    }
  }

  // One thread of the segment stores partial(k) for its channel number k.
  template <class Partial, class Make>
  FUSEDNORM_DEVICE void store_partials(Make partial) const {
    Partial* all = arch::as_global(reinterpret_cast<Partial*>(p_.partials));
#pragma unroll
    for (int k = 0; k < kChannels; ++k) {
      if (!exists_ || (kChannelsLast ? threadIdx.y : threadIdx.x) != unsigned(k)) continue;
      all[(int64_t{sample} * p_.channels + channel + k) * p_.segments.value + segment] = partial(k);
    }
  }

 private:
  static constexpr int kSlotBytes = group_slot_bytes(N);

  FUSEDNORM_DEVICE char* slot(const Operand& operand, int v) const {
    return slots_ + operand.shared_offset + v * threads_in_block() * kSlotBytes;
  }

  template <bool kLast>
  FUSEDNORM_DEVICE void copy(const Operand& from, int v) const {
    if constexpr (N == 1) {  // No asynchronous copy is as narrow as a 16-bit element.
      store_bytes<kSlotBytes>(slot(from, v), P::template load<kLast>(address(from, v), from.dtype));
    } else {
      P::template copy_async<kLast>(reinterpret_cast<Bits*>(slot(from, v)), address(from, v),
                                    from.dtype);
    }
  }

  FUSEDNORM_DEVICE char* address(const Operand& operand, int v) const {
    return operand.data + (start_ + v * step_) * P::element_bytes(operand.dtype);
  }

  const GroupParams& p_;
  bool exists_;
  int vectors_;  // How many of the thread's vectors lie inside the input.
  char* slots_;
  int64_t start_, step_;
};

FUSEDNORM_DEVICE uint32_t positions_in(const GroupParams& p, uint32_t segment) {
  return segment + 1 < p.segments.value ? p.segment_positions
                                        : p.positions - segment * p.segment_positions;
}

}  // namespace fusednorm
