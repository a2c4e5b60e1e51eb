// How the column kernels reach memory. Their normalised dimension, the *channels*, is not the
// contiguous one, so a vector holds one channel of N adjacent rows. Blocks are (lanes along the
// rows, threads per row).
#pragma once

#include "device/slots.cuh"

namespace fusednorm {

// The channels that the calling block of a cluster takes.
struct ChannelRange {
  int first, end;

  FUSEDNORM_DEVICE explicit ChannelRange(const KernelParams& p)
      : first(blockIdx.y * p.tile.vectors * blockDim.y), end(first + p.tile.vectors * blockDim.y) {
    if (end > p.shape.width) end = p.shape.width;
  }
};

// One thread's share of a tile: N rows, and every blockDim.y-th channel of them.
template <class A>
class Strip : public A {
  using P = typename A::Pack;

 public:
  using A::N;
  using Vector = typename P::Vector;
  static constexpr bool kMayHaveCohorts = false;

  FUSEDNORM_DEVICE Strip(const KernelParams& p, uint32_t tile, int buffer)
      : p_(p),
        first_row_((tile * blockDim.x + threadIdx.x) * N),
        index_(p.shape.locate(exists() ? first_row_ : 0)),
        slots_(first_slot(p, lane_in_warp()) + buffer * p.shared.buffer_bytes) {}

  FUSEDNORM_DEVICE bool exists() const { return first_row_ < p_.shape.rows; }
  FUSEDNORM_DEVICE char* stats(int row) const {
    return p_.stats.row(index_) + row * p_.stats.row_strides[kRowDims - 1];
  }

  FUSEDNORM_DEVICE bool has_row(int) const { return exists(); }

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_channel(Visit visit) const {
    const ChannelRange range(p_);
    const int end = exists() ? range.end : 0;
#pragma unroll 2
    for (int v = 0, channel = range.first + threadIdx.y; channel < end;
         ++v, channel += blockDim.y) {
      visit(Coordinate{v, channel, end - channel});
    }
  }

  // Works out an address, so call this before a loop over the channels, and not in it.
  FUSEDNORM_DEVICE Cursor cursor(const Operand& operand) const {
    return {operand, arch::opaque_global(operand.row(index_))};
  }

  // `kRegisters` says how many registers an unaligned strip may use for loads that cannot be
  // asynchronous.
  template <int kRegisters>
  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    const Cursor from = cursor(operand);
    for_each_channel([&](const Coordinate& at) {
      P::copy_async(slot(operand, at), address(from, at), operand.dtype);
    });
  }

  // Every lane of the warp must call these: `settle` once the copies have landed, and
  // `finish_result` after the last write.
  FUSEDNORM_DEVICE void settle() const {}
  FUSEDNORM_DEVICE void finish_result(const Cursor&) const {}

  FUSEDNORM_DEVICE Vector read(const Operand& operand, const Coordinate& at) const {
    return P::unpack(*slot(operand, at), operand.dtype);
  }

  FUSEDNORM_DEVICE void write(const Cursor& to, const Coordinate& at,
                              const Values<N>& values) const {
    P::store(address(to, at), P::pack(values, to.operand.dtype), to.operand.dtype);
  }

  // A parameter, which has one value for the channel.
  static FUSEDNORM_DEVICE Vector load(const Cursor& from, const Coordinate& at) {
    return splat<N>(load_element(from.operand, from.start, at.column));
  }

 protected:
  static FUSEDNORM_DEVICE char* address(const Cursor& cursor, const Coordinate& at) {
    return cursor.start + static_cast<unsigned>(at.column) * cursor.operand.column_stride;
  }
  FUSEDNORM_DEVICE Bits* slot(const Operand& operand, const Coordinate& at) const {
    return reinterpret_cast<Bits*>(slots_ + operand.shared_offset) + at.vector * kWarpSize;
  }

  const KernelParams& p_;
  uint32_t first_row_;
  RowIndex index_;
  char* slots_;
};

}  // namespace fusednorm
