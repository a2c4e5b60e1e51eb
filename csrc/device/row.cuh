// One thread's share of one row, and how it reads and writes it.
#pragma once

#include "device/ragged.cuh"
#include "device/seat.cuh"

namespace fusednorm {

// Where one row of an operand starts in global memory.
struct Cursor {
  const Operand& operand;
  char* start;
};

template <class P, unsigned kFeatures, int kVectors>
class Row {
 public:
  static constexpr int N = P::kSize;
  static constexpr bool kIsRagged = kFeatures & kRagged;
  static constexpr bool kIsSkewed = kFeatures & kSkewed;
  static constexpr bool kIsStreaming = kFeatures & kStreaming;
  static constexpr bool kIsSmall = kFeatures & kSmall;
  static constexpr bool kIsFlat = kIsSmall || kFeatures & kFlat;
  static constexpr bool kIsHeld = kIsSmall || kFeatures & kHeld;
  static constexpr bool kHasPlainParameters = kIsHeld || needs_plain_parameters(kFeatures);
  using Vector = Values<N>;
  using ThisSeat = Seat<N, kFeatures, kVectors>;

  // A row that does not exist has no columns: its threads only keep the others company.
  FUSEDNORM_DEVICE Row(const KernelParams& p, const ThisSeat& seat, uint32_t row, bool exists,
                       int stage)
      : p_(p),
        index_(kIsFlat ? RowIndex{0, 0, row} : p.shape.locate(kIsRagged && !exists ? 0 : row)),
        width_(arch::keep(exists      ? seat.end
                          : kIsSkewed ? -N
                                      : 0)),
        first_column_(seat.first_column),
        owned_(kIsSkewed && exists ? seat.owned : 0),
        slots_(seat.slots + stage * p.shared.stage_bytes) {}

  FUSEDNORM_DEVICE bool exists() const { return width_ > 0; }
  FUSEDNORM_DEVICE char* address(const Operand& operand) const { return operand.row(index_); }

  // To be made before a loop over the vectors, not in it.
  FUSEDNORM_DEVICE Cursor cursor(const Operand& operand) const {
    return {operand, arch::keep_global(address(operand))};
  }

