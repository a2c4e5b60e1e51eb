// Copies matrices to their transposes, for an operand that runs across the output's memory order.
#pragma once

#include <iterator>

#include "core/params.h"

namespace fusednorm {

constexpr int kTransposeSide = 64;  // Of a block's tile, in elements.
constexpr int kTransposeThreads = 256;

// Element (i, j) of a matrix is element j of the source's line i, and element i of the target's
// line j. Lines are contiguous, and strides are in bytes.
struct TransposeParams {
  struct Side {
    char* data;
    int64_t matrix_stride, line_stride;
    int length;     // Of a line.
    Divisor tiles;  // Along a line.
  };
  Side source, target;
};

// A thread moves squares of `piece` x `piece` elements, a line of a square in each access.
struct Transposer {
  const char* name;
  int element_bytes, piece;

  constexpr int piece_bytes() const { return element_bytes * piece; }
  // In pieces. The padding spreads a column of them over the banks of shared memory.
  constexpr int pitch() const { return kTransposeSide / piece + (piece_bytes() == 2 ? 2 : 1); }
};

inline constexpr Transposer kTransposers[] = {
    {"transpose<16,pieces>", 2, 4}, {"transpose<16>", 2, 1}, {"transpose<32>", 4, 1}};
const void* transpose_kernel(int index);

// Returns the index of the first of `kTransposers` that can make the copy.
inline int choose_transposer(const TransposeParams& p, int element_bytes) {
  const auto suits = [&](const Transposer& kernel, const TransposeParams::Side& side) {
    const int64_t offsets =
        reinterpret_cast<intptr_t>(side.data) | side.matrix_stride | side.line_stride;
    return kernel.element_bytes == element_bytes && side.length % kernel.piece == 0 &&
           (kernel.piece == 1 || offsets % kernel.piece_bytes() == 0);
  };
  int index = 0;
  while (!suits(kTransposers[index], p.source) || !suits(kTransposers[index], p.target)) ++index;
  return index;
}

}  // namespace fusednorm
