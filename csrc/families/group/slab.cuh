// One thread's share of a slab (see group.h): how the slab reaches shared memory and leaves it, and
// how its channels and groups are summed.
//
// A thread has three roles. It copies whichever vectors make the block's accesses to global memory
// coalesce. It computes on a *column*, which is one channel, or with the channels last one vector
// of channels: threadIdx.y picks the column, and threadIdx.x runs along its positions. And thread
// number i *serves* the slab's channel number i: it works out that channel's coefficients, and
// leaves them in a table in shared memory for the threads of the column.
#pragma once

#include "device/reduce.cuh"
#include "families/group/stages.cuh"

namespace fusednorm {

template <class P, bool kChannelsLast>
class Slab {
 public:
  static constexpr int N = P::kSize;
  static constexpr int kChannels = kChannelsLast ? N : 1;  // How many channels a column has.
  static constexpr int kPositions = N / kChannels;         // How many positions a vector has.
  static constexpr bool kHasLoopForRectifiers = false;

  uint32_t sample;
  uint32_t served;  // The served channel, numbered within the sample.
  bool serves;      // Threads beyond the slab's channels serve none.
  int positions;    // How many positions this block of the cluster holds.

  FUSEDNORM_DEVICE explicit Slab(const GroupParams& p) : p_(p), layout_(p.slab) {
    sample = layout_.per_sample.quotient(blockIdx.x);
    const uint32_t first_channel =
        (blockIdx.x - sample * layout_.per_sample.value) * layout_.channels;
    served = first_channel + thread_in_block(), serves = thread_in_block() < layout_.channels;
    const uint32_t first = blockIdx.y * layout_.positions, left = p.positions - first;
    positions = left < layout_.positions ? left : layout_.positions;
    has_column_ = int(threadIdx.y) * kChannels < layout_.channels;
    column_channel_ = has_column_ ? threadIdx.y * kChannels : 0;
    first_position_ = has_column_ ? threadIdx.x * kPositions : positions;
    start_ =
        int64_t{sample} * p.channels * p.positions +
        (kChannelsLast ? first * p.channels + first_channel : first_channel * p.positions + first);
    copy_line_ = layout_.copy_lanes.quotient(thread_in_block());
    copy_along_ = (thread_in_block() - copy_line_ * layout_.copy_lanes.value) * N;
    // Threads that are left over start past the last line, and so copy nothing.
    if (copy_line_ >= layout_.copy_lines) copy_line_ = layout_.lines;
  }

  // Waits for the previous kernel, and starts the asynchronous copies of x and, in backward, of the
  // output's gradient. Every thread of the cluster must call this.
  template <bool kBackward>
  FUSEDNORM_DEVICE void fetch() const {
    if (gridDim.y > 1) arch::open_mbarriers(block_scratch().mbarriers, 2, thread_in_block() == 0);
    // A block that starts early has time for its addresses, and for the misses in the constant
    // cache that the arguments of each operand cost.
    arch::have_ready(address(p_.x, 0), copy_line_, copy_along_, layout_.pitch, layout_.admits_early,
                     p_.x.shared_offset, p_.weight.data, p_.weight.dtype, p_.bias.data,
                     p_.bias.dtype, p_.scale.data, p_.pre_bias.data, p_.options.biased_dtype,
                     p_.rounding.result, p_.grad_out.data, p_.out.data, p_.stats,
                     p_.coefficients_offset);
    arch::wait_for_previous_kernel();
    for_each_copy([&](uint32_t in_global, int in_shared) {
      const auto copy = [&](const Operand& from) {
        P::copy_async(reinterpret_cast<Bits*>(slot(from, in_shared)), address(from, in_global),
                      from.dtype);
      };
      copy(p_.x);
      if constexpr (kBackward) copy(p_.grad_out);
    });
    arch::end_copy_batch();
  }

  // Looks up the served channel's stages. Only a thread that serves may call this.
  FUSEDNORM_DEVICE ChannelStages look_up(bool modulates) const {
    const ChannelStages stages(p_, sample, served, modulates);
    // These are for `values_of`.
    shared<float>(p_.pre_bias.shared_offset)[thread_in_block()] = stages.pre_bias;
    shared<float>(p_.scale.shared_offset)[thread_in_block()] = stages.scale;
    shared<float>(p_.shift.shared_offset)[thread_in_block()] = stages.shift;
    return stages;
  }

  // Waits for the copies, and for what the serving threads have written. Every thread of the
  // cluster must call this.
  FUSEDNORM_DEVICE void settle() const {
    if (gridDim.y > 1) arch::wait_for_open_mbarriers();
    arch::wait_for_copies(0);
    arch::sync_block();
    if (layout_.admits_early) arch::admit_next_kernel();
    add_rounded_pre_bias(p_, *this);
  }

