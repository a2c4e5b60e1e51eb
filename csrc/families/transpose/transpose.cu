// The transpose kernel. A block reads its tile along the source's lines, stages it in shared
// memory, and writes it along the target's lines.
#include "device/pack.cuh"
#include "families/transpose/transpose.h"

namespace fusednorm {
namespace {

template <class Element, int kPiece>
struct alignas(sizeof(Element) * kPiece) Line {
  Element at[kPiece];
};

// The grid is (matrices * the source's tiles * the target's).
template <int kIndex>
FUSEDNORM_KERNEL(kTransposeThreads, 4)
transpose(FUSEDNORM_PARAMS(TransposeParams) p) {
  constexpr int kPiece = kTransposers[kIndex].piece, kPitch = kTransposers[kIndex].pitch();
  using Element = Word<kTransposers[kIndex].element_bytes>;
  using Piece = Word<sizeof(Element) * kPiece>;
  constexpr int kAcross = kTransposeSide / kPiece, kStep = kTransposeThreads / kAcross;
  constexpr int kTurns = kAcross / kStep;
  const int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
  const auto staged = [](int line, int i, int j) -> Piece& {
    return reinterpret_cast<Piece*>(arch::shared_memory())[(line * kAcross + i) * kPitch + j];
  };

  const uint32_t above = p.target.tiles.quotient(blockIdx.x);
  const uint32_t matrix = p.source.tiles.quotient(above);
  const int first_i = (blockIdx.x - above * p.target.tiles.value) * kTransposeSide;
  const int first_j = (above - matrix * p.source.tiles.value) * kTransposeSide;
  // Calls visit(turn, line, address) for each line of the thread's squares on one side.
  const auto for_each_piece = [&](const TransposeParams::Side& side, int first_line, int lines,
                                  int first, auto visit) {
    const int line = first_line + down * kPiece, element = first + across * kPiece;
    const int left = element < side.length ? lines - line : 0;
    char* start = side.data + matrix * side.matrix_stride + line * side.line_stride +
                  element * int64_t{sizeof(Element)};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
      for (int k = 0; k < kPiece; ++k) {
        if (turn * kStep * kPiece < left)
          visit(turn, k, arch::as_global(reinterpret_cast<Piece*>(start + k * side.line_stride)));
      }
      start = arch::opaque_global(start + kStep * kPiece * side.line_stride);
    }
  };

  arch::wait_for_previous_kernel(), arch::admit_next_kernel();
  Piece squares[kTurns][kPiece] = {};
  for_each_piece(p.source, first_i, p.target.length, first_j,
                 [&](int turn, int k, const Piece* from) { squares[turn][k] = *from; });
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
    for (int k = 0; k < kPiece; ++k) {
      Line<Element, kPiece> column;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        column.at[i] = bit_cast<Line<Element, kPiece>>(squares[turn][i]).at[k];
      }
      staged(k, down + turn * kStep, across) = bit_cast<Piece>(column);
    }
  }
  arch::sync_block();
  for_each_piece(p.target, first_j, p.source.length, first_i,
                 [&](int turn, int k, Piece* to) { *to = staged(k, across, down + turn * kStep); });
}

}  // namespace

const void* transpose_kernel(int index) {
  constexpr decltype(&transpose<0>) kKernels[] = {transpose<0>, transpose<1>, transpose<2>};
  static_assert(std::size(kKernels) == std::size(kTransposers));
  return reinterpret_cast<const void*>(kKernels[index]);
}

}  // namespace fusednorm
