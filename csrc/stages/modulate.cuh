// y * (scale + scale_offset) + shift, on the affine output.
#pragma once

#include "stages/stage.cuh"

namespace fusednorm {

template <class Row>
struct Modulate : Hooks<Row> {
  using P = typename Row::Pack;
  using Vector = typename Row::Vector;

  template <class Visit>
  static FUSEDNORM_DEVICE void inputs(const ForwardParams& p, Visit visit) {
    if (p.scale) visit(p.scale), visit(p.shift);
  }

  using Hooks<Row>::prefetch;
  static FUSEDNORM_DEVICE void prefetch(const ForwardParams& p, const Row& row) {
    if (!p.scale) return;
    row.prefetch(row.cursor(p.scale), kScalePrefetch);
    row.prefetch(row.cursor(p.shift), kShiftPrefetch);
  }

  static FUSEDNORM_DEVICE auto after(const ForwardParams& p, const Row& row) {
    const Cursor scale = row.cursor(p.scale), shift = row.cursor(p.shift);
    return [&p, &row, scale, shift](Vector y, const Coordinate& at) {
      if (!p.scale) return y;
      if constexpr (P::kStorage != kMixed && !Row::kIsUnaligned) {
        // Where every step rounds to the format's dtype, pairs take a fifth of the instructions.
        if (p.rounding.modulated == P::kStorage && (!p.shift || p.shift.dtype == P::kStorage)) {
          const auto sum = [](auto a, auto b) { return __hadd2_rn(a, b); };
          const auto product = [](auto a, auto b) { return __hmul2_rn(a, b); };
          const Bits offset = P::pack(splat<P::kSize>(p.options.scale_offset), P::kStorage);
          Bits bits = P::pairwise(product, P::pack(y, P::kStorage),
                                  P::pairwise(sum, row.read_packed(scale, at), offset));
          if (p.shift) bits = P::pairwise(sum, bits, row.read_packed(shift, at));
          return P::unpack(bits, P::kStorage);
        }
      }
      const Vector factor =
          P::round(row.read_either(scale, at) + p.options.scale_offset, p.rounding.factor);
      y = P::round(P::round(y, p.rounding.affine) * factor, p.rounding.modulated);
      return p.shift ? y + row.read_either(shift, at) : y;
    };
  }

  // In backward this stage takes only a scale with a value for every row.
  template <class Visit>
  static FUSEDNORM_DEVICE void inputs(const BackwardParams& p, Visit visit) {
    visit(p.scale);
  }

  template <class Affine>
  FUSEDNORM_DEVICE Vector through_after(const Site<Row>& s, Vector grad, Affine) {
    grad_out_ = grad;
    return s.p.scale.staged() ? grad * (s.read(s.p.scale) + s.p.options.scale_offset) : grad;
  }

  template <class Affine, class Sum>
  FUSEDNORM_DEVICE Vector through_before(const Site<Row>& s, Vector grad, Affine affine,
                                         Sum) const {
    if (!s.p.scale.staged()) return grad;
    s.write(s.p.grad.scale, grad_out_ * affine());
    s.write(s.p.grad.shift, grad_out_);
    return grad;
  }

 private:
  Vector grad_out_;
};

// A scale that a group of rows shares is folded into the weight, so it needs no sums of its own,
// for which there are no registers. Finalize takes its gradient from the weight's sums.
template <class Row>
struct SharedModulation : Hooks<Row> {
  using Vector = typename Row::Vector;

  using Hooks<Row>::prefetch;
  static FUSEDNORM_DEVICE void prefetch(const BackwardParams& p, const Row& row) {
    if (p.scale) row.prefetch(row.cursor(p.scale), kGainPrefetch);
  }

  static FUSEDNORM_DEVICE Vector gain(const Site<Row>& s, Vector weight) {
    if (!s.p.scale || s.p.scale.staged()) return weight;
    return weight * (s.load(s.p.scale) + s.p.options.scale_offset);
  }
};

}  // namespace fusednorm