  // Unless skewed, ragged rows also visit vectors past their end: every lane takes part in a store.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_vector(Visit visit) const {
    const int first = first_column_;
    const int step = this->step();
    if constexpr (kVectors > 0) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const Spot spot{v, first + v * step, width_ - first - v * step};
        if ((kIsRagged && !kIsSkewed) || spot.remaining > 0) visit(spot);
      }
    } else {
      const int end = first + vectors(p_) * step;
      const int stop = arch::keep(kIsRagged || end < width_ ? end : width_);
#pragma unroll 1
      for (int v = 0, column = first; column < stop; ++v, column += step) {
        visit(Spot{v, column, width_ - column});
      }
    }
  }

  // For work that every lane takes part in, so in any row it goes on past the end.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_vector_together(Visit visit) const {
    if constexpr (kVectors > 0) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) visit(spot(v));
    } else {
#pragma unroll 1
      for (int v = 0; v < vectors(p_); ++v) visit(spot(v));
    }
  }

  // Whether the thread's two vectors are `columns` apart, and the whole row twice that.
  FUSEDNORM_DEVICE bool halves_at(int columns) const {
    return !kIsRagged && kVectors == 2 && blockDim.x <= kWarpSize && step() == columns;
  }
  FUSEDNORM_DEVICE Spot spot(int v) const {
    return {v, first_column_ + v * step(), width_ - first_column_ - v * step()};
  }

  // Zeroes what lies past the row's end. Whatever is summed must pass through here.
  static FUSEDNORM_DEVICE Vector mask(const Vector& values, const Spot& spot) {
    const bool cut = kIsRagged && !kIsSkewed && spot.remaining < N;
    return cut ? keep_first(values, spot.remaining) : values;
  }

  // A skewed row is not masked, so a sum over it must take only the elements that have a bit here.
  FUSEDNORM_DEVICE unsigned counted(const Spot& spot) const {
    return (kIsSkewed ? arch::keep_here(owned_ >> spot.vector * N) : ~0u) & first_elements<N>(N);
  }

  // Starts copying a staged operand into the thread's slots.
  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    if constexpr (kIsStreaming) return;
    char* start = cursor(operand).start;
    const int size = P::element_bytes(operand.dtype);
    if constexpr (kIsRagged) {
      fetch_ragged({operand, start});
    } else if constexpr (kIsHeld) {
      for_each_vector(
          [&](const Spot& spot) { keep(operand, spot, load_packed({operand, start}, spot)); });
    } else {
      for_each_vector([&](const Spot& spot) {
        P::copy_async(slot(operand, spot), start + byte_offset(spot.column, size), operand.dtype);
      });
    }
  }

  // Once a ragged operand's copies have landed, leaves the thread's own columns in its slots.
  // Every lane of the warp must call this.
  FUSEDNORM_DEVICE void settle(const Operand& operand) const {
    if constexpr (kIsRagged && !kIsStreaming && !kIsFlat) {
      const int shift = shift_of({operand, address(operand)});
      arch::sync_warp();
      if (!arch::any_in_warp(shift != 0)) return;
      for_each_vector_together([&](const Spot& spot) {
        Bits* own = slot(operand, spot);
        const Bits bits = realign<P>(own[0], own[1], shift, operand.dtype);
        arch::sync_warp();
        *own = bits;
      });
    }
  }

  // A full-size operand, which was fetched unless the row is streamed.
  FUSEDNORM_DEVICE Vector read(const Operand& operand, const Spot& spot) const {
    if constexpr (kIsStreaming) return load({operand, address(operand)}, spot);
    Bits& bits = *slot(operand, spot);
    return P::unpack(kIsHeld && !kIsSmall ? arch::keep_packed(bits) : bits, operand.dtype);
  }

  // Any vector of an aligned row: from the slot of the lane that owns it, if the row lies within
  // one warp. The warp must synchronise once the copies have landed, and before it refills them.
  FUSEDNORM_DEVICE Vector read_across(const Operand& operand, int column) const {
    const DType dtype = operand.dtype;
    if (blockDim.x > kWarpSize) {
      const char* source = address(operand) + byte_offset(column, P::element_bytes(dtype));
      return P::unpack(P::load(source, dtype), dtype);
    }
    const int position = static_cast<unsigned>(column) / N;
    const int thread = position & (blockDim.x - 1);
    const Bits* own = slot(operand, {position >> (__ffs(blockDim.x) - 1), column, N});
    return P::unpack(own[thread - static_cast<int>(threadIdx.x)], dtype);
  }

  // An operand that may be either full-size or broadcast over rows.
  FUSEDNORM_DEVICE Vector read_either(const Cursor& from, const Spot& spot) const {
    return !kIsStreaming && !kIsHeld && from.operand.staged() ? read(from.operand, spot)
                                                              : load(from, spot);
  }

  // As read_either, for an operand of the format's own dtype in a row that is not ragged.
  FUSEDNORM_DEVICE Bits read_packed(const Cursor& from, const Spot& spot) const {
    return !kIsHeld && from.operand.staged() ? *slot(from.operand, spot) : load_packed(from, spot);
  }

  FUSEDNORM_DEVICE Bits load_packed(const Cursor& from, const Spot& spot) const {
    const DType dtype = from.operand.dtype;
    return P::load(from.start + byte_offset(spot.column, P::element_bytes(dtype)), dtype);
  }

  // Gets a broadcast operand on its way to L1, so that its misses overlap the row's own.
  FUSEDNORM_DEVICE void warm(const Cursor& from, Sink number) const {
    if (kIsRagged || !from.operand || from.operand.staged()) return;
    const auto touch = toucher(from, number);
    // A sector holds two vectors.
    const int start = first_column_ - lane_in_run() * N;
    const int stop = width_ < start + stretch_columns() ? width_ : start + stretch_columns();
#pragma unroll(kVectors > 0 ? (kVectors + 1) / 2 : 1)
    for (int sink = 0; sink < (vectors(p_) + 1) / 2; ++sink) {
      const int column = start + 2 * (lane_in_run() * N + sink * step());
      if (column < stop) touch(column, sink);
    }
  }

  // A function that does so for one column's sector. Each touch in flight needs its own sink.
  FUSEDNORM_DEVICE auto toucher(const Cursor& from, Sink number) const {
    const int pitch = arch::keep(blockDim.x * blockDim.y * sizeof(float));
    char* sinks =
        arch::keep_shared(arch::shared_memory() + p_.shared.extra_offset +
                          number * p_.shared.sinks * pitch + thread_in_block() * sizeof(float));
    char* start = arch::keep_global(from.start);
    const int size = arch::keep(size_of(from.operand.dtype));
    return [=](int column, int sink) {
      arch::touch(sinks + sink * pitch, start + byte_offset(column, size));
    };
  }

  // Straight from global memory. The operand may be fp32 whatever the format.
  FUSEDNORM_DEVICE Vector load(const Cursor& from, const Spot& spot) const {
    if constexpr (N == 8) {
      if (from.operand.dtype == DType::kFloat32) {
        const Values<4> low = load_as<Pack<kMixed>>(from, spot, 0, DType::kFloat32);
        const Values<4> high = load_as<Pack<kMixed>>(from, spot, 4, DType::kFloat32);
        return tabulate<N>([&](int i) { return i < 4 ? low[i % 4] : high[i % 4]; });
      }
    }
    return load_as<P>(from, spot, 0, P::resolve(from.operand.dtype));
  }

  // Outputs have contiguous rows. In a ragged row every lane of the warp must call this.
  FUSEDNORM_DEVICE Bits write(const Cursor& to, const Spot& spot, const Vector& values) const {
    const DType dtype = to.operand.dtype;
    const Bits bits = P::pack(values, dtype);
    char* target = to.start + byte_offset(spot.column, P::element_bytes(dtype));
    if constexpr (kIsSkewed) {
      const unsigned wanted = counted(spot);
      // The skew aligns grad_x, but a stage's own gradient may start elsewhere in a vector.
      const bool aligned = !(kFeatures & (kAdd | kGate)) || misalignment<P>(target, dtype) == 0;
      if (wanted == first_elements<N>(N) && aligned) {
        P::store(target, bits, dtype);
      } else {
        store_elements<P>(target, bits, dtype, wanted);
      }
    } else if constexpr (kIsRagged) {
      store_ragged<P>(target, bits, dtype, spot.remaining, lane_in_run() == 0,
                      lane_in_run() == run_lanes() - 1);
    } else {
      P::store(target, bits, dtype);
    }
    return bits;
  }

  // Writes an output that later passes read; after the last vector, the warp must synchronise.
  FUSEDNORM_DEVICE void write_and_keep(const Cursor& to, const Spot& spot,
                                       const Vector& values) const {
    keep(to.operand, spot, write(to, spot, values));
  }

  // Replaces what read() returns, unless the row is streamed.
  FUSEDNORM_DEVICE void keep(const Operand& operand, const Spot& spot, Bits bits) const {
    if constexpr (!kIsStreaming) *slot(operand, spot) = bits;
  }

  // Writes the kernel's main output, once x at this spot is no longer needed. A ragged row collects
  // it in x's slots, from where finish_result moves it with far fewer single elements than write.
  FUSEDNORM_DEVICE void write_result(const Cursor& to, const Spot& spot,
                                     const Vector& values) const {
    if constexpr (kCollectsResult) {
      *slot(p_.x, spot) = P::pack(values, to.operand.dtype);
    } else {
      write(to, spot, values);
    }
  }

  // Every lane of the warp must call this.
  FUSEDNORM_DEVICE void finish_result(const Cursor& to) const {
    if constexpr (kCollectsResult) {
      const DType dtype = to.operand.dtype;
      const int first = first_column_ - lane_in_run() * N;
      const int count = width_ - first < stretch_columns() ? width_ - first : stretch_columns();
      arch::sync_warp();
      store_stretch<P>(to.start + byte_offset(first, P::element_bytes(dtype)),
                       slot(p_.x, {}) - lane_in_run(), count, dtype, lane_in_run(), run_lanes());
      arch::sync_warp();
    }
  }

  // Where this thread stages the row's mean and rstd.
  FUSEDNORM_DEVICE void* stats_slot() const { return slots_ + p_.shared.stats_offset; }

 private:
  static constexpr bool kCollectsResult = kIsRagged && !kIsStreaming && !kIsSkewed;

  static FUSEDNORM_DEVICE int vectors(const KernelParams& p) { return ThisSeat::vectors(p); }
  static FUSEDNORM_DEVICE int step() { return ThisSeat::step(); }

  FUSEDNORM_DEVICE int stretch_columns() const { return vectors(p_) * run_lanes() * N; }

  // Unsigned, so that it is one multiply-add.
  static FUSEDNORM_DEVICE int64_t byte_offset(int column, int size) {
    if constexpr (kIsSkewed) return int64_t{column} * size;
    return static_cast<int64_t>(uint64_t{static_cast<unsigned>(column)} *
                                static_cast<unsigned>(size));
  }

  FUSEDNORM_DEVICE Bits* slot(const Operand& operand, const Spot& spot) const {
    if constexpr (kIsHeld) return &held_[kIsSmall && &operand != &p_.x][spot.vector];
    const int pitch = (kIsRagged ? run_lanes() : kWarpSize) * kVectorBytes;
    return reinterpret_cast<Bits*>(slots_ + operand.slot + spot.vector * pitch);
  }

  // How many bytes the thread's vectors lie past aligned ones.
  FUSEDNORM_DEVICE int shift_of(const Cursor& from) const {
    if constexpr (kIsFlat) return 0;
    const DType dtype = from.operand.dtype;
    const int lead = kIsSkewed ? first_column_ * P::element_bytes(dtype) : 0;
    return misalignment<P>(from.start + lead, dtype);
  }

  // Fills the run's slots with the aligned vectors that cover its stretch.
  FUSEDNORM_DEVICE void fetch_ragged(const Cursor& from) const {
    const Operand& operand = from.operand;
    const int size = P::element_bytes(operand.dtype);
    const int spill = P::is_float(operand.dtype) ? shift_of(from) / 4 : shift_of(from) / 2;
    const int first = first_column_ - spill;
    const bool spills = lane_in_run() == 0 && spill > 0;
    const auto address = reinterpret_cast<uintptr_t>(from.start);
    if (exists() & (address >= operand.covered_from) & (address < operand.covered_to)) {
      const char* source = arch::keep_global(from.start + int64_t{first} * size);
      char* target = arch::keep_shared(reinterpret_cast<char*>(slot(operand, {})));
      const int left = arch::keep(width_ - first);
      const auto copy = [&](int v) {
        if (v * step() >= left || (kIsSkewed && v == 0 && first <= -N)) return;
        P::copy_async(reinterpret_cast<Bits*>(target) + v * run_lanes(),
                      source + static_cast<unsigned>(v * step() * size), operand.dtype);
      };
      for_each_vector_together([&](const Spot& spot) { copy(spot.vector); });
      if (spills) copy(vectors(p_));
      return;
    }
#pragma unroll 1
    for (int v = 0; v < vectors(p_) + spills; ++v) {
      const int column = first + v * step();
      *slot(operand, {v, 0, 0}) = gather_at(from, column, width_ - column, operand.dtype);
    }
  }

  // Up to `count` elements from `column` on, leaving out any before the row's start.
  static FUSEDNORM_DEVICE Bits gather_at(const Cursor& from, int column, int count, DType dtype) {
    const int64_t stride = from.operand.column_stride;
    return gather(from.start + column * stride, stride, -column, count, dtype == DType::kFloat32);
  }

  template <class As>
  static FUSEDNORM_DEVICE typename As::Vector load_as(const Cursor& from, const Spot& spot,
                                                      int skip, DType dtype) {
    const int size = As::element_bytes(dtype);
    const char* source = from.start + byte_offset(spot.column, size) + skip * size;
    const int count = spot.remaining - skip;
    const bool whole =
        !kIsRagged || (count >= As::kSize && from.operand.column_stride == size &&
                       misalignment<As>(kIsSkewed ? source : from.start, dtype) == 0 &&
                       (!kIsSkewed || spot.column + skip >= 0));
    return As::unpack(
        whole ? As::load(source, dtype) : gather_at(from, spot.column + skip, count, dtype), dtype);
  }

  const KernelParams& p_;
  RowIndex index_;
  int width_;
  int first_column_;
  unsigned owned_;
  char* slots_;
  mutable Bits held_[1 + kIsSmall][kIsHeld ? kVectors : 1];  // For x, and for grad_out.
};

}  // namespace fusednorm
