// Where the eager expressions round, torch's type promotion included.
#pragma once

#include "core/params.h"

namespace fusednorm {

// For a norm that rounds once, after its weight and bias, and may then be modulated.
inline Rounding modulation_rounding(const Operand& scale, const Options& options, DType step) {
  Rounding r;
  r.affine = r.result = step;
  if (scale && options.scale_offset != 0) r.factor = scale.dtype;
  if (scale && scale.dtype == step) r.modulated = step;
  return r;
}

inline Rounding stepwise_rounding(const KernelParams& p, DType step) {
  const auto promote = [](DType dtype, const Operand& operand) {
    return !operand || operand.dtype == dtype ? dtype : DType::kFloat32;
  };
  Rounding r = p.scale ? modulation_rounding(p.scale, p.options, step) : Rounding{};
  r.dropped = p.x.dtype;
  r.branch = promote(p.x.dtype, p.branch_scale);
  if (p.scale) return r;
  const DType weighted = promote(step, p.weight), affine = promote(weighted, p.bias);
  r.normed = step;
  if (p.bias || p.cos) r.weighted = weighted;
  if (p.cos) {
    if (p.bias) r.affine = affine;
    r.cosine = promote(affine, p.cos);
    r.sine = promote(affine, p.sin);
    r.result = promote(r.cosine, p.sin);
  } else if (p.gate && !p.options.gate_first) {
    r.affine = affine, r.result = step;
  } else {
    r.result = affine;
  }
  return r;
}

}  // namespace fusednorm
