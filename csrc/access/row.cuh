// One thread's share of one row: what all the ways of reaching it have in common.
//
// Here and in the other accesses, `A` is the kernel's `Traits` (device/traits.cuh), and N is the
// number of elements in a vector. `RowOf<A>` is the derived class that those traits choose, and its
// functions hide those of the same name here.
#pragma once

#include "access/thread_layout.cuh"

namespace fusednorm {

// clang-format off
template <class A> class AlignedRow;
template <class A> class HeldRow;
template <class A> class UnalignedRow;
template <class A> class StreamingRow;
template <class A> class OffsetRow;
template <class A> class SegmentedRow;
template <class A> class TransposedRow;
template <class A>
using RowOf = std::conditional_t<A::kIsHeld, HeldRow<A>,
              std::conditional_t<A::kIsStreaming, StreamingRow<A>,
              std::conditional_t<A::kIsOffset, OffsetRow<A>,
              std::conditional_t<A::kIsSegmented, SegmentedRow<A>,
              std::conditional_t<A::kIsTransposed, TransposedRow<A>,
              std::conditional_t<A::kIsUnaligned, UnalignedRow<A>, AlignedRow<A>>>>>>>;
// clang-format on

template <class A>
class Row : public A {
  using P = typename A::Pack;

 public:
  using A::N;
  using Layout = ThreadLayout<A>;
  using Vector = Values<N>;

  // A row past the end of the call does not `exist`. It has no columns, but its threads still take
  // part in shuffles and barriers.
  FUSEDNORM_DEVICE Row(const KernelParams& p, const Layout& layout, uint32_t row, bool exists,
                       int buffer)
      : p_(p),
        index_(p.shape.locate(A::kIsUnaligned && !exists ? 0 : row)),
        width_(arch::opaque(exists ? layout.end : -N * A::kIsOffset)),
        first_column_(layout.first_column),
        slots_(layout.slots + buffer * p.shared.buffer_bytes) {}

  FUSEDNORM_DEVICE bool exists() const { return width_ > 0; }
  // Whether the calling thread is the one to store what the whole row has in common.
  FUSEDNORM_DEVICE bool leads() const { return exists() && threadIdx.x == 0 && blockIdx.y == 0; }
  FUSEDNORM_DEVICE char* address(const Operand& operand) const { return operand.row(index_); }
  FUSEDNORM_DEVICE RowIndex index() const { return index_; }
  // The number that the row would have in a contiguous x. Only a call with a seed has that.
  FUSEDNORM_DEVICE uint32_t number() const { return p_.shape.number_of(index_); }

  // Works out the row's address, so call this before a loop over the vectors, and not in it.
  FUSEDNORM_DEVICE Cursor cursor(const Operand& operand) const {
    return {operand, arch::opaque_global(address(operand))};
  }

  FUSEDNORM_DEVICE Coordinate coordinate(int v) const {
    return {v, first_column_ + v * Layout::step(), width_ - first_column_ - v * Layout::step()};
  }

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_vector(Visit visit) const {
    if constexpr (A::kVectors > 0) {
      for_each_vector_together([&](const Coordinate& at) {
        if (at.remaining > 0) visit(at);
      });
    } else {
      const int step = Layout::step(), end = first_column_ + vectors() * step;
      const int stop = arch::opaque(end < width_ ? end : width_);
#pragma unroll 1
      for (int v = 0, column = first_column_; column < stop; ++v, column += step) {
        visit(Coordinate{v, column, width_ - column});
      }
    }
  }

  // Also visits the vectors past the row's end, so that every lane can take part in a shuffle.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_vector_together(Visit visit) const {
#pragma unroll(A::kVectors > 0 ? A::kVectors : 1)
    for (int v = 0; v < vectors(); ++v) visit(coordinate(v));
  }

  // Whatever is summed must pass through `mask`, which zeroes the elements past an unaligned row's
  // end. `counted` has a bit for each element that may enter the row's sums.
  static FUSEDNORM_DEVICE Vector mask(const Vector& values, const Coordinate&) { return values; }
  FUSEDNORM_DEVICE unsigned counted(const Coordinate&) const { return first_elements<N>(N); }

  // Forward: whether `value`, which a row's threads agree on, holds for any row that shares this
  // one's shuffles or barriers. Warps that meet at a barrier have one row.
  static FUSEDNORM_DEVICE bool any_beside(bool value) { return arch::any_in_warp(value); }

  // Waits until nobody reads what fetch will overwrite.
  static FUSEDNORM_DEVICE void vacate() {}

  // A full-size input is read in three steps. `fetch` starts its copies. Once they have landed,
  // every lane of the warp must call `settle`. Then `read` gives the values.
  FUSEDNORM_DEVICE void settle(const Operand&) const {}
  FUSEDNORM_DEVICE Vector read(const Operand& operand, const Coordinate& at) const {
    return P::unpack(*slot(operand, at), operand.dtype);
  }

  // Replaces what read returns.
  FUSEDNORM_DEVICE void keep(const Operand& operand, const Coordinate& at, Bits bits) const {
    *slot(operand, at) = bits;
  }

