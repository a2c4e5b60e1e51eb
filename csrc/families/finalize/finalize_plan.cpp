#include <algorithm>
#include <stdexcept>

#include "families/plan.h"

namespace fusednorm {
namespace {

// Views the groups as [outer][kept][inner], where `job.out` varies along the kept dimensions.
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
  job.inner = Divisor(inner_rows / partials.group_rows * partials.slices.value);
}

bool shares_scale(const BackwardParams& p) { return p.scale && !p.scale.staged(); }

// The gradient that is made of one sum alone, if the modulation has no weight or bias beside it.
const Operand& gradient_of(const BackwardParams& p, int sum) {
  if (sum == kBranchSum) return p.grad.pre_bias ? p.grad.pre_bias : p.grad.branch_scale;
  if (shares_scale(p)) return sum == kNormedSum ? p.grad.scale : p.grad.shift;
  return sum == kNormedSum ? p.grad.weight : p.grad.bias;
}

}  // namespace

bool sum_into_gradients(BackwardParams& p, const Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  const bool has_factors = shares_scale(p) && (p.weight || p.bias);
  if (plan.slices > 1 || variant.family != Family::kRowBackward || variant.access & kUnaligned ||
      has_factors)
    return false;
  Partials direct = p.partials;
  direct.pitch = 0;
  for (int sum = 0; sum < kColumnSums; ++sum) {
    if (!p.needs(sum)) continue;
    const Operand& gradient = gradient_of(p, sum);
    const int pitch = p.shape.width / (sizeof(float) / size_of(gradient.dtype));
    const bool pitches_differ = plan.blocks > 1 && direct.pitch && direct.pitch != pitch;
    if (pitches_differ || !has_dense_rows(gradient, p.shape, p.partials.group_rows)) return false;
    direct.sums[sum] = reinterpret_cast<float*>(gradient.data);
    direct.dtypes[sum] = gradient.dtype, direct.pitch = pitch;
  }
  p.partials = direct;
  return true;
}

// With A the sum of g * n and B that of g over a group, and s its scale:
//   weight: s A    bias: s B    scale: weight A + bias B    shift: B
// A scale that differs in every row is already part of g.
unsigned plan_finalize(const BackwardParams& p, FinalizeParams& finalize) {
  using Term = FinalizeJob::Term;
  float* const* sums = p.partials.sums;
  const Operand scale = shares_scale(p) ? p.scale : Operand{};
  unsigned count = 0;
  const auto add = [&](const Operand& out, const Term& first, const Term& second = {}) {
    if (!is_summed(out)) return;
    FinalizeJob& job = finalize.jobs[count++];
    job.out = out;
    job.terms[0] = first;
    job.terms[1] = second;
    split_blocks(job, p.shape, p.partials);
    // Threads add about five partial sums each. A warp reads whole 128-byte lines, unless the rows
    // are so narrow that this would leave most multiprocessors idle.
    const int64_t depth = ceil_div(int64_t{job.outer} * job.inner.value, 5);
    const int deepest = int64_t{job.kept} * p.shape.width <= 2048 ? 128 : 32;
    job.lanes = kFinalizeThreads / power_of_two_above(std::min<int64_t>(depth, deepest));
    job.column_blocks = Divisor(ceil_div(p.shape.width, job.lanes * kFinalizeColumns));
  };
  add(p.grad.weight, {sums[kNormedSum], scale, p.options.scale_offset});
  add(p.grad.bias, {sums[kGradSum], scale, p.options.scale_offset});
  add(p.grad.scale, {sums[kNormedSum], p.weight, p.options.weight_offset},
      p.bias ? Term{sums[kGradSum], p.bias, 0.f} : Term{});
  add(p.grad.shift, {sums[kGradSum], {}, 0.f});
  add(p.grad.branch_scale, {sums[kBranchSum], {}, 0.f});
  add(p.grad.pre_bias, {sums[kBranchSum], {}, 0.f});
  finalize.shape = p.shape;
  finalize.partials = p.partials;
  return count;
}

}  // namespace fusednorm
