// The host half of the rotary position embedding (RoPE). rotate.cuh has its formula.
#pragma once

#include "stages/host.h"

namespace fusednorm {

struct RotateHost : HostHooks {
  int width = 0;  // This many columns at the start of each head are rotated.
  Divisor head;   // The rotation starts again after this many columns.
  // With `pair_tables`, the two columns of a pair share an entry. If the pairs are interleaved, a
  // column drops its lowest bit to find it. Otherwise the entries start again at column `fold`.
  int fold = 0, dropped_bits = 0;
  uint32_t table_rows = 0;  // With positions, these are the valid ones.
  // Stepwise rounding rounds the products with cos and with sin to these dtypes.
  DType cos_rounding = DType::kFloat32, sin_rounding = DType::kFloat32;

  static unsigned used_by(const Outline& call) { return call.has.cos ? kRotate : 0u; }

  static const char* fault(const Outline& call) {
    if (call.has.cos != call.has.sin) return "a rotation needs both cos and sin";
    if (!call.has.cos) return call.has.positions ? "positions need cos and sin" : nullptr;
    const int64_t width = rotated_width(call), head_size = call.options.head_size;
    if (width % 2 || width > call.width) return "the tables must rotate whole pairs within the row";
    if (head_size && (head_size < width || call.width % head_size))
      return "heads must divide the row, and be as wide as the tables";
    if (call.has.positions && (call.table_rows < 1 || call.table_rows > kMaxRows))
      return "positions need tables of 1 to 2147483647 rows";
    return nullptr;
  }

  void set_up_forward(const Outline& call, ForwardBase& p, Needs& needs) {
    set_up(call, p, needs);
    if (!call.step_dtype) return;
    needs.allows_packed &= !call.options.interleaved && width / 2 % vector_size(p.x.dtype) == 0;
    const DType y = p.rounding.result;
    (p.bias ? p.rounding.affine : p.rounding.weighted) = y;
    cos_rounding = needs.round_to(promoted(y, p.cos));
    sin_rounding = needs.round_to(promoted(y, p.sin));
    p.rounding.result = promoted(cos_rounding, p.sin);
  }

  void set_up_backward(const Outline& call, BackwardBase& p, Needs& needs) {
    set_up(call, p, needs);
  }

 private:
  static int64_t rotated_width(const Outline& call) {
    return call.table_columns * (call.options.pair_tables ? 2 : 1);
  }

  void set_up(const Outline& call, KernelParams& p, Needs& needs) {
    const Options& options = call.options;
    width = static_cast<int>(rotated_width(call));
    head = Divisor(options.head_size ? options.head_size : call.width);
    needs.features |= kRotate;
    needs.add(kHeads, options.head_size != 0);
    // Partners in the other half are read four at a time, and everything else in whole vectors.
    needs.column_counts |= width | options.head_size | (options.interleaved ? 0 : width / 2 % 4);
    if (options.pair_tables) {
      fold = options.interleaved ? 0 : width / 2;
      dropped_bits = options.interleaved;
      needs.column_counts |= fold;  // No vector's entries may straddle the fold.
      if (options.interleaved) p.cos.placement = p.sin.placement = Placement::kQuads;
    }
    if (!call.has.positions) return;
    // The tables were bound as their first row. A position now takes the outermost index's place.
    table_rows = static_cast<uint32_t>(call.table_rows);
    p.cos.row_strides[0] = call.cos_stride * size_of(p.cos.dtype);
    p.sin.row_strides[0] = call.sin_stride * size_of(p.sin.dtype);
  }
};

}  // namespace fusednorm
