// Forward over rows. A block holds one row, or several when a row takes at most one warp.
#pragma once

#include "device/moments.cuh"
#include "device/reduce.cuh"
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
  using ThisRow = Row<P, kFeatures, kVectors>;
  const ThisRow row(p, typename ThisRow::Seat(p), index, index < p.shape.rows, 0);
  const bool adds = (kFeatures & kAdd) && p.residual;
  const bool gates = (kFeatures & kGate) && p.gate;
  const bool modulates = (kFeatures & kModulate) && p.scale;
  const auto for_each_input = [&](auto visit) {
    visit(p.x);
    const auto if_staged = [&](const Operand& operand) {
      if (operand.staged()) visit(operand);
    };
    if (adds) visit(p.residual), if_staged(p.branch_scale);
    if (gates) visit(p.gate);
    if (modulates) if_staged(p.scale), if_staged(p.shift);
  };

  if (p.experiment & 8) arch::let_next_kernel_start();
  arch::wait_for_previous_kernel();
  if (p.experiment & 2) arch::let_next_kernel_start();
  Bits held[kVectors + 1];
  if constexpr (kVectors > 0) {
    const char* start = row.cursor(p.x).start;
    row.for_each_vector([&](const Spot& spot) {
      held[spot.vector] = P::load(start + spot.column * P::element_bytes(p.x.dtype), p.x.dtype);
    });
  } else {
    for_each_input([&](const Operand& operand) { row.fetch(operand); });
    arch::end_copy_batch();
  }
  if (p.experiment & 4) {
    row.for_each_vector([&](const Spot& spot) {
      if (p.weight) arch::prefetch(p.weight.data + spot.column * p.weight.column_stride);
      if (p.bias) arch::prefetch(p.bias.data + spot.column * p.bias.column_stride);
    });
  }
  RowReducer reducer(p);
  reducer.connect();
  if constexpr (kVectors == 0) arch::wait_for_copies(0);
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
    if constexpr (kVectors > 0) {
      Bits& b = held[spot.vector];
#ifdef __CUDA_ARCH__
      asm volatile("" : "+r"(b.x), "+r"(b.y), "+r"(b.z), "+r"(b.w));
#endif
      return P::unpack(b, p.x.dtype);
    }
    const Values<N> x = row.read(adds ? p.summed : p.x, spot);
    return gates && p.options.gate_first ? x * gate(spot) : x;
  };
  const Moments moments = row_moments(p, row, reducer, input);
  if (p.stats && row.exists() && threadIdx.x == 0 && blockIdx.y == 0) {
    store_moments(row.address(p.stats), moments, p.options.centre);
  }

  // Parameters that differ from row to row, as in a grouped norm, count as part of the gate stage.
  const auto parameter = [&](const Operand& operand) {
    return kFeatures & kGate ? row.cursor(operand) : Cursor{operand, operand.data};
  };
  const Cursor weight = parameter(p.weight), bias = parameter(p.bias);
  const Cursor scale = row.cursor(p.scale), shift = row.cursor(p.shift), out = row.cursor(p.out);
  row.for_each_vector([&](const Spot& spot) {
    const Values<N> x = input(spot);
    Values<N> y = tabulate<N>([&](int i) { return moments.normalise(x[i]); });
    y = apply_affine<P>(
        y, p, [&] { return row.load(weight, spot); }, [&] { return row.load(bias, spot); });
    if (modulates) {
      y = modulate<P>(
          y, p, [&] { return row.read_either(scale, spot); },
          [&] { return row.read_either(shift, spot); });
    }
    if (gates && !p.options.gate_first) y = P::round(y, p.rounding.affine) * gate(spot);
    row.write(out, spot, round_result<P>(y, p));
  });
}

}  // namespace fusednorm
