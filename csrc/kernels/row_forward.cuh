// Forward over rows. A block holds one row, or several when a row takes at most one warp.
#pragma once

#include "device/moments.cuh"
#include "device/parameter.cuh"
#include "device/quantise.cuh"
#include "device/reduce.cuh"
#include "device/rotary.cuh"
#include "device/row.cuh"
#include "device/stages.cuh"

namespace fusednorm {

// `input(spot)` gives the values to normalise. Every thread of the cluster must call this.
template <class Row, class Reducer, class Input>
FUSEDNORM_DEVICE Moments row_moments(const KernelParams& p, const Row& row, Reducer& reducer,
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
  for (int i = 0; i < MomentFinder::kMaxRetries && __builtin_expect(arch::any_in_warp(retry), 0);
       ++i) {
    const float2 sums = sum_pass([&](float x) { return finder.deviation(x); });
    if (retry) retry = finder.refine(sums, p, moments);
  }
  return moments;
}

// Whether the calling thread is the one to store its row's statistics.
template <class Row>
FUSEDNORM_DEVICE bool keeps_moments(const KernelParams& p, const Row& row) {
  return p.stats && row.exists() && threadIdx.x == 0 && blockIdx.y == 0;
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

  arch::wait_for_previous_kernel(), arch::admit_next_kernel();
  for_each_input([&](const Operand& operand) { row.fetch(operand); });
  const Parameter<P, ThisRow, kVectors> weight(p, row, parameter(p.weight), kWeightSink),
      bias(p, row, parameter(p.bias), kBiasSink);
  if (blockIdx.x < p.cold_blocks) weight.warm(), bias.warm();
  if (adds) row.warm(row.cursor(p.branch_scale), kBranchScaleSink);
  if (modulates) {
    row.warm(row.cursor(p.scale), kScaleSink), row.warm(row.cursor(p.shift), kShiftSink);
  }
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
  if (keeps_moments(p, row)) store_moments(row.address(p.stats), moments, p.options.centre);

  const Cursor scale = row.cursor(p.scale), shift = row.cursor(p.shift), out = row.cursor(p.out);
  const auto output = [&](const Spot& spot) {
    Values<N> y = apply_affine<P, !ThisRow::kHasPlainParameters>(
        moments.normalise(input(spot)), p, [&] { return weight.read(spot); },
        [&] { return bias.read(spot); });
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

// The small twin. One warp's chain of instructions sets its time, so it works out every address
// before it waits, asks for all its operands at once, and has few branches after they arrive.
template <class P, int kVectors>
FUSEDNORM_KERNEL(kMostHeldThreads, 1)
small_forward(FUSEDNORM_PARAMS(ForwardParams) p) {
  using ThisRow = Row<P, kSmall, kVectors>;
  const uint32_t index = blockIdx.x * blockDim.y + threadIdx.y;
  const ThisRow row(p, typename ThisRow::ThisSeat(p), index, index < p.shape.rows, 0);
  RowReducer reducer(p, true);
  const Cursor out = row.cursor(p.out);
  char* stats = keeps_moments(p, row) ? row.address(p.stats) : nullptr;
  const bool rounds = p.rounding.normed != DType::kFloat32 ||
                      p.rounding.weighted != DType::kFloat32 ||
                      p.rounding.result != DType::kFloat32;
  arch::have_ready(row.address(p.x), out.start, stats, p.weight.data,
                   rounds ? nullptr : p.bias.data);
  arch::wait_for_previous_kernel(), arch::admit_next_kernel();

  row.fetch(p.x);
  const Parameter<P, ThisRow, kVectors> weight(p, row, {p.weight, p.weight.data}, kWeightSink),
      bias(p, row, {p.bias, p.bias.data}, kBiasSink);
  const auto input = [&](const Spot& spot) { return row.read(p.x, spot); };
  const Moments moments = row_moments(p, row, reducer, input);
  if (stats) store_moments(stats, moments, p.options.centre);
  if (!rounds) {
    return row.for_each_vector([&](const Spot& spot) {
      row.write(out, spot, moments.normalise(input(spot)) * weight.read(spot) + bias.read(spot));
    });
  }
  row.for_each_vector([&](const Spot& spot) {
    const auto y = apply_affine<P, false>(
        moments.normalise(input(spot)), p, [&] { return weight.read(spot); },
        [&] { return bias.read(spot); });
    row.write(out, spot, round_result<P>(y, p));
  });
}

}  // namespace fusednorm
