// summed = residual + x * branch_scale, which is stored, and normalised in x's place.
#pragma once

#include "stages/stage.cuh"

namespace fusednorm {

// With `kTrains`, backward gives branch_scale its gradient.
template <class Row, bool kTrains>
struct Add : Hooks<Row> {
  using P = typename Row::Pack;
  using Vector = typename Row::Vector;

  template <class Visit>
  static FUSEDNORM_DEVICE void inputs(const ForwardParams& p, Visit visit) {
    if (p.residual) visit(p.residual), visit(p.branch_scale);
  }

  using Hooks<Row>::prefetch;
  static FUSEDNORM_DEVICE void prefetch(const ForwardParams& p, const Row& row) {
    if (p.residual) row.prefetch(row.cursor(p.branch_scale), kBranchScalePrefetch);
  }

  static FUSEDNORM_DEVICE const Operand* prepare(const ForwardParams& p, const Row& row,
                                                 const Operand* x) {
    if (!p.residual) return x;
    const Cursor branch_scale = row.cursor(p.branch_scale), summed = row.cursor(p.summed);
    row.for_each_vector([&](const Coordinate& at) {
      Vector branch = row.read(*x, at);
      const Vector residual = row.read(p.residual, at);
      if (p.branch_scale) {
        branch = P::round(branch * row.read_either(branch_scale, at), p.rounding.branch);
      }
      row.keep(p.summed, at, row.write(summed, at, residual + branch));
    });
    if constexpr (Row::kIsStreaming) arch::sync_warp();
    return &p.summed;
  }

  template <class Visit>
  static FUSEDNORM_DEVICE void inputs(const BackwardParams& p, Visit visit) {
    visit(p.grad_summed), visit(p.branch_scale);
    if constexpr (kTrains) visit(p.branch);
  }

  template <class Affine, class Sum>
  FUSEDNORM_DEVICE Vector through_before(const Site<Row>& s, Vector grad, Affine, Sum sum) const {
    if (s.p.grad_summed) grad = grad + s.read(s.p.grad_summed);
    s.write(s.p.grad.residual, grad);
    if (kTrains && s.p.branch) {
      const Vector product = grad * s.read(s.p.branch);
      if (s.p.branch_scale.staged()) {
        s.write(s.p.grad.branch_scale, product);
      } else {
        sum(kBranchSum, product);
      }
    }
    return s.p.branch_scale ? grad * s.row.read_either(s.row.cursor(s.p.branch_scale), s.at) : grad;
  }
};

}  // namespace fusednorm
