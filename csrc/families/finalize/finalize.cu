// Turns the blocks' partial column sums into gradients, adding them in a fixed order.
#include "device/pack.cuh"
#include "families/finalize/finalize.h"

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

FUSEDNORM_DEVICE Values<N> factor_of(const FinalizeJob& job, const FinalizeJob::Term& term,
                                     uint32_t block, int column) {
  const char* row = term.factor.row(
      job.shape.locate(job.partials.slices.quotient(block) * job.partials.cohort_rows));
  return tabulate<N>([&](int i) {
    if (column + i >= job.shape.width) return 0.f;
    return load_element(term.factor, row, column + i) + term.offset;
  });
}

// Waits for the previous kernel before its first load.
FUSEDNORM_DEVICE Values<N> sum_term(const FinalizeJob& job, const FinalizeJob::Term& term,
                                    const Share& share) {
  // The loads of a batch are independent, so their latencies overlap.
  constexpr int kBatch = 5;
  const uint32_t count = job.outer * job.inner.value;
  const auto block = [&](uint32_t i) {
    return i + (job.inner.quotient(i) * (job.kept - 1) + share.kept) * job.inner.value;
  };
  const auto source = [&](uint32_t i) {
    const uint64_t start = uint64_t{block(i)} * static_cast<unsigned>(job.partials.pitch);
    return reinterpret_cast<const char*>(term.sums + share.column + start);
  };
  const auto load = [](const char* from) { return Quad::unpack(Quad::load(from, kMixed), kMixed); };
  Values<N> total = splat<N>(0.f);
  if (term.factor) {
    arch::wait_for_previous_kernel();
#pragma unroll 1
    for (uint32_t i = share.first; i < count; i += share.step) {
      total = total + load(source(i)) * factor_of(job, term, block(i), share.column);
    }
    return total;
  }
#pragma unroll 1
  for (uint32_t start = share.first; start < count; start += kBatch * share.step) {
    const char* sources[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) sources[k] = source(start + k * share.step);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) arch::have_ready(sources[k]);
    arch::wait_for_previous_kernel();
    Values<N> batch[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (start + k * share.step < count) batch[k] = load(sources[k]);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) total = total + batch[k];
  }
  return total;
}

// The grid is (output rows * column blocks, jobs).
FUSEDNORM_KERNEL(kFinalizeThreads, 1) finalize(FUSEDNORM_PARAMS(FinalizeParams) p) {
  // This kernel is over sooner than the next one can be launched.
  arch::admit_next_kernel();
  const FinalizeJob& job = p.jobs[blockIdx.y];
  const uint32_t kept = job.column_blocks.quotient(blockIdx.x);
  if (kept >= job.kept) return arch::wait_for_previous_kernel();
  const int lanes = arch::opaque(job.lanes), lane_bits = __ffs(lanes) - 1;
  const int first_column = (blockIdx.x - kept * job.column_blocks.value) * lanes * N;
  const int thread = arch::opaque(threadIdx.x);
  const Share share{kept, static_cast<uint32_t>(thread >> lane_bits),
                    unsigned{kFinalizeThreads} >> lane_bits,
                    first_column + (thread & (lanes - 1)) * N};
  const uint32_t cohort = job.partials.slices.quotient(kept * job.inner.value);
  // At the end each thread stores one column, or several that are this far apart.
  const int64_t out_step = kFinalizeThreads * job.out.column_stride;
  char* out = job.out.row(job.shape.locate(cohort * job.partials.cohort_rows)) +
              (first_column + thread) * job.out.column_stride;
  const int columns =
      job.shape.width - first_column < lanes * N ? job.shape.width - first_column : lanes * N;
  const auto dtype = static_cast<DType>(arch::opaque(static_cast<int>(job.out.dtype)));
  float* shares = reinterpret_cast<float*>(arch::opaque_shared(arch::shared_memory()));
  const bool two_terms = job.terms[1].sums;
  arch::have_ready(out);

  Values<N> total = splat<N>(0.f);
  if (share.column < job.shape.width) {
#pragma unroll 1
    for (int t = 0; t <= two_terms; ++t) total = total + sum_term(job, job.terms[t], share);
  }
  arch::wait_for_previous_kernel();
#pragma unroll 1
  for (int mask = lanes; mask < kWarpSize; mask *= 2) {
    const float2 low = arch::shuffle_xor({total[0], total[1]}, mask);
    const float2 high = arch::shuffle_xor({total[2], total[3]}, mask);
    total = total + Values<N>{{low.x, low.y, high.x, high.y}};
  }
  reinterpret_cast<Bits*>(shares)[thread] = Quad::pack(total, kMixed);
  arch::sync_block();

  constexpr int kWarps = kFinalizeThreads / kWarpSize;
#pragma unroll 1
  for (int i = thread; i < columns; i += kFinalizeThreads, out += out_step) {
    float sum = 0.f;
    if (lanes <= kWarpSize) {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += shares[warp * kWarpSize * N + i];
    } else {
#pragma unroll 1
      for (int at = i; at < kFinalizeThreads * N; at += lanes * N) sum += shares[at];
    }
    Scalar::store(out, Scalar::pack({sum}, dtype), dtype);
  }
}

}  // namespace

const void* finalize_kernel() { return reinterpret_cast<const void*>(finalize); }

}  // namespace fusednorm
