// The arguments that the row and column kernels have whatever their stages are. Each stage adds its
// own in stages/all.h. Host and device code share this file, so it includes neither torch's headers
// nor CUDA's.
#pragma once

#include "core/features.h"

namespace fusednorm {

constexpr int kRowDims = 3;
constexpr int kMaxBuffers = 4;
constexpr int kBlockScratchBytes = 96;  // See BlockScratch in device/slots.cuh.

struct RowIndex {
  uint32_t outer, middle, inner;
};

// A tensor as the kernels see it: up to three dimensions of rows, each of `width` columns.
struct Shape {
  uint32_t rows = 0;
  int width = 0;
  float inverse_width = 0.f;
  Divisor middle, inner;
  // The kernels may visit the rows in any order. If the call has a seed, these strides give each
  // row the number that it would have in a contiguous x.
  uint32_t number_strides[kRowDims] = {};

  FUSEDNORM_INLINE RowIndex locate(uint32_t row) const {
    const uint32_t above = inner.quotient(row);
    const uint32_t outer = middle.quotient(above);
    return {outer, above - outer * middle.value, row - above * inner.value};
  }
  FUSEDNORM_INLINE uint32_t number_of(const RowIndex& index) const {
    return index.outer * number_strides[0] + index.middle * number_strides[1] +
           index.inner * number_strides[2];
  }
};

// How an operand's values relate to the elements of x.
enum class Placement : int32_t {
  kScalar,      // It is one value, or it is absent.
  kOnePerRow,   // It has one value for all the columns of a row, as DropPath's factor does.
  kShared,      // It has values along a row, and several rows may share them.
  kQuads,       // It is shared, and the kernels read at most four elements of it at a time.
  kFullSize,    // It has a value for every element.
  kTransposed,  // It is full-size, and its adjacent elements belong to adjacent rows.
};

// One tensor of a call. Its strides are in bytes, and are zero where it is broadcast.
struct Operand {
  char* data = nullptr;  // This is null when the call has no such operand.
  // Rows that start before this address are contiguous, and the whole aligned vectors that cover
  // them do not reach past the tensor's end.
  uintptr_t covered_to = 0;
  int64_t row_strides[kRowDims] = {};
  int64_t column_stride = 0;
  DType dtype = DType::kFloat32;
  Placement placement = Placement::kScalar;
  int shared_offset = 0;  // Where a full-size operand's copy starts within a buffer.

