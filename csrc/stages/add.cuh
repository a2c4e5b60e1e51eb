// summed = residual + dropout(x) * branch_scale, which is stored, and normalised in x's place.
#pragma once

#include "stages/drop.cuh"

namespace fusednorm {

template <class Row, unsigned kStages>
struct Add : Hooks<Row> {
  static constexpr bool kDrops = kStages & kDrop, kTrains = kStages & kBranch;
  using P = typename Row::Pack;
  using Vector = typename Row::Vector;

  template <class Visit>
  static FUSEDNORM_DEVICE void inputs(const ForwardParams& p, Visit visit) {
    if (p.residual) visit(p.residual), visit(p.branch_scale);
  }

  using Hooks<Row>::prefetch;
  static FUSEDNORM_DEVICE void prefetch(const ForwardParams& p, const Row& row) {
    if (!p.residual || (kDrops && is_one_to_a_row(p.branch_scale))) return;
    row.prefetch(row.cursor(p.branch_scale), kBranchScalePrefetch);
  }

  static FUSEDNORM_DEVICE const Operand* prepare(const ForwardParams& p, const Row& row,
                                                 const Operand* x) {
    if (!p.residual) return x;
    const Cursor branch_scale = row.cursor(p.branch_scale), summed = row.cursor(p.summed);
    row.for_each_vector([&](const Coordinate& at) {
      Vector branch = row.read(*x, at);
      const Vector residual = row.read(p.residual, at);
      if constexpr (kDrops) branch = dropped(branch, p, row, at, p.rounding.dropped);
      if (p.branch_scale) {
        branch = P::round(branch * read_scale(row, branch_scale, at), p.rounding.branch);
      }
      const Bits rounded = row.write(summed, at, residual + branch);
      if (!is_exact(p)) row.keep(p.summed, at, rounded);
    });
    if constexpr (Row::kIsStreaming) arch::sync_warp();
    return is_exact(p) ? x : &p.summed;
  }

  // An unrounded sum has no room on chip, so each pass adds again.
  static FUSEDNORM_DEVICE auto before(const ForwardParams& p, const Row& row) {
    return [&](const Vector& x, const Coordinate& at) {
      return is_exact(p) ? x + row.read(p.residual, at) : x;
    };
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
    if constexpr (kDrops) grad = dropped(grad, s.p, s.row, s.at, DType::kFloat32);
    if (kTrains && s.p.branch) {
      const Vector product = grad * s.read(s.p.branch);
      if (s.p.branch_scale.staged()) {
        s.write(s.p.grad.branch_scale, product);
      } else {
        sum(kBranchSum, product);
      }
    }
    return s.p.branch_scale ? grad * read_scale(s.row, s.row.cursor(s.p.branch_scale), s.at) : grad;
  }

  template <class Total>
  static FUSEDNORM_DEVICE void finish(const BackwardParams& p, const Row& row, Total total) {
    if (!kTrains || !kDrops || !is_one_to_a_row(p.grad.branch_scale)) return;
    const float gradient = total();
    if (row.leads())
      *arch::as_global(reinterpret_cast<float*>(row.address(p.grad.branch_scale))) = gradient;
  }

 private:
  static FUSEDNORM_DEVICE bool is_exact(const ForwardParams& p) {
    return kDrops && p.options.exact_sum;
  }

  static FUSEDNORM_DEVICE Vector read_scale(const Row& row, const Cursor& from,
                                            const Coordinate& at) {
    if (!kDrops || !is_one_to_a_row(from.operand)) return row.read_either(from, at);
    return splat<Row::N>(load_element(from.operand, from.start, 0));
  }
};

}  // namespace fusednorm