  // As read, at either a coordinate or a `Gather`.
  FUSEDNORM_DEVICE Vector read_anywhere(const Operand& operand, const Coordinate& at) const {
    return self().read(operand, at);
  }
  template <class Source>
  FUSEDNORM_DEVICE Vector read_anywhere(const Operand& operand, const Gather<Source>& at) const {
    return self().gather_full_size(operand, at);
  }

  // Reads an operand that may be either full-size or shared by rows.
  FUSEDNORM_DEVICE Vector read_either(const Cursor& from, const Coordinate& at) const {
    const bool is_on_chip = !A::kIsStreaming && !A::kIsHeld && from.operand.is_full_size();
    return is_on_chip ? self().read(from.operand, at) : load(from, at);
  }

  // As read_either, for an operand that may also have one value for each row.
  FUSEDNORM_DEVICE Vector read_factor(const Cursor& from, const Coordinate& at) const {
    if (!A::has(kRowScale) || !from.operand.is_one_per_row()) return read_either(from, at);
    return splat<N>(load_element(from.operand, from.start, 0));
  }

  // Reads straight from global memory. Unless the kernel is uniform, the operand may be fp32
  // whatever the format.
  template <int kCount = N>
  FUSEDNORM_DEVICE Values<kCount> load(const Cursor& from, const Coordinate& at) const {
    if constexpr (!A::kIsUniform) {
      if (from.operand.dtype == DType::kFloat32) {
        return from_quads<kCount>([&](int skip) {
          return self().template load_as<Pack<kMixed>>(from, at, skip, kMixed);
        });
      }
    }
    using Own = Pack<P::kStorage, kCount>;
    return self().template load_as<Own>(from, at, 0, P::resolve(from.operand.dtype));
  }

  template <class Source>
  FUSEDNORM_DEVICE Vector load(const Cursor& from, const Gather<Source>& at) const {
    return self().gather(from, at);
  }

  // A whole, aligned vector of the format's own dtype.
  FUSEDNORM_DEVICE Bits load_packed(const Cursor& from, const Coordinate& at) const {
    return P::load(place(from, at), from.operand.dtype);
  }
  template <class Source>
  FUSEDNORM_DEVICE Bits load_packed(const Cursor& from, const Gather<Source>& whole) const {
    return load_packed(from, Coordinate{0, whole.source(whole.at.column), N});
  }

  // Gets a broadcast operand on its way to L1, so that its misses overlap the row's own.
  FUSEDNORM_DEVICE void prefetch(const Cursor&, Prefetch) const {}

  // Writes the kernel's main output, once x at this coordinate is no longer needed. After the last
  // vector, every lane of the warp must call finish_result.
  template <class Result>
  FUSEDNORM_DEVICE void write_result(const Cursor& to, const Coordinate& at,
                                     const Result& values) const {
    self().write(to, at, values);
  }
  FUSEDNORM_DEVICE void finish_result(const Cursor&) const {}

  // Backward: the whole row's sums, from each thread's. Every thread of the cluster must call this.
  static FUSEDNORM_DEVICE float2 total(const BackwardBase&, RowReducer& reducer, float2 own) {
    return reducer.sum(own);
  }

  // Where this thread stages the row's mean and rstd.
  FUSEDNORM_DEVICE void* stats_slot() const { return slots_ + p_.shared.stats_offset; }

  FUSEDNORM_DEVICE Bits* slot(const Operand& operand, const Coordinate& at) const {
    const int pitch = (A::kIsUnaligned ? run_lanes() : kWarpSize) * kVectorBytes;
    return reinterpret_cast<Bits*>(slots_ + operand.shared_offset + at.vector * pitch);
  }

  // Where a vector lies in a contiguous row whose elements have `size` bytes.
  static FUSEDNORM_DEVICE char* place(char* start, int size, const Coordinate& at) {
    // A constant distance from the thread's first vector becomes part of the instruction.
    const int distance = A::kHasWholeWarps ? at.vector * Layout::step() : 0;
    return start + byte_offset(at.column - distance, size) + distance * size;
  }

 protected:
  FUSEDNORM_DEVICE const RowOf<A>& self() const { return static_cast<const RowOf<A>&>(*this); }
  FUSEDNORM_DEVICE int vectors() const { return Layout::vectors(p_); }
  FUSEDNORM_DEVICE int stretch_columns() const { return vectors() * run_lanes() * N; }

  // Unsigned arithmetic makes this one multiply-add. Only an offset row has negative columns.
  static FUSEDNORM_DEVICE int64_t byte_offset(int column, int size) {
    if constexpr (A::kIsOffset) return static_cast<int64_t>(column) * size;
    const uint64_t count = static_cast<unsigned>(column);
    return static_cast<int64_t>(count * static_cast<unsigned>(size));
  }

  static FUSEDNORM_DEVICE char* place(const Cursor& row, const Coordinate& at) {
    return place(row.start, P::element_bytes(row.operand.dtype), at);
  }

  const KernelParams& p_;
  RowIndex index_;
  int width_;
  int first_column_;
  char* slots_;
};

}  // namespace fusednorm
