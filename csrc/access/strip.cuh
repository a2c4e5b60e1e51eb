// For a normalised dimension that is not the contiguous one, a vector holds one column of N
// adjacent rows. Blocks are (lanes along the rows, threads per row).
#pragma once

#include "device/slots.cuh"

namespace fusednorm {

// One thread's share of a tile: N rows, and every blockDim.y-th channel of them.
template <class P>
class Strip {
 public:
  using Pack = P;
  using Vector = typename P::Vector;
  static constexpr int N = P::kSize;
  static constexpr bool kIsOffset = false;

  FUSEDNORM_DEVICE Strip(const KernelParams& p, uint32_t tile, int stage)
      : p_(p),
        first_row_((tile * blockDim.x + threadIdx.x) * N),
        index_(p.shape.locate(exists() ? first_row_ : 0)),
        slots_(first_slot(p, lane_in_warp()) + stage * p.shared.stage_bytes) {}

  FUSEDNORM_DEVICE bool exists() const { return first_row_ < p_.shape.rows; }
  FUSEDNORM_DEVICE char* stats(int row) const {
    return p_.stats.row(index_) + row * p_.stats.row_strides[kRowDims - 1];
  }

  FUSEDNORM_DEVICE bool has(int) const { return exists(); }
  // Zeroes the rows that do not exist.
  FUSEDNORM_DEVICE Vector mask(const Vector& values) const { return values; }

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_channel(Visit visit) const {
    const int width = exists() ? p_.shape.width : 0;
#pragma unroll 2
    for (int v = 0, channel = threadIdx.y; channel < width; ++v, channel += blockDim.y) {
      visit(Coordinate{v, channel, width - channel});
    }
  }

  // To be made before a loop over the channels, not in it.
  FUSEDNORM_DEVICE Cursor cursor(const Operand& operand) const {
    return {operand, arch::keep_global(operand.row(index_))};
  }

  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    const Cursor from = cursor(operand);
    for_each_channel([&](const Coordinate& at) {
      P::copy_async(slot(operand, at), address(from, at), operand.dtype);
    });
  }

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
    return reinterpret_cast<Bits*>(slots_ + operand.slot) + at.vector * kWarpSize;
  }

  const KernelParams& p_;
  uint32_t first_row_;
  RowIndex index_;
  char* slots_;
};

// For rows that do not move in whole vectors, as in a 7 x 7 image. Elements move one at a time, so
// a thread's rows lie blockDim.x apart, and adjacent lanes touch adjacent elements. A row past the
// end reads as the last one.
template <class P>
class UnalignedStrip : public Strip<P> {
  using Element = fusednorm::Pack<P::kStorage, 1>;

 public:
  using Vector = typename P::Vector;
  static constexpr int N = P::kSize;
  struct Cursors {
    const Operand& operand;
    char* starts[N];
  };

  FUSEDNORM_DEVICE UnalignedStrip(const KernelParams& p, uint32_t tile, int stage)
      : Strip<P>(p, tile, stage) {
    this->first_row_ = tile * blockDim.x * N + threadIdx.x;
  }

  FUSEDNORM_DEVICE bool has(int i) const { return row(i) < this->p_.shape.rows; }
  FUSEDNORM_DEVICE char* stats(int i) const { return this->p_.stats.row(locate(i)); }

  FUSEDNORM_DEVICE Vector mask(const Vector& values) const {
    return tabulate<N>([&](int i) { return has(i) ? values[i] : 0.f; });
  }

  FUSEDNORM_DEVICE Cursors cursor(const Operand& operand) const {
    Cursors cursors{operand, {}};
#pragma unroll
    for (int i = 0; i < N; ++i) cursors.starts[i] = operand.row(locate(i));
    return cursors;
  }

  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    const Cursors from = cursor(operand);
    this->for_each_channel([&](const Coordinate& at) {
      const Vector values = tabulate<N>([&](int i) {
        const char* source = this->address({operand, from.starts[i]}, at);
        return Element::unpack(Element::load(source, operand.dtype), operand.dtype)[0];
      });
      *this->slot(operand, at) = P::pack(values, operand.dtype);
    });
  }

  FUSEDNORM_DEVICE void write(const Cursors& to, const Coordinate& at, const Vector& values) const {
    const DType dtype = to.operand.dtype;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      char* target = this->address({to.operand, to.starts[i]}, at);
      if (has(i)) Element::store(target, Element::pack({values[i]}, dtype), dtype);
    }
  }

 private:
  FUSEDNORM_DEVICE uint32_t row(int i) const { return this->first_row_ + i * blockDim.x; }
  FUSEDNORM_DEVICE RowIndex locate(int i) const {
    return this->p_.shape.locate(has(i) ? row(i) : this->p_.shape.rows - 1);
  }
};

}  // namespace fusednorm
