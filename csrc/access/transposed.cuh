// Aligned rows beside an input whose adjacent elements are those of adjacent rows, such as a
// permuted NCHW image. The block copies its tile of that input as it lies, and each thread gathers
// its vectors from there. Threads own the same columns as in other aligned rows.
#pragma once

#include "access/aligned.cuh"

namespace fusednorm {

template <class A>
class TransposedRow : public AlignedRow<A> {
  using Element = Pack<A::Pack::kStorage, 1>;
  using AlignedRow<A>::p_;

 public:
  using A::N;

  FUSEDNORM_DEVICE TransposedRow(const KernelParams& p, const ThreadLayout<A>& layout, uint32_t row,
                                 bool exists, int buffer)
      : AlignedRow<A>(p, layout, row, exists, buffer),
        first_row_(row - threadIdx.y),
        tiles_(arch::shared_memory() + p.shared.tiles_offset + buffer * p.shared.tiles_bytes) {}

  // Every thread of the block must call these four, whether its row exists or not.
  static FUSEDNORM_DEVICE void vacate() { arch::sync_block(); }
  static FUSEDNORM_DEVICE bool any_beside(bool value) { return arch::any_in_block(value); }

  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    if (!is_transposed(operand)) return AlignedRow<A>::fetch(operand);
    const int pieces = blockDim.y * size(operand) / kTransposedPieceBytes, bits = __ffs(pieces) - 1;
    const int piece = thread_in_block() & (pieces - 1), step = threads_in_block() >> bits;
    const uint32_t row = first_row_ + piece * (size(operand) == 2 ? 4 : 2);
    if (row >= p_.shape.rows) return;
    unsigned column = thread_in_block() >> bits;
    const char* source = operand.row(p_.shape.locate(row)) + column * operand.column_stride;
    char* target = in_tile(operand, column / N, piece) + column % N * kTransposedPieceBytes;
    const int64_t source_step = step * operand.column_stride;
    const int target_step = step / N * pitch(operand);
#pragma unroll 4
    for (; column < static_cast<unsigned>(p_.shape.width); column += step) {
      arch::copy_async<Word<kTransposedPieceBytes>>(target, source);
      source += source_step, target += target_step;
    }
  }

  FUSEDNORM_DEVICE void settle(const Operand& operand) const {
    if (is_transposed(operand)) arch::sync_block();
  }

  FUSEDNORM_DEVICE Values<N> read(const Operand& operand, const Coordinate& at) const {
    if (!is_transposed(operand)) return AlignedRow<A>::read(operand, at);
    const unsigned along = threadIdx.y * size(operand);
    const char* first =
        in_tile(operand, static_cast<unsigned>(at.column) / N, along / kTransposedPieceBytes) +
        along % kTransposedPieceBytes;
    return Element::with_bytes(operand.dtype, [&](auto bytes) {
      return tabulate<N>([&](int i) {
        const Bits bits = load_bytes<decltype(bytes)::value>(first + i * kTransposedPieceBytes);
        return Element::unpack(bits, operand.dtype)[0];
      });
    });
  }

 private:
  static FUSEDNORM_DEVICE int size(const Operand& operand) {
    return Element::element_bytes(operand.dtype);
  }
  static FUSEDNORM_DEVICE bool is_transposed(const Operand& operand) {
    return operand.column_stride != size(operand);
  }

  static FUSEDNORM_DEVICE int pitch(const Operand& operand) {
    return transposed_vector_pitch(N, blockDim.y * size(operand));
  }
  FUSEDNORM_DEVICE char* in_tile(const Operand& operand, int vector, int piece) const {
    return tiles_ + operand.shared_offset + vector * pitch(operand) +
           piece * transposed_piece_pitch(N);
  }

  uint32_t first_row_;
  char* tiles_;
};

}  // namespace fusednorm