  FUSEDNORM_INLINE explicit operator bool() const { return data != nullptr; }
  FUSEDNORM_INLINE bool is_full_size() const { return placement >= Placement::kFullSize; }
  FUSEDNORM_INLINE bool is_one_per_row() const { return placement == Placement::kOnePerRow; }
  FUSEDNORM_INLINE char* row(const RowIndex& index) const {
    return data + index.outer * row_strides[0] + index.middle * row_strides[1] +
           index.inner * row_strides[2];
  }
};

// Whether the operand has one row for each cohort, and those lie back to back in their order.
inline bool has_dense_rows(const Operand& operand, const Shape& shape, uint32_t cohort_rows) {
  const uint32_t inside[] = {shape.rows, shape.middle.value * shape.inner.value, shape.inner.value,
                             1};
  for (int dim = 0; dim < kRowDims; ++dim) {
    const int64_t cohorts = inside[dim + 1] / cohort_rows;
    if (inside[dim] > inside[dim + 1] &&
        operand.row_strides[dim] != cohorts * shape.width * size_of(operand.dtype))
      return false;
  }
  return true;
}

// How a block divides its work. In the column kernels `threads` split the channels, and `rows`
// counts the lanes that lie along adjacent rows.
struct Tile {
  int vectors = 0;  // How many vectors of a row each thread has.
  int threads = 0;  // Those of a block that share a row: a power of two up to 32, or a multiple.
  int rows = 1;     // How many rows a block has at a time.
  int cluster = 1;  // How many blocks share a row.
  int buffers = 1;  // How many tiles shared memory holds at once; 0 if operands do not wait there.
  int blocks_per_multiprocessor = 1;  // Only persistent kernels use this.
};

// The layout of dynamic shared memory, in bytes. It starts with the block's scratch and the partial
// sums of the reductions. Then each warp has a region, with one buffer for each tile in flight.
struct SharedLayout {
  int row_shares = 0;  // How many partial sums a row has: one from each warp, in every block.
  // Prefetches land here for aligned rows. Unaligned forward keeps the ends of the weight and the
  // bias here, and column backward the tile's statistics.
  int extra_offset = 0;
  int prefetch_words = 0;       // For each thread and each prefetched operand.
  int slots_offset = 0;         // Where the first warp's region starts.
  int stats_offset = 0;         // Where the rows' statistics lie within a buffer.
  int buffer_bytes = 0;         // The size of one buffer of one warp.
  int sums_offset = 0;          // Column backward keeps its sums for each channel here.
  int cluster_sums_offset = 0;  // The column kernels receive the other blocks' row sums here.
  int tiles_offset = 0;         // Where the transposed inputs' tiles start.
  int tiles_bytes = 0;          // The size of those tiles for one buffer.
  int bytes = 0;
};

// A transposed input moves in pieces of adjacent rows. In its tile, a vector's columns lie side by
// side for each piece. The padding spreads a warp's copies, and its reads, over the banks.
constexpr int kTransposedPieceBytes = 8;
FUSEDNORM_INLINE constexpr int transposed_piece_pitch(int vector_size) {
  return (vector_size + 2) * kTransposedPieceBytes;
}
FUSEDNORM_INLINE constexpr int transposed_vector_pitch(int vector_size, int column_bytes) {
  return column_bytes / kTransposedPieceBytes * transposed_piece_pitch(vector_size) +
         kTransposedPieceBytes;
}

// Forward: each of the first `blocks` blocks asks L2 for the tile of x that lies `lead` further on.
struct Lookahead {
  uint32_t blocks = 0, lead = 0, tile_bytes = 0;
};

// How a persistent block that runs ahead of the others is held back: see device/ring.cuh.
struct Pace {
  float cycles = 0.f;         // How long it idles for each step of its lead.
  float slack = 0.f;          // How many steps of lead do not count.
  bool synchronises = false;  // Whether steps need an extra barrier to keep the warps together.
  uint32_t blocks = 0;        // The blocks before this index are paced, and the others run freely.
};

struct KernelHeader {
  Shape shape;
  Tile tile;
  SharedLayout shared;
  // The blocks before this index prefetch the weight and the bias. Forward reads it as it starts,
  // so it lies beside the tile: one more miss in the constant cache would delay the call.
  uint32_t cold_blocks = 0;
  int unspread_threads = 0;  // In a spread kernel, the threads that the row usually has.
  int halved_vectors = 0;    // If the row's usual tile is halved, its vectors, and otherwise 0.
  Pace pace;
  Options options;
  int piece_rows = 0;  // In unaligned column kernels, this many adjacent rows move in one access.
  Operand stats;
};

struct KernelParams : KernelHeader, PerOperand<Operand> {};

// The dtype to which each of the norm's own intermediate results is rounded. With fp32 it stays as
// it is, which is the default.
struct Rounding {
  DType normed = DType::kFloat32;    // n
  DType weighted = DType::kFloat32;  // n * weight
  DType affine = DType::kFloat32;    // n * weight + bias, when a stage goes on to use it
  DType result = DType::kFloat32;    // The result, before it is converted to the output's dtype
};

struct ForwardBase : KernelParams {
  Rounding rounding;
  Lookahead lookahead;
  Operand out;
};

// A *cohort* is a run of rows that have the same parameters, and so share their column sums. A crew
// is a set of persistent blocks that deal out the same stretch of each cohort's rows among them,
// round-robin (families/crews.cpp). In the column kernels its rows are whole tiles.
struct Crew {
  uint32_t first_block = ~0u, first_slice = 0, first_row = 0;
  uint32_t rows = 0;
  Divisor slices;     // How many blocks it has in each cohort.
  Divisor step_rows;  // How many rows those blocks take between them in one step.
};

// Each block's column sums. Each `slices` consecutive ones belong to one cohort.
struct Partials {
  float* sums[kColumnSums] = {};  // Each is [block][pitch], or null if no gradient needs that sum.
  // When a block has a whole cohort, `sums` may point at the gradients themselves, which have these
  // dtypes.
  DType dtypes[kColumnSums] = {};
  int pitch = 0;  // What lies between the width and the pitch is unspecified, and may be NaN.
  uint32_t cohort_rows = 0;
  Divisor slices;

  FUSEDNORM_INLINE float* of_block(int sum, uint32_t block) const {
    return sums[sum] + int64_t{block} * pitch;
  }
};

// The arguments of a `kPaired` kernel. The blocks from `second_block` on run the second call.
template <class Params>
struct Pair {
  uint32_t second_block;
  Params first, second;
};

// Here `x` is what forward normalised, which may be a result of its first stages.
struct BackwardBase : KernelParams {
  Partials partials;
  Crew crews[2];  // The second may be absent.
  Operand grad_out;
  PerOperand<Operand> grad;
  // A segmented plan's first launch writes each row's sums here, as [row][segment][2], and the
  // second reads them.
  float* segment_sums = nullptr;
  bool has_segment_sums = false;
};

}  // namespace fusednorm
