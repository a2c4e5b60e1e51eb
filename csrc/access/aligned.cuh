// Rows that move in whole aligned vectors, and wait on chip in shared memory or in registers.
#pragma once

#include "access/row.cuh"

namespace fusednorm {

template <class A>
class AlignedRow : public Row<A> {
  using P = typename A::Pack;

 public:
  using Row<A>::Row, A::N;

  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    const Cursor from = this->cursor(operand);
    this->for_each_vector([&](const Coordinate& at) {
      P::copy_async(this->slot(operand, at), this->place(from, at), operand.dtype);
    });
  }

  // As read_either, for an operand of the format's own dtype.
  FUSEDNORM_DEVICE Bits read_packed(const Cursor& from, const Coordinate& at) const {
    const bool is_on_chip = !A::kIsHeld && from.operand.is_full_size();
    return is_on_chip ? *this->slot(from.operand, at) : this->load_packed(from, at);
  }

  template <class Source>
  FUSEDNORM_DEVICE Values<N> gather(const Cursor& from, const Gather<Source>& g) const {
    const auto source = [&](int i) { return Coordinate{0, g.source(g.at.column + i), N}; };
    if (N == 4 || !g.in_quads) return this->load(from, source(0));
    return from_quads<N>([&](int i) { return this->template load<4>(from, source(i)); });
  }

  // This reads other lanes' slots. So the warp must synchronise once the copies have landed, and
  // again before it refills them.
  template <class Source>
  FUSEDNORM_DEVICE Values<N> gather_full_size(const Operand& operand,
                                              const Gather<Source>& g) const {
    if (N == 4 || !g.in_quads) return read_across<N>(operand, g.source(g.at.column));
    return from_quads<N>([&](int i) { return read_across<4>(operand, g.source(g.at.column + i)); });
  }

  // Whether the thread's two vectors are `columns` apart, and the whole row twice that.
  FUSEDNORM_DEVICE bool halves_at(int columns) const {
    return blockDim.x <= kWarpSize && ThreadLayout<A>::step() == columns;
  }

  // Brings the run's stretch of an operand that rows share into L1.
  FUSEDNORM_DEVICE void prefetch(const Cursor& from, Prefetch number) const {
    if (!from.operand || from.operand.is_full_size()) return;
    const auto touch = prefetcher(from, number);
    // A sector holds two vectors.
    const int start = this->first_column_ - lane_in_run() * N;
    const int end = start + this->stretch_columns(), stop = this->width_ < end ? this->width_ : end;
#pragma unroll(A::kVectors > 0 ? (A::kVectors + 1) / 2 : 1)
    for (int word = 0; word < (this->vectors() + 1) / 2; ++word) {
      const int column = start + 2 * (lane_in_run() * N + word * ThreadLayout<A>::step());
      if (column < stop) touch(column, word);
    }
  }

  // A function that prefetches one column's sector. Each touch in flight needs its own word.
  FUSEDNORM_DEVICE auto prefetcher(const Cursor& from, Prefetch number) const {
    const SharedLayout& shared = this->p_.shared;
    const int pitch = arch::opaque(threads_in_block() * sizeof(float));
    char* words = arch::opaque_shared(arch::shared_memory() + shared.extra_offset +
                                      number * shared.prefetch_words * pitch +
                                      thread_in_block() * sizeof(float));
    char* start = arch::opaque_global(from.start);
    const int size = arch::opaque(size_of(from.operand.dtype));
    return [=](int column, int word) {
      arch::prefetch_to_l1(words + word * pitch, start + Row<A>::byte_offset(column, size));
    };
  }

  template <class As>
  static FUSEDNORM_DEVICE auto load_as(const Cursor& from, const Coordinate& at, int skip,
                                       DType dtype) {
    const int size = As::element_bytes(dtype);
    const char* source = from.start + Row<A>::byte_offset(at.column, size) + skip * size;
    return As::unpack(As::load(source, dtype), dtype);
  }

  FUSEDNORM_DEVICE Bits write(const Cursor& to, const Coordinate& at,
                              const Values<N>& values) const {
    const Bits bits = P::pack(values, to.operand.dtype);
    P::store(this->place(to, at), bits, to.operand.dtype);
    return bits;
  }

  FUSEDNORM_DEVICE Bits write(const Cursor& to, const Coordinate& at,
                              Packed<P::kStorage> values) const {
    P::store(this->place(to, at), values.bits, to.operand.dtype);
    return values.bits;
  }

 private:
  // Reads any vector of the row, or half of one. It comes from the slot of the lane that owns it if
  // that lane is in this warp, and otherwise from global memory.
  template <int kCount>
  FUSEDNORM_DEVICE Values<kCount> read_across(const Operand& operand, int column) const {
    using Part = Pack<P::kStorage, kCount>;
    const unsigned offset = column - (this->first_column_ - lane_in_run() * N);
    if (offset >= static_cast<unsigned>(this->stretch_columns())) {
      return load_as<Part>({operand, this->address(operand)}, {0, column, N}, 0, operand.dtype);
    }
    // The warp's slots lie in lines of one for each lane, and the run owns `run_bytes` of each.
    const int run_bytes = run_lanes() * kVectorBytes, byte = offset * (kVectorBytes / N);
    const int skipped = (byte >> (__ffs(run_bytes) - 1)) * (kWarpSize * kVectorBytes - run_bytes);
    const Bits* first = this->slot(operand, {0, column, N}) - lane_in_run();
    const char* part = reinterpret_cast<const char*>(first) + byte + skipped;
    constexpr int kBytes = kVectorBytes * kCount / N;
    return Part::unpack(load_bytes<kBytes>(part), operand.dtype);
  }
};

// A row that waits in registers. It holds one operand: whichever was fetched or kept last.
template <class A>
class HeldRow : public AlignedRow<A> {
 public:
  using AlignedRow<A>::AlignedRow;

  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    const Cursor from = this->cursor(operand);
    if constexpr (A::kIsShort) {
      this->for_each_vector_together([&](const Coordinate& at) { keep(operand, at, Bits{}); });
    }
    this->for_each_vector(
        [&](const Coordinate& at) { keep(operand, at, this->load_packed(from, at)); });
  }

  FUSEDNORM_DEVICE void keep(const Operand&, const Coordinate& at, Bits bits) const {
    held_[at.vector] = bits;
  }

  FUSEDNORM_DEVICE auto read(const Operand& operand, const Coordinate& at) const {
    Bits& bits = held_[at.vector];
    return A::Pack::unpack(arch::opaque_bits(bits), operand.dtype);
  }

  FUSEDNORM_DEVICE Packed<A::Pack::kStorage> packed(const Coordinate& at) const {
    return {held_[at.vector]};
  }

 private:
  mutable Bits held_[A::kVectors];
};

}  // namespace fusednorm
