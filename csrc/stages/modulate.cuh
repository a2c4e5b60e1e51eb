// The device half of modulation: y * (scale + scale_offset) + shift, on the affine output.
#pragma once

#include "access/input.cuh"
#include "stages/hooks.cuh"

namespace fusednorm {

template <class Row>
struct ModulateForward : ForwardHooks<Row> {
  using ForwardHooks<Row>::p;
  using P = typename Row::Pack;
  using Vector = typename Row::Vector;

  FUSEDNORM_DEVICE ModulateForward(const ForwardParams& p, const Row& row)
      : ForwardHooks<Row>(p, row),
        scale_(row, p.scale, kScalePrefetch),
        shift_(row, p.shift, kShiftPrefetch) {}

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_input(Visit visit) {
    if (!p.scale) return;
    visit(scale_);
    visit(shift_);
  }

  FUSEDNORM_DEVICE auto after() const {
    return [this, scale = scale_.reader(), shift = shift_.reader(),
            packed_scale = scale_.packed_reader(),
            packed_shift = shift_.packed_reader()](Vector y, const Coordinate& at) {
      if (!p.scale) return y;
      const ModulateHost& host = p.stages.modulate;
      if constexpr (P::kStorage != kMixed && !Row::kIsUnaligned) {
        if (host.product_rounding == P::kStorage && (!p.shift || p.shift.dtype == P::kStorage))
          return in_the_format(y, at, packed_scale, packed_shift);
      }
      const Vector factor = Row::round(scale(at) + p.options.scale_offset, host.factor_rounding);
      y = Row::round(Row::round(y, p.rounding.affine) * factor, host.product_rounding);
      return p.shift ? y + shift(at) : y;
    };
  }

 private:
  // Where every step rounds to the format's dtype, this takes a fifth of the instructions.
  template <class Reader>
  FUSEDNORM_DEVICE Vector in_the_format(const Vector& y, const Coordinate& at, const Reader& scale,
                                        const Reader& shift) const {
    const auto packed = [](const Vector& v) {
      return Packed<P::kStorage>{P::pack(v, P::kStorage)};
    };
    const auto offset = packed(splat<P::kSize>(p.options.scale_offset));
    auto result = packed(y) * (scale(at) + offset);
    if (p.shift) result = result + shift(at);
    return P::unpack(result.bits, P::kStorage);
  }

  Input<Row> scale_, shift_;
};

// Backward, for a scale that has a value for every element.
template <class Row>
struct FullScaleBackward : BackwardHooks<Row> {
  using Vector = typename Row::Vector;
  using Here = BackwardVector<Row>;

  template <class Visit>
  static FUSEDNORM_DEVICE void for_each_input(const BackwardParams& p, Visit visit) {
    visit(p.scale, kNoPrefetch);
  }

  template <class Affine>
  FUSEDNORM_DEVICE Vector through_after(const Here& here, Vector grad, Affine) {
    const BackwardParams& p = here.p;
    grad_out_ = grad;
    return p.scale.is_full_size() ? grad * (here.read(p.scale) + p.options.scale_offset) : grad;
  }

  template <class Affine, class Sums>
  FUSEDNORM_DEVICE Vector through_before(const Here& here, Vector grad, Affine affine,
                                         Sums&) const {
    if (!here.p.scale.is_full_size()) return grad;
    here.write(here.p.grad.scale, grad_out_ * affine());
    here.write(here.p.grad.shift, grad_out_);
    return grad;
  }

 private:
  Vector grad_out_;
};

// Backward, for a scale that a cohort of rows shares. There are no registers for column sums of its
// own, so it is folded into the gain, and finalize makes its gradient from the weight's sums.
template <class Row>
struct SharedScaleBackward : BackwardHooks<Row> {
  template <class Visit>
  static FUSEDNORM_DEVICE void for_each_input(const BackwardParams& p, Visit visit) {
    visit(p.scale, kSharedScalePrefetch);
  }

  static FUSEDNORM_DEVICE void scale_gain(const BackwardVector<Row>& here,
                                          typename Row::Vector& gain) {
    const BackwardParams& p = here.p;
    if (p.scale && !p.scale.is_full_size())
      gain = gain * (here.load(p.scale) + p.options.scale_offset);
  }
};

}  // namespace fusednorm