  // Returns the thread's share of the last pass, which sums nothing. With the channels last, that
  // is the vectors that it copied, so that its stores coalesce.
  FUSEDNORM_DEVICE Slab for_output() const {
    Slab share = *this;
    if constexpr (kChannelsLast)
      share.column_channel_ = copy_along_, share.first_position_ = copy_line_;
    return share;
  }

  // Stores a vector of the output. Where those stores would not coalesce, it waits in shared memory
  // for `flush`.
  FUSEDNORM_DEVICE void store(const Operand& to, int v, const Values<N>& values) const {
    if (stages_output()) return write(to, v, values);
    const uint32_t element =
        kChannelsLast ? v * p_.channels + column_channel_ : column_channel_ * p_.positions + v;
    store_vector(to, element, P::pack(values, to.dtype));
  }

  // Finishes the output. Every thread of the block must call this after its last `store`.
  FUSEDNORM_DEVICE void flush() const {
    arch::admit_next_kernel();
    if (!stages_output()) return;
    arch::sync_block();
    const Operand& out = p_.out;
    for_each_copy([&](uint32_t in_global, int in_shared) {
      store_vector(out, in_global, load_vector(slot(out, in_shared), out.dtype));
    });
  }

  // Returns the table's entry for a channel of the slab. The padding after each column's entries
  // puts those of adjacent columns in different banks.
  template <class Entry>
  FUSEDNORM_DEVICE Entry& entry(uint32_t channel) const {
    static_assert(sizeof(Entry) <= kGroupCoefficientBytes);
    const int padding = kChannelsLast ? channel / N * kVectorBytes : 0;
    return *shared<Entry>(p_.coefficients_offset + channel * kGroupCoefficientBytes + padding);
  }
  template <class Entry>
  FUSEDNORM_DEVICE Entry& served_entry() const {
    return entry<Entry>(thread_in_block());
  }
  // Returns the entry for the column's channel number k.
  template <class Entry>
  FUSEDNORM_DEVICE const Entry& column_entry(int k) const {
    const char* first = reinterpret_cast<const char*>(&entry<Entry>(column_channel_));
    return *reinterpret_cast<const Entry*>(first + k * kGroupCoefficientBytes);
  }

  // The served channel's group, numbered across all samples.
  FUSEDNORM_DEVICE int64_t group() const {
    return int64_t{sample} * p_.options.groups + p_.group_channels.quotient(served);
  }

  // Calls visit(v) for each of the thread's vectors, where v is the vector's first position. Unlike
  // a GroupTile's, the loop is never unrolled, which keeps the kernels small.
  template <int kUnroll = 1, class Visit>
  FUSEDNORM_DEVICE void for_each_vector(Visit visit) const {
#pragma unroll 1
    for (int v = first_position_; v < positions; v += blockDim.x * kPositions) visit(v);
  }

  // Elements past the end of a channel read as zero.
  FUSEDNORM_DEVICE Values<N> read(const Operand& from, int v) const {
    const char* source = column_slot(from, v);
    if (!is_ragged()) return P::unpack(load_vector(source, from.dtype), from.dtype);
    uint32_t words[4] = {};
    for_each_piece(from, v, [&](auto bytes, int at) {
      const Bits piece = load_bytes<decltype(bytes)::value>(source + at);
      words[at / 4] |= piece.x << at % 4 * 8;
      if constexpr (decltype(bytes)::value == 8) words[at / 4 + 1] = piece.y;
    });
    return P::unpack({words[0], words[1], words[2], words[3]}, from.dtype);
  }

  // Replaces a vector in shared memory.
  FUSEDNORM_DEVICE void write(const Operand& to, int v, const Values<N>& values) const {
    char* target = column_slot(to, v);
    const Bits bits = P::pack(values, to.dtype);
    if (!is_ragged()) {
      return P::with_bytes(to.dtype,
                           [&](auto bytes) { store_bytes<decltype(bytes)::value>(target, bits); });
    }
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    for_each_piece(to, v, [&](auto bytes, int at) {
      const Bits piece{words[at / 4] >> at % 4 * 8, words[at / 4 | 1], 0, 0};
      store_bytes<decltype(bytes)::value>(target + at, piece);
    });
  }

  // Zeroes the elements that lie past the end of the channel, so that they add nothing to a sum.
  FUSEDNORM_DEVICE Values<N> masked(int v, const Values<N>& values) const {
    if (kChannelsLast || v + N <= positions) return values;
    return tabulate<N>([&](int i) { return v + i < positions ? values[i] : 0.f; });
  }

