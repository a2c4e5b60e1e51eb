// A strip whose rows do not move in whole vectors, as in a 7 x 7 image. The slots hold vectors all
// the same: the warp fills and empties them together, in smaller pieces, with adjacent lanes on
// adjacent pieces. So each warp has one stretch of the channels. Rows past the end are zeros.
#pragma once

#include "access/strip.cuh"

namespace fusednorm {

// The pieces that a lane moves for one place along the rows.
struct Trail {
  char *memory, *slots;  // The first is null past the last row.
  int64_t memory_step;
  int slot_step, pieces;

  template <class W>
  FUSEDNORM_DEVICE W* next_place() {
    W* place = arch::as_global(reinterpret_cast<W*>(memory));
    return memory = arch::opaque_global(memory + memory_step), place;
  }
  template <class W>
  FUSEDNORM_DEVICE W* next_slot() {
    return reinterpret_cast<W*>((slots += slot_step) - slot_step);
  }
};

template <class A>
class UnalignedStrip : public Strip<A> {
  using P = typename A::Pack;
  using Strip<A>::p_;
  using Strip<A>::first_row_;

 public:
  using Strip<A>::Strip, A::N;

  FUSEDNORM_DEVICE bool has_row(int i) const { return first_row_ + i < p_.shape.rows; }
  FUSEDNORM_DEVICE char* stats(int i) const {
    return p_.stats.row(p_.shape.locate(has_row(i) ? first_row_ + i : 0));
  }

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_channel(Visit visit) const {
    const int step = kWarpSize >> lane_bits(), end = first_channel() + channels();
    int channel = first_channel() + (lane_in_warp() >> lane_bits());
#pragma unroll 2
    for (int v = 0; channel < end; ++v, channel += step) {
      visit(Coordinate{v, channel, p_.shape.width - channel});
    }
  }

  template <int kRegisters>
  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    arch::sync_warp();  // The slots' last readers are done.
    for_each_trail(operand, operand.shared_offset, [&](Trail trail, auto word) {
      using W = decltype(word);
      if (!trail.memory) {
#pragma unroll 1
        for (int i = 0; i < trail.pieces; ++i) *trail.next_slot<W>() = W{};
      } else if constexpr (sizeof(W) > 2) {
#pragma unroll 4
        for (int i = 0; i < trail.pieces; ++i)
          arch::copy_async<W>(trail.next_slot<W>(), trail.next_place<W>());
      } else {
        load_halves<kRegisters>(trail);
      }
    });
  }

  FUSEDNORM_DEVICE void settle() const { arch::sync_warp(); }

  // The result waits in x's slot.
  FUSEDNORM_DEVICE void write(const Cursor& to, const Coordinate& at,
                              const Values<N>& values) const {
    *this->slot(p_.x, at) = P::pack(values, to.operand.dtype);
  }

  FUSEDNORM_DEVICE void finish_result(const Cursor& to) const {
    arch::sync_warp();
    for_each_trail(to.operand, p_.x.shared_offset, [&](Trail trail, auto word) {
      using W = decltype(word);
      const int pieces = trail.memory ? trail.pieces : 0;
#pragma unroll 8
      for (int i = 0; i < pieces; ++i) *trail.next_place<W>() = *trail.next_slot<W>();
    });
  }

 private:
  static FUSEDNORM_DEVICE int lane_bits() { return __ffs(blockDim.x) - 1; }
  FUSEDNORM_DEVICE int warp_channels() const { return p_.tile.vectors * kWarpSize >> lane_bits(); }
  FUSEDNORM_DEVICE int first_channel() const {
    return ChannelRange(p_).first + warp_in_block() * warp_channels();
  }
  FUSEDNORM_DEVICE int channels() const {
    const int left = p_.shape.width - first_channel();
    return left < warp_channels() ? left : warp_channels();
  }

  // Calls move(trail, a word of the pieces' size).
  template <class Move>
  FUSEDNORM_DEVICE void for_each_trail(const Operand& operand, int slot, Move move) const {
    const int rows = blockDim.x * N, size = P::element_bytes(operand.dtype);
    const int bytes = p_.piece_rows * size, along = lane_in_warp() * p_.piece_rows;
    // A warp that is longer than the tile's rows takes several channels at once.
    const int first = along >> (__ffs(rows) - 1);
    const int step_bits =
        rows < kWarpSize * p_.piece_rows ? __ffs(kWarpSize * p_.piece_rows) - __ffs(rows) : 0;

    char* slots = this->slots_ + slot - lane_in_warp() * kVectorBytes;
#pragma unroll 1
    for (unsigned at = along & (rows - 1); at < 1u * rows; at += kWarpSize * p_.piece_rows) {
      const uint32_t row = first_row_ - threadIdx.x * N + at;
      const Trail trail{row < p_.shape.rows ? operand.row(p_.shape.locate(row)) +
                                                  (first_channel() + first) * operand.column_stride
                                            : nullptr,
                        slots + (first * blockDim.x + at / N) * kVectorBytes + at % N * size,
                        operand.column_stride * (1 << step_bits),
                        static_cast<int>(blockDim.x * kVectorBytes) << step_bits,
                        (channels() - first + (1 << step_bits) - 1) >> step_bits};
      bytes == 8   ? move(trail, uint2{})
      : bytes == 4 ? move(trail, uint32_t{})
                   : move(trail, uint16_t{});
    }
  }

  // No asynchronous copy is this narrow, so registers keep many loads in flight.
  template <int kBatch>
  static FUSEDNORM_DEVICE void load_halves(Trail trail) {
    const auto move = [&](int count) {
      uint32_t halves[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint16_t* place = trail.next_place<uint16_t>();
        halves[i] = i < count ? *place : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        uint16_t* slot = trail.next_slot<uint16_t>();
        if (i < count) *slot = halves[i];
      }
    };
#pragma unroll 1
    for (; trail.pieces >= kBatch; trail.pieces -= kBatch) move(kBatch);
    if constexpr (kBatch > 24) {
      load_halves<kBatch / 2>(trail);
    } else if (trail.pieces > 0) {
      move(trail.pieces);
    }
  }
};

}  // namespace fusednorm
