// The finalize kernel adds the blocks' partial column sums in a fixed order, and so turns them into
// the gradients of the parameters without any atomic operation.
#pragma once

#include "stages/host.h"

namespace fusednorm {

// The work for one `SummedGradient`. The blocks that left the sums are viewed as
// [outer][kept][inner], and each kept index gives one row of the gradient.
struct FinalizeJob {
  struct Term {
    const float* sums = nullptr;
    Operand factor;  // Without one, the sums are taken as they are.
    float offset = 0.f;
  };
  Shape shape;
  Partials partials;
  Operand out;
  Term terms[2];
  uint32_t outer = 1, kept = 1;
  Divisor inner;
  Divisor column_blocks;
  // This power of two of the threads lie along the columns. The rest split the sums.
  int lanes = 1;
};

constexpr int kFinalizeThreads = 256;
constexpr int kFinalizeColumns = 4;  // For each thread.

struct FinalizeParams {
  FinalizeJob jobs[SummedGradients::kCapacity];
  unsigned count = 0;
};

const void* finalize_kernel();

// If each block has a whole cohort and each gradient is just one of its sums, finalize is not
// needed. This then points `partials` at the gradients themselves, and returns true.
bool sum_into_gradients(const SummedGradients& gradients, const Shape& shape, uint32_t blocks,
                        Partials& partials);

// Adds one job for each of the gradients.
void plan_finalize(const SummedGradients& gradients, const Shape& shape, const Partials& partials,
                   FinalizeParams& finalize);

}  // namespace fusednorm
