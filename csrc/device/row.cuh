// One thread's share of one row: which columns it owns, and how it reads and writes them.
#pragma once

#include "device/ragged.cuh"
#include "device/slots.cuh"

namespace fusednorm {

// One of the thread's vectors.
struct Spot {
  int vector;
  int column;
  int remaining;  // Columns of the row from this one on; zero or less past its end.
};

// Where one row of an operand starts in global memory.
struct Cursor {
  const Operand& operand;
  char* start;
};

// Blocks are (threads per row, rows); blockIdx.y is the block's rank in its cluster.
template <class P, unsigned kFeatures, int kVectors>
class Row {
 public:
  static constexpr int N = P::kSize;
  static constexpr bool kIsRagged = kFeatures & kRagged;
  static constexpr bool kIsStreaming = kFeatures & kStreaming;
  using Vector = Values<N>;

  // What stays the same for a thread from row to row.
  struct Seat {
    char* slots;
    int first_column;

    FUSEDNORM_DEVICE explicit Seat(const KernelParams& p) {
      // In a ragged row each run is followed by a spare slot, for what spills past its last vector.
      const int lane = lane_in_warp();
      const bool short_runs = kIsRagged && blockDim.x < kWarpSize;
      slots = first_slot(p, lane + (short_runs ? lane >> (__ffs(blockDim.x) - 1) : 0));
      first_column = arch::keep((blockIdx.y * vectors(p) * blockDim.x + threadIdx.x) * N);
    }
  };

  // A row that does not exist has no columns: its threads only keep the others company.
  FUSEDNORM_DEVICE Row(const KernelParams& p, const Seat& seat, uint32_t row, bool exists,
                       int stage)
      : p_(p),
        index_(p.shape.locate(kIsRagged && !exists ? 0 : row)),
        width_(arch::keep(exists ? p.shape.width : 0)),
        first_column_(seat.first_column),
        slots_(seat.slots + stage * p.shared.stage_bytes) {}

  FUSEDNORM_DEVICE bool exists() const { return width_ > 0; }
  FUSEDNORM_DEVICE char* address(const Operand& operand) const { return operand.row(index_); }

  // To be made before a loop over the vectors, not in it.
  FUSEDNORM_DEVICE Cursor cursor(const Operand& operand) const {
    return {operand, arch::keep_global(address(operand))};
  }

  // Ragged rows also visit vectors past their end, because every lane takes part in a store.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_vector(Visit visit) const {
    const int first = first_column_;
    const int step = blockDim.x * N;
    if constexpr (kVectors > 0) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const Spot spot{v, first + v * step, width_ - first - v * step};
        if (kIsRagged || spot.remaining > 0) visit(spot);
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

  // Zeroes what lies past the row's end. Whatever is summed must pass through here.
  static FUSEDNORM_DEVICE Vector mask(const Vector& values, const Spot& spot) {
    return kIsRagged && spot.remaining < N ? keep_first(values, spot.remaining) : values;
  }

  // Starts copying a staged operand into the thread's slots.
  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    if constexpr (kIsStreaming) return;
    char* start = cursor(operand).start;
    const int size = P::element_bytes(operand.dtype);
    if constexpr (kIsRagged) {
      if (!moves_in_vectors(operand, start)) return;
      const int shift = misalignment<P>(start, operand.dtype);
      const int spill = P::is_float(operand.dtype) ? shift / 4 : shift / 2;
      for_each_vector([&](const Spot& spot) {
        const char* source = start - shift + int64_t{spot.column} * size;
        if (spot.remaining + spill > 0) P::copy_async(slot(operand, spot), source, operand.dtype);
        if (last_lane() && spill > 0 && spot.remaining + spill > N) {
          P::copy_async(slot(operand, spot) + 1, source + N * size, operand.dtype);
        }
      });
    } else {
      for_each_vector([&](const Spot& spot) {
        P::copy_async(slot(operand, spot), start + byte_offset(spot.column, size), operand.dtype);
      });
    }
  }

