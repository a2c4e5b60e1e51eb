// Rows that are misaligned, cut short or strided, which device/shift.cuh moves.
#pragma once

#include "access/row.cuh"
#include "device/shift.cuh"

namespace fusednorm {

template <class A>
class UnalignedRow : public Row<A> {
  using P = typename A::Pack;

 public:
  using Row<A>::Row, A::N;
  using Vector = Values<N>;

  static FUSEDNORM_DEVICE Vector mask(const Vector& values, const Coordinate& at) {
    if (A::kIsOffset || at.remaining >= N) return values;
    return tabulate<N>([&](int i) { return i < at.remaining ? values[i] : 0.f; });
  }

  // Fills the run's slots with the aligned vectors that cover its stretch.
  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    const Cursor from = this->cursor(operand);
    const int size = P::element_bytes(operand.dtype), step = ThreadLayout<A>::step();
    const int spill = P::is_float(operand.dtype) ? shift_of(from) / 4 : shift_of(from) / 2;
    const int first = this->first_column_ - spill;
    const bool spills = lane_in_run() == 0 && spill > 0;
    const auto address = reinterpret_cast<uintptr_t>(from.start);
    const bool starts_inside =
        (address & -uintptr_t{kVectorBytes}) >= reinterpret_cast<uintptr_t>(operand.data);
    if (this->exists() & starts_inside & (address < operand.covered_to)) {
      const char* source = arch::opaque_global(from.start + int64_t{first} * size);
      char* target = arch::opaque_shared(reinterpret_cast<char*>(this->slot(operand, {})));
      const int left = arch::opaque(this->width_ - first);
      const auto copy = [&](int v) {
        if (v * step >= left || (A::kIsOffset && v == 0 && first <= -N)) return;
        P::copy_async(reinterpret_cast<Bits*>(target) + v * run_lanes(),
                      source + static_cast<unsigned>(v * step * size), operand.dtype);
      };
      this->for_each_vector_together([&](const Coordinate& at) { copy(at.vector); });
      if (spills) copy(this->vectors());
      return;
    }
#pragma unroll 1
    for (int v = 0; v < this->vectors() + spills; ++v) {
      const int column = first + v * step;
      *this->slot(operand, {v, 0, 0}) =
          load_run(from, column, this->width_ - column, operand.dtype);
    }
  }

  // Leaves the thread's own columns in its slots.
  FUSEDNORM_DEVICE void settle(const Operand& operand) const {
    if constexpr (A::kIsStreaming) return;
    const int shift = shift_of({operand, this->address(operand)});
    arch::sync_warp();
    if (!arch::any_in_warp(shift != 0)) return;
    this->for_each_vector_together([&](const Coordinate& at) {
      Bits* own = this->slot(operand, at);
      const Bits bits = realign<P>(own[0], own[1], shift, operand.dtype);
      arch::sync_warp();
      *own = bits;
    });
  }

  template <class Source>
  static FUSEDNORM_DEVICE Vector gather(const Cursor& from, const Gather<Source>& g) {
    return tabulate<N>([&](int i) {
      const int column = i < g.at.remaining ? g.source(g.at.column + i) : -1;
      return column < 0 ? 0.f : load_element(from.operand, from.start, column);
    });
  }

  template <class Source>
  FUSEDNORM_DEVICE Vector gather_full_size(const Operand& operand, const Gather<Source>& g) const {
    return gather({operand, this->address(operand)}, g);
  }

  template <class As>
  static FUSEDNORM_DEVICE auto load_as(const Cursor& from, const Coordinate& at, int skip,
                                       DType dtype) {
    const int size = As::element_bytes(dtype), count = at.remaining - skip;
    const char* source = from.start + Row<A>::byte_offset(at.column, size) + skip * size;
    const bool whole = count >= As::kSize && from.operand.column_stride == size &&
                       misalignment<As>(A::kIsOffset ? source : from.start, dtype) == 0 &&
                       (!A::kIsOffset || at.column + skip >= 0);
    return As::unpack(
        whole ? As::load(source, dtype) : load_run(from, at.column + skip, count, dtype), dtype);
  }

  FUSEDNORM_DEVICE Bits write(const Cursor& to, const Coordinate& at, const Vector& values) const {
    const DType dtype = to.operand.dtype;
    const Bits bits = P::pack(values, dtype);
    const int64_t stride = to.operand.column_stride;
    char* target = to.start + at.column * stride;
    const bool aligned = stride == P::element_bytes(dtype) && misalignment<P>(target, dtype) == 0;
    store_elements<P>(target, stride, bits, dtype, first_elements<N>(at.remaining),
                      aligned && at.remaining >= N);
    return bits;
  }

  // The result collects in x's slots, from where it moves with far fewer single elements.
  FUSEDNORM_DEVICE void write_result(const Cursor& to, const Coordinate& at,
                                     const Vector& values) const {
    *this->slot(this->p_.x, at) = P::pack(values, to.operand.dtype);
  }

  FUSEDNORM_DEVICE void finish_result(const Cursor& to) const {
    const int first = this->first_column_ - lane_in_run() * N, left = this->width_ - first;
    const int count = left < this->stretch_columns() ? left : this->stretch_columns();
    arch::sync_warp();
    const int64_t stride = to.operand.column_stride;
    store_stretch<P>(to.start + first * stride, stride, this->slot(this->p_.x, {}) - lane_in_run(),
                     count, to.operand.dtype, lane_in_run(), run_lanes());
    arch::sync_warp();
  }

 private:
  // How many bytes the thread's vectors lie past aligned ones.
  FUSEDNORM_DEVICE int shift_of(const Cursor& from) const {
    const DType dtype = from.operand.dtype;
    const int lead = A::kIsOffset ? this->first_column_ * P::element_bytes(dtype) : 0;
    return misalignment<P>(from.start + lead, dtype);
  }

  // Up to `count` elements from `column` on, leaving out any before the row's start.
  static FUSEDNORM_DEVICE Bits load_run(const Cursor& from, int column, int count, DType dtype) {
    const int64_t stride = from.operand.column_stride;
    if (N == 4 && count > N) count = N;  // What follows is another thread's, and may be unwritten.
    return load_singly(from.start + column * stride, stride, -column, count,
                       dtype == DType::kFloat32);
  }
};

// A row that is too wide to stay on chip, so each pass reads it again. If a later pass reads an
// output, the warp must synchronise after writing that output's last vector.
template <class A>
class StreamingRow : public UnalignedRow<A> {
 public:
  using UnalignedRow<A>::UnalignedRow, Row<A>::write_result, Row<A>::finish_result;

  FUSEDNORM_DEVICE void fetch(const Operand&) const {}
  FUSEDNORM_DEVICE void keep(const Operand&, const Coordinate&, Bits) const {}
  FUSEDNORM_DEVICE auto read(const Operand& operand, const Coordinate& at) const {
    return this->load({operand, this->address(operand)}, at);
  }
  FUSEDNORM_DEVICE void* stats_slot() const { return this->address(this->p_.stats); }
};

}  // namespace fusednorm
