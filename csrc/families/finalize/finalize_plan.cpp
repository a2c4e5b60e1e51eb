// Decides whether a backward call needs the finalize kernel, and divides that kernel's work.
#include <algorithm>
#include <stdexcept>

#include "families/finalize/finalize.h"

namespace fusednorm {
namespace {

// Views the cohorts as [outer][kept][inner], where `job.out` varies along the kept dimensions.
void split_blocks(FinalizeJob& job, const Shape& shape, const Partials& partials) {
  const uint32_t sizes[] = {shape.rows / shape.middle.value / shape.inner.value, shape.middle.value,
                            shape.inner.value};
  uint32_t inner_rows = 1;
  for (int dim = kRowDims - 1; dim >= 0; --dim) {
    if (job.out.row_strides[dim] == 0) {
      (job.kept == 1 ? inner_rows : job.outer) *= sizes[dim];
    } else if (job.outer == 1) {
      job.kept *= sizes[dim];
    } else {
      throw std::invalid_argument(
          "fusednorm: a broadcast operand must vary along adjacent dimensions");
    }
  }
  job.inner = Divisor(inner_rows / partials.cohort_rows * partials.slices.value);
}

// Each thread adds about five partial sums. A warp reads whole 128-byte lines, unless the rows are
// so narrow that this would leave most multiprocessors idle.
void split_threads(FinalizeJob& job, int width) {
  const int64_t depth = ceil_div(int64_t{job.outer} * job.inner.value, 5);
  const int deepest = int64_t{job.kept} * width <= 2048 ? 128 : 32;
  job.lanes = kFinalizeThreads / power_of_two_above(std::min<int64_t>(depth, deepest));
  job.column_blocks = Divisor(ceil_div(width, job.lanes * kFinalizeColumns));
}

}  // namespace

bool sum_into_gradients(const SummedGradients& gradients, const Shape& shape, uint32_t blocks,
                        Partials& partials) {
  if (partials.slices.value > 1) return false;
  Partials direct = partials;
  direct.pitch = 0;
  for (const SummedGradient& gradient : gradients) {
    const Operand& out = *gradient.out;
    const SummedGradient::Term& term = gradient.terms[0];
    if (gradient.count > 1 || term.has_factor() || direct.sums[term.sum]) return false;
    // The pitch is counted in floats, and all the sums share it.
    const int pitch = shape.width / (sizeof(float) / size_of(out.dtype));
    const bool pitches_differ = blocks > 1 && direct.pitch && direct.pitch != pitch;
    if (pitches_differ || !has_dense_rows(out, shape, partials.cohort_rows)) return false;
    direct.sums[term.sum] = reinterpret_cast<float*>(out.data);
    direct.dtypes[term.sum] = out.dtype;
    direct.pitch = pitch;
  }
  partials = direct;
  return true;
}

void plan_finalize(const SummedGradients& gradients, const Shape& shape, const Partials& partials,
                   FinalizeParams& finalize) {
  for (const SummedGradient& gradient : gradients) {
    FinalizeJob* job = &finalize.jobs[finalize.count++];
    job->shape = shape;
    job->partials = partials;
    job->out = *gradient.out;
    for (int i = 0; i < gradient.count; ++i) {
      const SummedGradient::Term& term = gradient.terms[i];
      job->terms[i] = {partials.sums[term.sum], term.factor ? *term.factor : Operand{},
                       term.offset};
    }
    split_blocks(*job, shape, partials);
    split_threads(*job, shape.width);
  }
}

}  // namespace fusednorm
