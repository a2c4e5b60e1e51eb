// The host half of the rotary position embedding (RoPE). rotate.cuh has its formula.
#pragma once

#include "stages/host.h"

namespace fusednorm {

struct RotateHost : HostHooks {
  int width = 0;  // This many columns at the start of each head are rotated.
  Divisor head;   // The rotation starts again after this many columns.
  // Stepwise rounding rounds the products with cos and with sin to these dtypes.
  DType cos_rounding = DType::kFloat32, sin_rounding = DType::kFloat32;

  static unsigned used_by(const Outline& call) { return call.has.cos ? kRotate : 0u; }

  static const char* fault(const Outline& call) {
    if (call.has.cos != call.has.sin) return "a rotation needs both cos and sin";
    const int head_size = call.options.head_size;
    if (call.has.cos && head_size && (head_size < call.table_columns || call.width % head_size))
      return "heads must divide the row, and be as wide as the tables";
    return nullptr;
  }

  void set_up_forward(const Outline& call, ForwardBase& p, Needs& needs) {
    set_up(call, needs);
    if (!call.step_dtype) return;
    needs.allows_packed &= !call.options.interleaved && width / 2 % vector_size(p.x.dtype) == 0;
    const DType y = p.rounding.result;
    (p.bias ? p.rounding.affine : p.rounding.weighted) = y;
    cos_rounding = needs.round_to(promoted(y, p.cos));
    sin_rounding = needs.round_to(promoted(y, p.sin));
    p.rounding.result = promoted(cos_rounding, p.sin);
  }

  void set_up_backward(const Outline& call, BackwardBase&, Needs& needs) { set_up(call, needs); }

 private:
  void set_up(const Outline& call, Needs& needs) {
    const Options& options = call.options;
    width = static_cast<int>(call.table_columns);
    head = Divisor(options.head_size ? options.head_size : call.width);
    needs.features |= kRotate;
    needs.add(kHeads, options.head_size != 0);
    // Partners in the other half are read four at a time, and everything else in whole vectors.
    needs.column_counts |= width | options.head_size | (options.interleaved ? 0 : width / 2 % 4);
  }
};

}  // namespace fusednorm