  // Returns the vector in which each element is the value of pre_bias, scale or shift for that
  // element's channel.
  FUSEDNORM_DEVICE Values<N> values_of(const Operand& operand) const {
    const float* own = shared<float>(operand.shared_offset) + column_channel_;
    return tabulate<N>([&](int i) { return own[i % kChannels]; });
  }

  // Sums each channel's pair over the warp, and leaves that as the warp's *share* of sum number
  // `which`, 0 or 1. Every thread of the block must call this.
  FUSEDNORM_DEVICE void share(int which, const float2 (&sums)[kChannels]) const {
    const float2 sum = sum_over_lanes<kChannels>(fold_channels(sums), blockDim.x);
    const int lane = threadIdx.x % kWarpSize;
    if (has_column_ && lane < kChannels)
      shares_of(which, column_channel_ + lane)[threadIdx.x / kWarpSize] = sum;
  }

  // Returns the sum of the served channel's shares in this block. It must follow `sum_over_group`.
  FUSEDNORM_DEVICE float2 sum_over_channel(int which) const {
    const float2* shares = shares_of(which, thread_in_block());
    float2 sum = shares[0];
#pragma unroll 1
    for (uint32_t warp = 1; warp < layout_.column_warps.value; ++warp) sum = sum + shares[warp];
    return sum;
  }

  // Adds up the shares of sum 0 over each group and over the cluster, each multiplied by
  // factor(its channel in the slab). A serving thread receives its group's total, which has the
  // same bits in every block. Every thread of the cluster must call this, with `round` counting the
  // calls, and the block must synchronise between one call and the next `share`.
  template <class Factor>
  FUSEDNORM_DEVICE float2 sum_over_group(int round, Factor factor) const {
    // Rounds alternate between two buffers, for the reason that RowReducer gives.
    const int count = layout_.groups * gridDim.y;
    float2* totals = shared<float2>(layout_.totals_offset) + (round & 1) * count;
    arch::MBarrier* mbarrier = block_scratch().mbarriers + (round & 1);
    arch::sync_block();

    // A team of adjacent lanes sums each group. Warps that have no team skip this.
    const int team_lanes = 1 << layout_.team_bits;
    if (warp_in_block() * kWarpSize < layout_.groups * team_lanes) {
      const int team = thread_in_block() >> layout_.team_bits;
      const int lane = thread_in_block() & (team_lanes - 1);
      const int group_shares = p_.group_channels.value * layout_.column_warps.value;
      const int end = team < layout_.groups ? (team + 1) * group_shares : 0;
      float2 sum{0.f, 0.f};
#pragma unroll 1
      for (int i = team * group_shares + lane; i < end; i += team_lanes) {
        const float2 own = shares_of(0, 0)[i];
        const float times = factor(layout_.column_warps.quotient(i));
        sum = {fmaf(own.x, times, sum.x), fmaf(own.y, times, sum.y)};
      }
      sum = sum_over_lanes<1>(sum, team_lanes);
      float2* total = totals + team * gridDim.y + blockIdx.y;
      if (gridDim.y == 1) {
        if (end > 0 && lane == 0) *total = sum;
      } else if (end > 0) {
#pragma unroll 1
        for (int rank = lane; rank < int(gridDim.y); rank += team_lanes)
          arch::store_to_block(total, mbarrier, rank, sum);
      }
    }

    totals += p_.group_channels.quotient(thread_in_block()) * gridDim.y;
    if (gridDim.y == 1) {
      arch::sync_block();
      return serves ? totals[0] : float2{};
    }
    if (!serves) return {};
    if (thread_in_block() == 0) arch::expect_bytes(mbarrier, count * sizeof(float2));
    arch::wait_for_phase(mbarrier, round >> 1 & 1);
    float2 total = totals[0] + totals[1];
#pragma unroll
    for (int rank = 2; rank < kMaxCluster; ++rank) {
      if (rank < int(gridDim.y)) total = total + totals[rank];
    }
    return total;
  }

 private:
  template <class T>
  static FUSEDNORM_DEVICE T* shared(int offset) {
    return reinterpret_cast<T*>(arch::shared_memory() + offset);
  }

  FUSEDNORM_DEVICE bool is_ragged() const { return !kChannelsLast && layout_.is_ragged; }

  FUSEDNORM_DEVICE bool stages_output() const { return !kChannelsLast && layout_.stages_output; }

