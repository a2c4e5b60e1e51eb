// Forward over rows. A block holds one row, or several when a row takes at most one warp.
#pragma once

#include "device/moments.cuh"
#include "device/quantise.cuh"
#include "device/reduce.cuh"
#include "device/rotary.cuh"
#include "device/row.cuh"
#include "device/stages.cuh"

namespace fusednorm {

// `input(spot)` gives the values to normalise. Every thread of the cluster must call this.
template <class Row, class Input>
FUSEDNORM_DEVICE Moments row_moments(const KernelParams& p, const Row& row, RowReducer& reducer,
                                     Input input) {
  const auto sum_pass = [&](auto deviation) {
    float2 sums{0.f, 0.f};
    row.for_each_vector([&](const Spot& spot) {
      const auto x = input(spot);
      const auto d = row.mask(tabulate<Row::N>([&](int i) { return deviation(x[i]); }), spot);
#pragma unroll
      for (int i = 0; i < Row::N; ++i) MomentFinder::add(sums, d[i]);
    });
    return reducer.sum(sums);
  };
  MomentFinder finder;
  Moments moments;
  bool retry = finder.refine(sum_pass([](float x) { return x; }), p, moments);
  // The vote is the same in every warp that meets at a barrier, because those share one row.
#pragma unroll 1
  for (int i = 0; i < MomentFinder::kMaxRetries && arch::any_in_warp(retry); ++i) {
    const float2 sums = sum_pass([&](float x) { return finder.deviation(x); });
    if (retry) retry = finder.refine(sums, p, moments);
  }
  return moments;
}

template <class P, unsigned kFeatures, int kVectors>
FUSEDNORM_KERNEL(kMaxForwardThreads, 1)
row_forward(FUSEDNORM_PARAMS(ForwardParams) p) {
  constexpr int N = P::kSize;
  const uint32_t index = blockIdx.x * blockDim.y + threadIdx.y;
  using ThisRow = Row<P, kFeatures | (kVectors > 0 ? kHeld : 0u), kVectors>;
  const ThisRow row(p, typename ThisRow::ThisSeat(p), index, index < p.shape.rows, 0);
  const bool adds = (kFeatures & kAdd) && p.residual;
  const bool gates = (kFeatures & kGate) && p.gate;
  const bool modulates = (kFeatures & kModulate) && p.scale;
  const auto for_each_input = [&](auto visit) {
    visit(p.x);
    const auto if_staged = [&](const Operand& operand) {
      if (!ThisRow::kIsHeld && operand.staged()) visit(operand);
    };
    if (adds) visit(p.residual), if_staged(p.branch_scale);
    if (gates) visit(p.gate);
    if (modulates) if_staged(p.scale), if_staged(p.shift);
  };

  // Parameters that differ from row to row, as in a grouped norm, count as part of the gate stage.
  const auto parameter = [&](const Operand& operand) {
    return kFeatures & kGate ? row.cursor(operand) : Cursor{operand, operand.data};
  };

  arch::wait_for_previous_kernel();
  for_each_input([&](const Operand& operand) { row.fetch(operand); });
  row.stage_end(p.weight), row.stage_end(p.bias);
  if (blockIdx.x < p.cold_blocks) row.warm(parameter(p.weight), 0), row.warm(parameter(p.bias), 1);
  if (adds) row.warm(row.cursor(p.branch_scale), 2);
  if (modulates) row.warm(row.cursor(p.scale), 3), row.warm(row.cursor(p.shift), 4);
  if constexpr (kFeatures & kRotate) Rotary<P, ThisRow>(p, row).warm(0);
  arch::end_copy_batch();
  RowReducer reducer(p);
  reducer.connect();
  arch::wait_for_copies(0);
  for_each_input([&](const Operand& operand) { row.settle(operand); });

  if (adds) {
    const Cursor branch_scale = row.cursor(p.branch_scale), summed = row.cursor(p.summed);
    row.for_each_vector([&](const Spot& spot) {
      row.write_and_keep(summed, spot,
                         add_residual<P>(row.read(p.x, spot), row.read(p.residual, spot), p,
                                         [&] { return row.read_either(branch_scale, spot); }));
    });
    if constexpr (row.kIsStreaming) arch::sync_warp();
  }

  const auto gate = [&](const Spot& spot) {
    return activate<P>(row.read(p.gate, spot), p.options.activation).value;
  };
  const auto input = [&](const Spot& spot) {
    const Values<N> x = row.read(adds ? p.summed : p.x, spot);
    return gates && p.options.gate_first ? x * gate(spot) : x;
  };
  const Moments moments = row_moments(p, row, reducer, input);
  if (p.stats && row.exists() && threadIdx.x == 0 && blockIdx.y == 0) {
    store_moments(row.address(p.stats), moments, p.options.centre);
  }

  const Cursor weight = parameter(p.weight), bias = parameter(p.bias);
  const Cursor scale = row.cursor(p.scale), shift = row.cursor(p.shift), out = row.cursor(p.out);
  const auto output = [&](const Spot& spot) {
    const Values<N> x = input(spot);
    Values<N> y = tabulate<N>([&](int i) { return moments.normalise(x[i]); });
    y = apply_affine<P, !ThisRow::kHasPlainParameters>(
        y, p, [&] { return row.load_parameter(weight, spot); },
        [&] { return row.load_parameter(bias, spot); });
    if (modulates && P::kStorage != kMixed && !row.kIsRagged && modulates_in_pairs<P>(p)) {
      y = modulate_pairs<P>(
          y, p, [&] { return row.read_packed(scale, spot); },
          [&] { return row.read_packed(shift, spot); });
    } else if (modulates) {
      y = modulate<P>(
          y, p, [&] { return row.read_either(scale, spot); },
          [&] { return row.read_either(shift, spot); });
    }
    if (gates && !p.options.gate_first) y = P::round(y, p.rounding.affine) * gate(spot);
    return round_result<P>(y, p);
  };
  if constexpr (kFeatures & kRotate) {
    Rotary<P, ThisRow>(p, row).forward(p, moments.rstd);
  } else if constexpr (kFeatures & kQuantise) {
    store_quantised<P>(p, row, index, reducer, output);
  } else {
    row.for_each_vector([&](const Spot& spot) { row.write_result(out, spot, output(spot)); });
    row.finish_result(out);
  }
}

}  // namespace fusednorm
