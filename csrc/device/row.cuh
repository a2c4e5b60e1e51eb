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

// Blocks are (threads per row, rows); blockIdx.y is the block's rank in its cluster.
template <class P, unsigned kFeatures, int kVectors>
class Row {
 public:
  static constexpr int N = P::kSize;
  static constexpr bool kIsRagged = kFeatures & kRagged;
  static constexpr bool kIsStreaming = kFeatures & kStreaming;
  using Vector = Values<N>;

  // A row that does not exist has no columns: its threads only keep the others company.
  FUSEDNORM_DEVICE Row(const KernelParams& p, uint32_t row, bool exists, int stage)
      : p_(p),
        index_(p.shape.locate(exists ? row : 0)),
        width_(exists ? p.shape.width : 0),
        region_(stage_region(p, stage)) {}

  FUSEDNORM_DEVICE bool exists() const { return width_ > 0; }
  FUSEDNORM_DEVICE char* address(const Operand& operand) const { return operand.row(index_); }

  // Ragged rows also visit vectors past their end, because every lane takes part in a store.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_vector(Visit visit) const {
    const int vectors = kVectors ? kVectors : p_.tile.vectors;
    const int first = (blockIdx.y * vectors * blockDim.x + threadIdx.x) * N;
    const int step = blockDim.x * N;
    if constexpr (kVectors > 0) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const Spot spot{v, first + v * step, width_ - first - v * step};
        if (kIsRagged || spot.remaining > 0) visit(spot);
      }
    } else {
      const int end = first + vectors * step;
      const int stop = kIsRagged || end < width_ ? end : width_;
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
    if (kIsStreaming || !operand.staged()) return;
    const char* start = address(operand);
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
        P::copy_async(slot(operand, spot), start + spot.column * size, operand.dtype);
      });
    }
  }

  // Once a ragged operand's copies have landed, leaves the thread's own columns in its slots.
  // Every lane of the warp must call this.
  FUSEDNORM_DEVICE void settle(const Operand& operand) const {
    if constexpr (kIsRagged && !kIsStreaming) {
      if (!operand.staged()) return;
      const char* start = address(operand);
      const bool fetched = moves_in_vectors(operand, start);
      const int shift = misalignment<P>(start, operand.dtype);
      arch::sync_warp();
      for_each_vector([&](const Spot& spot) {
        Bits* own = slot(operand, spot);
        Bits bits = realign<P>(own[0], own[1], shift, operand.dtype);
        if (!fetched) bits = gather_at(operand, spot.column, spot.remaining, operand.dtype);
        arch::sync_warp();
        *own = bits;
      });
    }
  }

  // A full-size operand, which was fetched unless the row is streamed.
  FUSEDNORM_DEVICE Vector read(const Operand& operand, const Spot& spot) const {
    if constexpr (kIsStreaming) return load(operand, spot);
    return P::unpack(*slot(operand, spot), operand.dtype);
  }

  // An operand that may be either full-size or broadcast over rows.
  FUSEDNORM_DEVICE Vector read_either(const Operand& operand, const Spot& spot) const {
    return !kIsStreaming && operand.staged() ? read(operand, spot) : load(operand, spot);
  }

  // Straight from global memory. The operand may be fp32 whatever the format.
  FUSEDNORM_DEVICE Vector load(const Operand& operand, const Spot& spot) const {
    if constexpr (N == 8) {
      if (operand.dtype == DType::kFloat32) {
        const Values<4> low = load_as<Pack<kMixed>>(operand, spot, 0, DType::kFloat32);
        const Values<4> high = load_as<Pack<kMixed>>(operand, spot, 4, DType::kFloat32);
        return tabulate<N>([&](int i) { return i < 4 ? low[i % 4] : high[i % 4]; });
      }
    }
    return load_as<P>(operand, spot, 0, operand.dtype);
  }

  // Outputs have contiguous rows. In a ragged row every lane of the warp must call this.
  FUSEDNORM_DEVICE Bits write(const Operand& operand, const Spot& spot,
                              const Vector& values) const {
    const Bits bits = P::pack(values, operand.dtype);
    char* target = address(operand) + byte_offset(spot.column, P::element_bytes(operand.dtype));
    if constexpr (kIsRagged) {
      store_ragged<P>(target, bits, operand.dtype, spot.remaining, first_lane(), last_lane());
    } else {
      P::store(target, bits, operand.dtype);
    }
    return bits;
  }

  // Writes an output that later passes read; after the last vector, the warp must synchronise.
  FUSEDNORM_DEVICE void write_and_keep(const Operand& operand, const Spot& spot,
                                       const Vector& values) const {
    const Bits bits = write(operand, spot, values);
    if constexpr (!kIsStreaming) *slot(operand, spot) = bits;
  }

  // Where this thread stages the row's mean and rstd.
  FUSEDNORM_DEVICE float* stats_slot() const {
    return reinterpret_cast<float*>(region_ + p_.shared.stats_offset) + 2 * lane_in_warp();
  }

 private:
  // A run is the lanes of one warp that share a row; they hold adjacent vectors.
  static FUSEDNORM_DEVICE bool first_lane() { return threadIdx.x % kWarpSize == 0; }
  static FUSEDNORM_DEVICE bool last_lane() {
    return threadIdx.x % kWarpSize == kWarpSize - 1 || threadIdx.x == blockDim.x - 1;
  }

  // Only a streamed row can be longer than 2^31 bytes.
  static FUSEDNORM_DEVICE int64_t byte_offset(int column, int size) {
    return kIsStreaming ? int64_t{column} * size : static_cast<unsigned>(column * size);
  }

  FUSEDNORM_DEVICE Bits* slot(const Operand& operand, const Spot& spot) const {
    if constexpr (kIsRagged) {
      // Each run is followed by a spare slot, for the elements that spill past its last vector.
      const int lane = lane_in_warp();
      const int runs_before = blockDim.x < kWarpSize ? lane >> (__ffs(blockDim.x) - 1) : 0;
      char* vector = region_ + operand.slot + spot.vector * p_.shared.vector_pitch;
      return reinterpret_cast<Bits*>(vector) + lane + runs_before;
    }
    return reinterpret_cast<Bits*>(region_ + operand.slot) + spot.vector * kWarpSize +
           lane_in_warp();
  }

  // Whether the aligned vectors that cover the row all lie inside the operand.
  FUSEDNORM_DEVICE bool moves_in_vectors(const Operand& operand, const char* start) const {
    const int size = P::element_bytes(operand.dtype);
    const int shift = misalignment<P>(start, operand.dtype);
    const int covered = (shift + width_ * size + N * size - 1) & -(N * size);
    return exists() && operand.column_stride == size && start - operand.data >= shift &&
           operand.end - start >= covered - shift;
  }

  FUSEDNORM_DEVICE Bits gather_at(const Operand& operand, int column, int count,
                                  DType dtype) const {
    return gather(address(operand) + column * operand.column_stride, operand.column_stride,
                  count < N ? count : N, dtype == DType::kFloat32);
  }

  template <class As>
  FUSEDNORM_DEVICE typename As::Vector load_as(const Operand& operand, const Spot& spot, int skip,
                                               DType dtype) const {
    const int size = As::element_bytes(dtype);
    const char* source = address(operand) + byte_offset(spot.column, size) + skip * size;
    const int count = spot.remaining - skip;
    const bool whole = !kIsRagged || (count >= As::kSize && operand.column_stride == size &&
                                      misalignment<As>(source, dtype) == 0);
    return As::unpack(
        whole ? As::load(source, dtype) : gather_at(operand, spot.column + skip, count, dtype),
        dtype);
  }

  const KernelParams& p_;
  RowIndex index_;
  int width_;
  char* region_;
};

}  // namespace fusednorm
