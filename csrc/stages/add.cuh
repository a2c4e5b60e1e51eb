// The device half of the residual add: summed = residual + dropout(x) * branch_gain * branch_scale.
// The sum is stored, and is then normalised in x's place.
#pragma once

#include "access/input.cuh"
#include "stages/dropout.cuh"

namespace fusednorm {

// Applies the factors of the branch that are not read from memory: dropout and branch_gain.
template <class Params, class Row>
FUSEDNORM_DEVICE auto damped(typename Row::Vector values, const Params& p, const Row& row,
                             const Coordinate& at) {
  values = after_dropout(values, p, row, at);
  const float gain = p.options.branch_gain;
  if (!Row::has(kBranchGain) || gain == 1.f) return values;
  return Row::round(values * splat<Row::N>(gain), p.stages.add.gain_rounding);
}

template <class Row>
struct AddForward : ForwardHooks<Row> {
  using ForwardHooks<Row>::p, ForwardHooks<Row>::row;
  using Vector = typename Row::Vector;

  FUSEDNORM_DEVICE AddForward(const ForwardParams& p, const Row& row)
      : ForwardHooks<Row>(p, row),
        residual_(row, p.residual),
        scale_(row, p.branch_scale, kBranchScalePrefetch),
        summed_(row, p.stages.add.summed) {}

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_input(Visit visit) {
    visit(residual_);
    visit(summed_);
    if constexpr (Row::has(kBranchScale)) visit(scale_);
  }

  FUSEDNORM_DEVICE void replace_x(const Operand*& x) const {
    if (!p.residual) return;
    const AddHost& add = p.stages.add;
    const auto sum = summer();
    const Cursor summed = summed_.cursor();
    if constexpr (kAddsPacked) {
      // The zeros past the row's end stay zeros, so only the stores need a test.
      row.for_each_vector_together(
          [&](const Coordinate& at) { row.keep(add.summed, at, sum(*x, at).bits); });
      row.for_each_vector([&](const Coordinate& at) { row.write(summed, at, row.packed(at)); });
    } else {
      row.for_each_vector([&](const Coordinate& at) {
        const Bits rounded = row.write(summed, at, sum(*x, at));
        if (!is_exact()) row.keep(add.summed, at, rounded);
      });
    }
    if constexpr (Row::kIsStreaming) arch::sync_warp();
    if (!is_exact()) x = &add.summed;
  }

  // With `exact_sum`, the unrounded sum has no room on chip, so each pass adds the residual again.
  FUSEDNORM_DEVICE auto before() const {
    return [this](const Vector& x, const Coordinate& at) {
      return is_exact() ? x + residual_.reader()(at) : x;
    };
  }

 private:
  // A plain sum of 16-bit numbers has the same bits in that format's own arithmetic, which takes a
  // seventh of the instructions.
  static constexpr bool kAddsPacked =
      Row::kIsShort && Row::Pack::kStorage != kMixed && !Row::has(kBranchScale);

  // Returns a function from x and a coordinate to the sum.
  FUSEDNORM_DEVICE auto summer() const {
    if constexpr (kAddsPacked) {
      return [this, residual = residual_.packed_reader()](const Operand&, const Coordinate& at) {
        return residual(at) + row.packed(at);
      };
    } else {
      return [this, residual = residual_.reader(), scale = scale_.reader()](const Operand& x,
                                                                            const Coordinate& at) {
        Vector branch = row.read(x, at);
        const Vector stream = residual(at);
        branch = damped(branch, p, row, at);
        if (p.branch_scale) branch = Row::round(branch * scale(at), p.stages.add.scale_rounding);
        return stream + branch;
      };
    }
  }

  FUSEDNORM_DEVICE bool is_exact() const { return Row::has(kExactSum) && p.options.exact_sum; }

  Input<Row> residual_;
  Input<Row, true> scale_;
  Location<Row> summed_;
};

template <class Row>
struct AddBackward : BackwardHooks<Row> {
  using Vector = typename Row::Vector;

  template <class Visit>
  static FUSEDNORM_DEVICE void for_each_input(const BackwardParams& p, Visit visit) {
    visit(p.stages.add.grad_summed, kNoPrefetch);
    visit(p.branch_scale, kNoPrefetch);
    if constexpr (Row::has(kBranchGradient)) visit(p.stages.add.branch, kNoPrefetch);
  }

  // The sum's whole gradient is the residual's. That of x then passes through the branch's factors,
  // for which dropout draws forward's mask again.
  template <class Affine, class Sums>
  FUSEDNORM_DEVICE Vector through_before(const BackwardVector<Row>& here, Vector grad, Affine,
                                         Sums& sums) const {
    const auto& [p, row, at] = here;
    const AddHost& add = p.stages.add;
    if (add.grad_summed) grad = grad + here.read(add.grad_summed);
    here.write(p.grad.residual, grad);
    grad = damped(grad, p, row, at);
    if (Row::has(kBranchGradient) && add.branch) {
      const Vector of_scale = grad * here.read(add.branch);
      if (p.branch_scale.is_full_size()) {
        here.write(p.grad.branch_scale, of_scale);
      } else {
        sums.add_to_columns(kBranchScaleSum, of_scale);
        if constexpr (Row::has(kRowScale)) sums.add_to_row(of_scale);
      }
    }
    return p.branch_scale ? grad * row.read_factor(row.cursor(p.branch_scale), at) : grad;
  }

  template <class Total>
  static FUSEDNORM_DEVICE void finish(const BackwardParams& p, const Row& row, Total total) {
    const Operand& out = p.grad.branch_scale;
    if (!Row::has(kBranchGradient) || !Row::has(kRowScale) || !out.is_one_per_row()) return;
    const float gradient = total();
    if (row.leads()) *arch::as_global(reinterpret_cast<float*>(row.address(out))) = gradient;
  }
};

}  // namespace fusednorm