  // Calls visit(offset in global memory, offset in shared memory), both in elements, for each
  // vector that the thread copies.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_copy(Visit visit) const {
    if constexpr (kChannelsLast) {
#pragma unroll 1
      for (int line = copy_line_; line < positions; line += layout_.copy_lines)
        visit(line * p_.channels + copy_along_, line * layout_.pitch + copy_along_);
    } else {
      const int length = is_ragged() ? layout_.channels * positions : positions;
#pragma unroll 1
      for (int line = copy_line_; line < layout_.lines; line += layout_.copy_lines) {
#pragma unroll 1
        for (int along = copy_along_; along < length; along += layout_.copy_lanes.value * N)
          visit(line * p_.positions + along, line * layout_.pitch + along);
      }
    }
  }

  // A ragged channel may start anywhere, so its vectors move in pieces of 8 bytes, or else of 2.
  // This calls visit(the size as a constant, offset in the vector) for those inside the channel.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_piece(const Operand& operand, int v, Visit visit) const {
    const int left = positions - v;
    const int inside = (left < N ? left : N) * P::element_bytes(operand.dtype);
    const auto in_pieces = [&](auto bytes, int end) {
#pragma unroll
      for (int at = 0; at < kVectorBytes; at += decltype(bytes)::value) {
        if (at < end) visit(bytes, at);
      }
    };
    if (N > 4 && positions % 4 == 0) return in_pieces(std::integral_constant<int, 8>(), inside);
    if (N > 4 && left >= N) return in_pieces(std::integral_constant<int, 2>(), kVectorBytes);
    in_pieces(std::integral_constant<int, 2>(), inside);
  }

  // Sums over every `kStride`th lane of each aligned run of `lanes` lanes, or of the whole warp.
  // For the sake of latency, it takes every step and discards some, where `reduce_lanes` would
  // branch.
  template <int kStride>
  static FUSEDNORM_DEVICE float2 sum_over_lanes(float2 sum, int lanes) {
    if (lanes <= kStride) return sum;
#pragma unroll
    for (int mask = kStride; mask < kWarpSize; mask *= 2) {
      const float2 other = arch::shuffle_xor(sum, mask);
      if (mask < lanes) sum = sum + other;
    }
    return sum;
  }

  // Sums each of K pairs over K adjacent lanes, and leaves pair number k in lane number k. In each
  // step a lane keeps half of its pairs, and hands the other half to its partner.
  template <int K>
  static FUSEDNORM_DEVICE float2 fold_channels(const float2 (&sums)[K]) {
    if constexpr (K == 1) {
      return sums[0];
    } else {
      const bool upper = threadIdx.x & K / 2;
      float2 kept[K / 2];
#pragma unroll
      for (int k = 0; k < K / 2; ++k) {
        const float2 low = sums[k], high = sums[k + K / 2];
        kept[k] = (upper ? high : low) + arch::shuffle_xor(upper ? low : high, K / 2);
      }
      return fold_channels(kept);
    }
  }

  FUSEDNORM_DEVICE float2* shares_of(int which, int channel) const {
    return shared<float2>(kBlockScratchBytes) +
           (which * layout_.channels + channel) * layout_.column_warps.value;
  }

  static FUSEDNORM_DEVICE Bits load_vector(const char* source, DType dtype) {
    return P::with_bytes(dtype,
                         [&](auto bytes) { return load_bytes<decltype(bytes)::value>(source); });
  }

  // The output should stay in L2 for the next layer. But in the mixed format the compiler splits a
  // plain store to share a part of it between the dtypes, and it cannot split one with a hint.
  FUSEDNORM_DEVICE void store_vector(const Operand& to, uint32_t element, Bits bits) const {
    P::template store<P::kStorage == kMixed>(address(to, element), bits, to.dtype);
  }

  FUSEDNORM_DEVICE char* slot(const Operand& operand, int element) const {
    return shared<char>(operand.shared_offset + element * P::element_bytes(operand.dtype));
  }

  FUSEDNORM_DEVICE char* column_slot(const Operand& operand, int position) const {
    return slot(operand, kChannelsLast ? position * layout_.pitch + column_channel_
                                       : column_channel_ * layout_.pitch + position);
  }

  FUSEDNORM_DEVICE char* address(const Operand& operand, uint32_t element) const {
    const int bytes = P::element_bytes(operand.dtype);
    return operand.data + start_ * bytes + uint64_t{element} * bytes;
  }

  const GroupParams& p_;
  const SlabLayout& layout_;
  bool has_column_;             // The block may have more threads than its columns need.
  int column_channel_;          // The column's first channel, numbered within the slab.
  int copy_line_, copy_along_;  // Where the first vector that the thread copies lies.
  int first_position_;          // Where the thread's first vector lies in its column.
  int64_t start_;               // The block's first element, numbered within the tensor.
};

}  // namespace fusednorm
