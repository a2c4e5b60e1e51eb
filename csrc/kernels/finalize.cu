// Turns the blocks' partial column sums into gradients, adding them in a fixed order.
#include "device/pack.cuh"

namespace fusednorm {
namespace {

constexpr int N = kFinalizeColumns;
using Quad = Pack<kMixed, N>;

// One block's contribution to `column` and the three after it.
FUSEDNORM_DEVICE Values<N> term_at(const FinalizeParams& p, const FinalizeJob::Term& term,
                                   uint32_t block, int column) {
  const float* source = term.sums + int64_t{block} * p.partials.pitch + column;
  const Values<N> sums =
      Quad::unpack(Quad::load(reinterpret_cast<const char*>(source), kMixed), kMixed);
  if (!term.factor) return sums;
  const char* row =
      term.factor.row(p.shape.locate(p.partials.slices.quotient(block) * p.partials.group_rows));
  return sums * tabulate<N>([&](int i) {
           if (column + i >= p.shape.width) return 0.f;
           return load_element(term.factor, row, column + i) + term.offset;
         });
}

FUSEDNORM_DEVICE Values<N> sum_terms(const FinalizeParams& p, const FinalizeJob& job, uint32_t kept,
                                     int column, uint32_t first, uint32_t step) {
  // The loads of a batch are independent, so their latencies overlap.
  constexpr int kBatch = 5;
  const uint32_t count = job.outer * job.inner.value;
  Values<N> total = splat<N>(0.f);
#pragma unroll 1
  for (const FinalizeJob::Term& term : job.terms) {
    if (!term.sums) continue;
#pragma unroll 1
    for (uint32_t start = first; start < count; start += kBatch * step) {
      Values<N> batch[kBatch] = {};
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const uint32_t i = start + k * step;
        if (i >= count) continue;
        const uint32_t outer = job.inner.quotient(i);
        batch[k] = term_at(p, term, i + (outer * (job.kept - 1) + kept) * job.inner.value, column);
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) total = total + batch[k];
    }
  }
  return total;
}

// The grid is (output rows * column blocks, jobs).
FUSEDNORM_KERNEL(kFinalizeThreads, 1) finalize(FUSEDNORM_PARAMS(FinalizeParams) p) {
  const FinalizeJob& job = p.jobs[blockIdx.y];
  const uint32_t kept = job.column_blocks.quotient(blockIdx.x);
  const int first_column = (blockIdx.x - kept * job.column_blocks.value) * job.lanes * N;
  const int lane_bits = __ffs(job.lanes) - 1;
  const int depth = kFinalizeThreads >> lane_bits;
  const int column = first_column + (threadIdx.x & (job.lanes - 1)) * N;
  arch::wait_for_previous_kernel();
  if (kept >= job.kept) return;

  float* shares = reinterpret_cast<float*>(arch::shared_memory());
  if (column < p.shape.width) {
    const Values<N> share = sum_terms(p, job, kept, column, threadIdx.x >> lane_bits, depth);
    reinterpret_cast<Bits*>(shares)[threadIdx.x] = Quad::pack(share, kMixed);
  }
  arch::sync_block();

  const uint32_t group = p.partials.slices.quotient(kept * job.inner.value);
  char* row = job.out.row(p.shape.locate(group * p.partials.group_rows));
  for (int i = threadIdx.x; i < job.lanes * N && first_column + i < p.shape.width;
       i += kFinalizeThreads) {
    float total = 0.f;
#pragma unroll 8
    for (int k = 0; k < depth; ++k) total += shares[k * job.lanes * N + i];
    Scalar::store(row + (first_column + i) * job.out.column_stride,
                  Scalar::pack({total}, job.out.dtype), job.out.dtype);
  }
}

}  // namespace

const void* finalize_kernel() { return reinterpret_cast<const void*>(finalize); }

}  // namespace fusednorm
