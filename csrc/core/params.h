// The arguments of the kernels. Shared by host and device code; free of torch and CUDA headers.
#pragma once

#include "core/call.h"

#ifdef __CUDACC__
#define FUSEDNORM_INLINE __host__ __device__ __forceinline__
#else
#define FUSEDNORM_INLINE inline
#endif

namespace fusednorm {

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;
constexpr int kSectorBytes = 32;
constexpr int kRowDims = 3;
constexpr int kMaxStages = 4;
constexpr int kBlockScratchBytes = 96;
constexpr int64_t kMaxRows = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxWidth = int64_t{1} << 30;

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };

FUSEDNORM_INLINE constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Division by a run-time constant, as a multiply and a shift. Exact for numerators below 2^31.
struct Divisor {
  uint32_t value = 1;
  uint32_t multiplier = 1u << 31;
  uint32_t shift = 31;

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : value(divisor) {
    while ((uint64_t{1} << (shift - 31)) < divisor) ++shift;
    multiplier = static_cast<uint32_t>(((uint64_t{1} << shift) + divisor - 1) / divisor);
  }
  FUSEDNORM_INLINE uint32_t quotient(uint32_t numerator) const {
    return static_cast<uint32_t>((uint64_t{numerator} * multiplier) >> shift);
  }
};

struct RowIndex {
  uint32_t outer, middle, inner;
};

// A tensor as the kernels see it: up to three dimensions of rows, each of `width` columns.
struct Shape {
  uint32_t rows = 0;
  int width = 0;
  float inverse_width = 0.f;
  Divisor middle, inner;

  FUSEDNORM_INLINE RowIndex locate(uint32_t row) const {
    const uint32_t above = inner.quotient(row);
    const uint32_t outer = middle.quotient(above);
    return {outer, above - outer * middle.value, row - above * inner.value};
  }
};

// One tensor of a call. Strides are in bytes, and zero where it is broadcast. Keep it small:
// every launch passes a dozen or more, and a decode step shows their size.
struct Operand {
  char* data = nullptr;  // Null when the call has no such operand.
  // Rows that start before this are contiguous, and whole aligned vectors that cover them do not
  // reach past the tensor's end.
  uintptr_t covered_to = 0;
  int64_t row_strides[kRowDims] = {};
  int64_t column_stride = 0;
  DType dtype = DType::kFloat32;
  // Where it is staged in shared memory. Negative if it has no value for every element of x.
  int slot = -1;

  FUSEDNORM_INLINE explicit operator bool() const { return data != nullptr; }
  FUSEDNORM_INLINE bool staged() const { return slot >= 0; }
  FUSEDNORM_INLINE char* row(const RowIndex& index) const {
    return data + index.outer * row_strides[0] + index.middle * row_strides[1] +
           index.inner * row_strides[2];
  }
};

// DropPath's factor, say.
FUSEDNORM_INLINE bool is_one_to_a_row(const Operand& operand) {
  return operand && !operand.staged() && operand.column_stride == 0;
}

// How a block divides its work. In the column kernels `threads` split the channels and `rows`
// counts the lanes that lie along adjacent rows.
struct Tile {
  int vectors = 0;  // Per thread.
  int threads = 0;  // Per row in one block: a power of two up to 32, else a multiple of 32.
  int rows = 1;     // Per block.
  int cluster = 1;  // Blocks that share a row.
  int stages = 1;   // Tiles that shared memory holds at once; 0 if operands are held or reread.
  int blocks_per_multiprocessor = 1;  // Persistent kernels only.
};

