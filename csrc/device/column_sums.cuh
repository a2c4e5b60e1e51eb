// The sums over rows that parameter gradients need, for the columns that one thread owns.
#pragma once

#include "device/row.cuh"

namespace fusednorm {

FUSEDNORM_DEVICE float* block_partial(const Partials& partials, int sum) {
  return partials.sums[sum] + int64_t{blockIdx.x} * partials.pitch;
}

// In registers, until the block folds its rows into one partial.
template <int N, int kVectors>
class ColumnSums {
 public:
  FUSEDNORM_DEVICE ColumnSums(const BackwardParams& p, ColumnSum which) : p_(p), which_(which) {}

  FUSEDNORM_DEVICE void add(const Spot& spot, const Values<N>& a, const Values<N>& b, bool) {
    sums_[spot.vector] = multiply_add(a, b, sums_[spot.vector]);
  }

  // Every thread of the block must call this, after its last row: it reuses the slots.
  FUSEDNORM_DEVICE void finish() const {
    if (!p_.partials.sums[which_]) return;
    float4* all = reinterpret_cast<float4*>(arch::shared_memory() + p_.shared.slots_offset);
    const int quads = kVectors * blockDim.x * N / 4;
    arch::sync_block();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        all[threadIdx.y * quads + ((first_vector(kVectors) + v * run_lanes()) * N + i) / 4] = {
            sums_[v][i], sums_[v][i + 1], sums_[v][i + 2], sums_[v][i + 3]};
      }
    }
    arch::sync_block();
    const int first = blockIdx.y * quads * 4;
    float* partial = arch::as_global(block_partial(p_.partials, which_));
#pragma unroll 1
    for (int quad = thread_in_block(); quad < quads && first + quad * 4 < p_.shape.width;
         quad += blockDim.x * blockDim.y) {
      float4 total = all[quad];
#pragma unroll 4
      for (int row = 1; row < static_cast<int>(blockDim.y); ++row) {
        const float4 next = all[row * quads + quad];
        total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
      }
      *reinterpret_cast<float4*>(partial + first + quad * 4) = total;
    }
  }

 private:
  const BackwardParams& p_;
  ColumnSum which_;
  Values<N> sums_[kVectors] = {};
};

// A streamed row has too many columns for registers, and a block to itself, so the sums grow in the
// block's partial.
template <int N>
class ColumnSums<N, 0> {
 public:
  FUSEDNORM_DEVICE ColumnSums(const BackwardParams& p, ColumnSum which) : p_(p), which_(which) {}

  FUSEDNORM_DEVICE void add(const Spot& spot, const Values<N>& a, const Values<N>& b,
                            bool first_row) {
    if (!p_.partials.sums[which_] || spot.remaining <= 0) return;
    struct alignas(kVectorBytes) Aligned : Values<N> {};
    auto* sums = reinterpret_cast<Aligned*>(
        arch::as_global(block_partial(p_.partials, which_) + spot.column));
    Aligned before{};
    if (!first_row) before = *sums;
    *sums = Aligned{multiply_add<N>(a, b, before)};
  }

  FUSEDNORM_DEVICE void finish() const {}

 private:
  const BackwardParams& p_;
  ColumnSum which_;
};

}  // namespace fusednorm
