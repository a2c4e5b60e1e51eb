// Turns the blocks' partial column sums into gradients, adding them in a fixed order.
#include "device/pack.cuh"

namespace fusednorm {
namespace {

constexpr int N = kFinalizeColumns;
using Quad = Pack<kMixed, N>;

// The partials that one thread adds up: among the blocks that share output row `kept`, those of
// number `first`, `first + step` and so on.
struct Share {
  uint32_t kept, first, step;
  int column;
};

FUSEDNORM_DEVICE Values<N> factor_of(const FinalizeParams& p, const FinalizeJob::Term& term,
                                     uint32_t block, int column) {
  const char* row =
      term.factor.row(p.shape.locate(p.partials.slices.quotient(block) * p.partials.group_rows));
  return tabulate<N>([&](int i) {
    if (column + i >= p.shape.width) return 0.f;
    return load_element(term.factor, row, column + i) + term.offset;
  });
}

FUSEDNORM_DEVICE Values<N> sum_term(const FinalizeParams& p, const FinalizeJob& job,
                                    const FinalizeJob::Term& term, const Share& share) {
  // The loads of a batch are independent, so their latencies overlap.
  constexpr int kBatch = 5;
  const uint32_t count = job.outer * job.inner.value;
  const auto block = [&](uint32_t i) {
    return i + (job.inner.quotient(i) * (job.kept - 1) + share.kept) * job.inner.value;
  };
  const auto partial = [&](uint32_t i) {
    const float* source = term.sums + int64_t{block(i)} * p.partials.pitch + share.column;
    return Quad::unpack(Quad::load(reinterpret_cast<const char*>(source), kMixed), kMixed);
  };
  Values<N> total = splat<N>(0.f);
  if (term.factor) {
#pragma unroll 1
    for (uint32_t i = share.first; i < count; i += share.step) {
      total = total + partial(i) * factor_of(p, term, block(i), share.column);
    }
    return total;
  }
#pragma unroll 1
  for (uint32_t start = share.first; start < count; start += kBatch * share.step) {
    Values<N> batch[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (start + k * share.step < count) batch[k] = partial(start + k * share.step);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) total = total + batch[k];
  }
  return total;
}

// The grid is (output rows * column blocks, jobs).
FUSEDNORM_KERNEL(kFinalizeThreads, 1) finalize(FUSEDNORM_PARAMS(FinalizeParams) p) {
  const FinalizeJob& job = p.jobs[blockIdx.y];
  const uint32_t kept = job.column_blocks.quotient(blockIdx.x);
  const int lanes = job.lanes, lane_bits = __ffs(lanes) - 1;
  const int first_column = (blockIdx.x - kept * job.column_blocks.value) * lanes * N;
  const Share share{kept, threadIdx.x >> lane_bits, unsigned{kFinalizeThreads} >> lane_bits,
                    first_column + static_cast<int>(threadIdx.x & (lanes - 1)) * N};
  const uint32_t group = p.partials.slices.quotient(kept * job.inner.value);
  char* row = arch::keep_global(job.out.row(p.shape.locate(group * p.partials.group_rows)));
  if (kept >= job.kept) return arch::wait_for_previous_kernel();
  const bool two_terms = job.terms[1].sums;
  arch::wait_for_previous_kernel();

  Values<N> total = splat<N>(0.f);
  if (share.column < p.shape.width) {
#pragma unroll 1
    for (int t = 0; t <= two_terms; ++t) total = total + sum_term(p, job, job.terms[t], share);
  }
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    if (mask < lanes) continue;
    const float2 low = arch::shuffle_xor({total[0], total[1]}, mask);
    const float2 high = arch::shuffle_xor({total[2], total[3]}, mask);
    total = total + Values<N>{{low.x, low.y, high.x, high.y}};
  }
  float* shares = reinterpret_cast<float*>(arch::shared_memory());
  reinterpret_cast<Bits*>(shares)[threadIdx.x] = Quad::pack(total, kMixed);
  arch::sync_block();

  const int pitch = (lanes > kWarpSize ? lanes : kWarpSize) * N;
#pragma unroll 1
  for (int i = threadIdx.x; i < lanes * N && first_column + i < p.shape.width;
       i += kFinalizeThreads) {
    float sum = 0.f;
#pragma unroll
    for (int k = 0; k < kFinalizeThreads / kWarpSize; ++k) {
      if (k * pitch < kFinalizeThreads * N) sum += shares[k * pitch + i];
    }
    Scalar::store(row + (first_column + i) * job.out.column_stride,
                  Scalar::pack({sum}, job.out.dtype), job.out.dtype);
  }
}

}  // namespace

const void* finalize_kernel() { return reinterpret_cast<const void*>(finalize); }

}  // namespace fusednorm