// Dynamic shared memory, in bytes: block scratch, reduction shares, then one region of slots per
// warp.
struct SharedLayout {
  int row_shares = 0;  // Partial sums of one row: a pair from each of its warps, in every block.
  // Aligned rows: where prefetches land. Unaligned forward: the ends of the weight and bias. Column
  // backward: the tile's statistics.
  int extra_offset = 0;
  int prefetch_words = 0;  // Per thread and prefetched operand.
  int slots_offset = 0;
  int stats_offset = 0;  // Of the row statistics, within a stage.
  int stage_bytes = 0;   // Per warp.
  int sums_offset = 0;   // Column backward: the per-channel sums.
  int mail_offset = 0;   // Columns: each row's sums, from every block of the cluster.
  int tiles_offset = 0, tiles_bytes = 0;  // Of the transposed inputs' tiles, for each stage.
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

// Each of the first `blocks` blocks starts the tile of x that lies `lead` further on its way to L2.
struct Lookahead {
  uint32_t blocks = 0, lead = 0, tile_bytes = 0;
};

// How a persistent block that runs ahead of the others is held back.
struct Pace {
  float cycles = 0.f;         // To idle for each step of lead.
  float slack = 0.f;          // Steps of lead that do not count.
  bool synchronises = false;  // Whether steps need a barrier added to keep the warps together.
  uint32_t blocks = 0;        // The first ones, which are paced. The others run freely.
};

// The dtype that each intermediate is rounded to; fp32 leaves it as it is.
struct Rounding {
  DType dropped = DType::kFloat32;    // dropout(x), and x * branch_gain
  DType branch = DType::kFloat32;     // x * branch_scale
  DType normed = DType::kFloat32;     // n
  DType weighted = DType::kFloat32;   // n * weight
  DType affine = DType::kFloat32;     // n * weight + bias
  DType factor = DType::kFloat32;     // 1 + scale
  DType modulated = DType::kFloat32;  // ... * (1 + scale)
  DType cosine = DType::kFloat32;     // ... * cos
  DType sine = DType::kFloat32;       // ... * sin
  DType result = DType::kFloat32;     // Before the conversion to the output's dtype.
};

// Whether x + pre_bias is rounded to x's dtype.
FUSEDNORM_INLINE bool rounds_biased(const Options& options) {
  return options.biased_dtype != TorchDType::kNone;
}

struct KernelHeader {
  Shape shape;
  Tile tile;
  SharedLayout shared;
  // Forward reads these two as it starts, when one more constant cache miss would delay the call.
  uint32_t cold_blocks = 0;  // The first blocks, which prefetch the weight and bias.
  Lookahead lookahead;
  Pace pace;
  Options options;
  int rotary_width = 0;
  Divisor head;             // The columns after which the rotation starts again.
  uint32_t drop_below = 0;  // Dropout zeroes an element whose random word is less.
  float kept_scale = 0.f;
  int piece_rows = 0;  // Unaligned columns: how many adjacent rows move in one access.
  float most_rstd = 0.f, inverse_gain = 0.f;  // L2 norm: 1 / eps, and 1 / gain or else 0.
  Operand stats;
};

struct KernelParams : KernelHeader, PerOperand<Operand> {};

constexpr int kScaleGroup = 128;
// The least normal fp32 number. Its reciprocal is finite, so a row of zeros stays zeros.
constexpr float kLeastScale = 0x1p-126f;

enum class Scaling : int32_t { kGiven, kPerRow, kPerGroup };

// FP8 output, in place of `out`. The values are contiguous, and rows are visited in their order.
struct Quantisation {
  char* values = nullptr;  // Null when the call has no such output.
  float* scales = nullptr;
  uint32_t row_stride = 0, group_stride = 0;  // Of the scales.
  uint32_t rounded_up = 0;  // The bits of a dynamic scale that are rounded away, upwards.
  Scaling scaling = Scaling::kGiven;
  bool e5m2 = false;  // Else e4m3.
};

struct ForwardParams : KernelParams {
  Rounding rounding;
  Operand out, summed;
  Quantisation quantisation;
};

// Sums over rows that backward gathers for each column, with g the gradient of n * weight + bias.
enum ColumnSum : int {
  kNormedSum,  // g * n
  kGradSum,    // g
  kBranchSum,  // the gradient of summed * the branch, or else pre_bias's gradient
  kColumnSums
};

// Persistent blocks that deal out the same stretch of each group's rows among them, round-robin. In
// the column kernels, its rows are whole tiles.
struct Crew {
  uint32_t first_block = ~0u, first_slice = 0, first_row = 0;
  uint32_t rows = 0;
  Divisor slices;     // Its blocks in each group.
  Divisor step_rows;  // What those take between them in a step.
};

// Each block's column sums, in fp32. Consecutive ones, `slices` of them, share a group: the rows
// that have the same weight, scale and branch_scale.
struct Partials {
  float* sums[kColumnSums] = {};  // [block][pitch]; null where no gradient needs the sum.
  // When a block has a whole group, its sums may be the gradients, and are written in their dtypes.
  DType dtypes[kColumnSums] = {};
  int pitch = 0;  // What lies between the width and the pitch is unspecified, and may be NaN.
  uint32_t group_rows = 0;
  Divisor slices;

  FUSEDNORM_INLINE float* of_block(int sum, uint32_t block) const {
    return sums[sum] + int64_t{block} * pitch;
  }
};

// Whether a gradient is made of column sums. The others have a value for every element or row.
inline bool is_summed(const Operand& gradient) {
  return gradient && !gradient.staged() && !is_one_to_a_row(gradient);
}

// `x` is what forward normalised: the sum, if there was a residual, and then `branch` is what was
// added.
struct BackwardParams : KernelParams {
  Partials partials;
  Crew crews[2];  // The second may be absent.
  Operand grad_out, grad_summed, branch;
  PerOperand<Operand> grad;
  float* segment_sums = nullptr;  // [row][segment][2]
  bool has_segment_sums = false;  // Else the launch writes them.

  bool needs(int sum) const {
    if (sum == kNormedSum) return grad.weight || is_summed(grad.scale);
    if (sum == kGradSum)
      return grad.bias || is_summed(grad.shift) || (is_summed(grad.scale) && bias);
    return is_summed(grad.branch_scale) || grad.pre_bias;
  }
};

// One gradient of a broadcast operand: the sum over blocks of sum * (factor + offset), for each of
// its terms. Blocks are viewed as [outer][kept][inner], with one output row per kept index.
struct FinalizeJob {
  struct Term {
    const float* sums = nullptr;
    Operand factor;  // 1 when absent.
    float offset = 0.f;
  };
  Operand out;
  Term terms[2];
  uint32_t outer = 1, kept = 1;
  Divisor inner;
  Divisor column_blocks;
  int lanes = 1;  // Threads along the columns, a power of two; the rest split the partial sums.
};

constexpr int kFinalizeThreads = 256;
constexpr int kFinalizeColumns = 4;  // Per thread.

constexpr int summed_operands() {
  int count = 0;
  for (const OperandInfo& operand : kOperands) {
    count += operand.role >= Role::kParameter && operand.role <= Role::kFactor;
  }
  return count;
}

struct FinalizeParams {
  Shape shape;
  Partials partials;
  FinalizeJob jobs[summed_operands()];
};

}  // namespace fusednorm