  // Once a ragged operand's copies have landed, leaves the thread's own columns in its slots.
  // Every lane of the warp must call this.
  FUSEDNORM_DEVICE void settle(const Operand& operand) const {
    if constexpr (kIsRagged && !kIsStreaming) {
      char* start = cursor(operand).start;
      const bool fetched = moves_in_vectors(operand, start);
      const int shift = misalignment<P>(start, operand.dtype);
      arch::sync_warp();
      for_each_vector([&](const Spot& spot) {
        Bits* own = slot(operand, spot);
        Bits bits = realign<P>(own[0], own[1], shift, operand.dtype);
        if (!fetched)
          bits = gather_at({operand, start}, spot.column, spot.remaining, operand.dtype);
        arch::sync_warp();
        *own = bits;
      });
    }
  }

  // A full-size operand, which was fetched unless the row is streamed.
  FUSEDNORM_DEVICE Vector read(const Operand& operand, const Spot& spot) const {
    if constexpr (kIsStreaming) return load({operand, address(operand)}, spot);
    return P::unpack(*slot(operand, spot), operand.dtype);
  }

  // An operand that may be either full-size or broadcast over rows.
  FUSEDNORM_DEVICE Vector read_either(const Cursor& from, const Spot& spot) const {
    return !kIsStreaming && from.operand.staged() ? read(from.operand, spot) : load(from, spot);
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
    if constexpr (kIsRagged) {
      store_ragged<P>(target, bits, dtype, spot.remaining, first_lane(), last_lane());
    } else {
      P::store(target, bits, dtype);
    }
    return bits;
  }

  // Writes an output that later passes read; after the last vector, the warp must synchronise.
  FUSEDNORM_DEVICE void write_and_keep(const Cursor& to, const Spot& spot,
                                       const Vector& values) const {
    const Bits bits = write(to, spot, values);
    if constexpr (!kIsStreaming) *slot(to.operand, spot) = bits;
  }

  // Where this thread stages the row's mean and rstd.
  FUSEDNORM_DEVICE void* stats_slot() const { return slots_ + p_.shared.stats_offset; }

 private:
  static FUSEDNORM_DEVICE int vectors(const KernelParams& p) {
    return kVectors ? kVectors : p.tile.vectors;
  }

  // A run is the lanes of one warp that share a row; they hold adjacent vectors.
  static FUSEDNORM_DEVICE bool first_lane() { return threadIdx.x % kWarpSize == 0; }
  static FUSEDNORM_DEVICE bool last_lane() {
    return threadIdx.x % kWarpSize == kWarpSize - 1 || threadIdx.x == blockDim.x - 1;
  }

  // Unsigned, so that it is one multiply-add.
  static FUSEDNORM_DEVICE int64_t byte_offset(int column, int size) {
    return static_cast<int64_t>(uint64_t{static_cast<unsigned>(column)} *
                                static_cast<unsigned>(size));
  }

  FUSEDNORM_DEVICE Bits* slot(const Operand& operand, const Spot& spot) const {
    const int pitch = kIsRagged ? p_.shared.vector_pitch : kWarpSize * kVectorBytes;
    return reinterpret_cast<Bits*>(slots_ + operand.slot + spot.vector * pitch);
  }

  // Whether the aligned vectors that cover the row all lie inside the operand.
  FUSEDNORM_DEVICE bool moves_in_vectors(const Operand& operand, const char* start) const {
    const int size = P::element_bytes(operand.dtype);
    const int shift = misalignment<P>(start, operand.dtype);
    const int covered = (shift + width_ * size + N * size - 1) & -(N * size);
    return exists() && operand.column_stride == size && start - operand.data >= shift &&
           operand.end - start >= covered - shift;
  }

  static FUSEDNORM_DEVICE Bits gather_at(const Cursor& from, int column, int count, DType dtype) {
    const int64_t stride = from.operand.column_stride;
    return gather(from.start + column * stride, stride, count < N ? count : N,
                  dtype == DType::kFloat32);
  }

  template <class As>
  static FUSEDNORM_DEVICE typename As::Vector load_as(const Cursor& from, const Spot& spot,
                                                      int skip, DType dtype) {
    const int size = As::element_bytes(dtype);
    const char* source = from.start + byte_offset(spot.column, size) + skip * size;
    const int count = spot.remaining - skip;
    const bool whole = !kIsRagged || (count >= As::kSize && from.operand.column_stride == size &&
                                      misalignment<As>(source, dtype) == 0);
    return As::unpack(
        whole ? As::load(source, dtype) : gather_at(from, spot.column + skip, count, dtype), dtype);
  }

  const KernelParams& p_;
  RowIndex index_;
  int width_;
  int first_column_;
  char* slots_;
};

}  // namespace fusednorm
