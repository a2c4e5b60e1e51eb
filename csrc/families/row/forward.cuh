// Forward over rows. A block holds one row, or several when a row takes at most one warp.
#pragma once

#include "access/aligned.cuh"
#include "access/parameter.cuh"
#include "access/transposed.cuh"
#include "access/unaligned.cuh"
#include "device/moments.cuh"
#include "stages/pipeline.cuh"

namespace fusednorm {

// `input(at)` gives the values to normalise. Every thread of the cluster must call this.
template <class Row, class Reducer, class Input>
FUSEDNORM_DEVICE Moments row_moments(const KernelParams& p, const Row& row, Reducer& reducer,
                                     Input input) {
  const auto sum_pass = [&](auto deviation) {
    float2 sums{0.f, 0.f};
    row.for_each_vector([&](const Coordinate& at) {
      const auto x = input(at);
      const auto d = row.mask(tabulate<Row::N>([&](int i) { return deviation(x[i]); }), at);
#pragma unroll
      for (int i = 0; i < Row::N; ++i) MomentFinder::add(sums, d[i]);
    });
    return reducer.sum(sums);
  };
  MomentFinder finder;
  Moments moments;
  bool retry = finder.refine(sum_pass([](float x) { return x; }), p, moments);
#pragma unroll 1
  for (int i = 0; i < MomentFinder::kMaxRetries && __builtin_expect(row.any_beside(retry), 0);
       ++i) {
    const float2 sums = sum_pass([&](float x) { return finder.deviation(x); });
    if (retry) retry = finder.refine(sums, p, moments);
  }
  return moments;
}

FUSEDNORM_DEVICE void look_ahead(const ForwardParams& p) {
  const auto [blocks, lead, tile_bytes] = p.lookahead;
  if (blockIdx.x >= blocks || thread_in_block() > 0 || blockIdx.y > 0) return;
  arch::bring_to_l2(p.x.data + uint64_t{blockIdx.x + lead} * tile_bytes, tile_bytes);
}

template <class Row, unsigned kStages>
FUSEDNORM_KERNEL(kMaxForwardThreads, 1)
row_forward(FUSEDNORM_PARAMS(ForwardParams) p) {
  using P = typename Row::Pack;
  using All = Pipeline<Row, kStages>;
  using End = typename All::End;
  typename All::Stages stages;
  const uint32_t index = blockIdx.x * blockDim.y + threadIdx.y;
  const Row row(p, typename Row::Layout(p), index, index < p.shape.rows, 0);
  const auto for_each_input = [&](auto visit) {
    visit(p.x);
    const auto if_staged = [&](const Operand& operand) {
      if (!Row::kIsHeld && operand.staged()) visit(operand);
    };
    stages.each([&](auto& stage) { stage.inputs(p, if_staged); });
  };

  arch::wait_for_previous_kernel(), arch::admit_next_kernel();
  for_each_input([&](const Operand& operand) { row.fetch(operand); });
  const Parameter<Row> weight(p, row, p.weight, kWeightPrefetch),
      bias(p, row, p.bias, kBiasPrefetch);
  if (blockIdx.x < p.cold_blocks) weight.prefetch(), bias.prefetch();
  stages.each([&](auto& stage) { stage.prefetch(p, row); });
  End::prefetch(p, row, 0);
  arch::end_copy_batch();
  if constexpr (looks_ahead(kStages, Row::kAccess)) look_ahead(p);
  RowReducer reducer(p);
  reducer.connect();
  arch::wait_for_copies(0);
  for_each_input([&](const Operand& operand) { row.settle(operand); });

  const Operand* x = &p.x;
  stages.each([&](auto& stage) { x = stage.prepare(p, row, x); });
  const auto before = stages.composed([&](auto& stage) { return stage.before(p, row); });
  const auto input = [&](const Coordinate& at) { return before(row.read(*x, at), at); };
  const Moments found = row_moments(p, row, reducer, input), moments = All::applied(p, found);
  if (p.stats && row.leads()) store_moments(row.address(p.stats), found, p.options.centre);

  const auto after = stages.composed([&](auto& stage) { return stage.after(p, row); });
  End::store(p, row, moments, reducer, [&](const Coordinate& at) {
    const auto affine = apply_affine<P, !Row::kHasPlainParameters>(
        All::scaled(p, moments.normalise(input(at))), p, [&] { return weight.read(at); },
        [&] { return bias.read(at); });
    return round_result<P>(after(affine, at), p);
  });
}

// For a call of one wave. One warp's chain of instructions sets its time, so it works out every
// address before it waits, asks for all its operands at once, and has few branches after that.
template <class Row>
FUSEDNORM_KERNEL(kMostHeldThreads, 1)
small_forward(FUSEDNORM_PARAMS(ForwardParams) p) {
  using P = typename Row::Pack;
  const uint32_t index = blockIdx.x * blockDim.y + threadIdx.y;
  const Row row(p, typename Row::Layout(p), index, index < p.shape.rows, 0);
  RowReducer reducer(p, true);
  const Cursor out = row.cursor(p.out);
  char* stats = p.stats && row.leads() ? row.address(p.stats) : nullptr;
  const bool rounds = p.rounding.normed != DType::kFloat32 ||
                      p.rounding.weighted != DType::kFloat32 ||
                      p.rounding.result != DType::kFloat32;
  arch::have_ready(row.address(p.x), out.start, stats, p.weight.data,
                   rounds ? nullptr : p.bias.data);
  arch::wait_for_previous_kernel(), arch::admit_next_kernel();

  row.fetch(p.x);
  const Parameter<Row> weight(p, row, p.weight, kWeightPrefetch),
      bias(p, row, p.bias, kBiasPrefetch);
  const auto input = [&](const Coordinate& at) { return row.read(p.x, at); };
  const Moments moments = row_moments(p, row, reducer, input);
  if (stats) store_moments(stats, moments, p.options.centre);
  if (!rounds) {
    return row.for_each_vector([&](const Coordinate& at) {
      row.write(out, at, moments.normalise(input(at)) * weight.read(at) + bias.read(at));
    });
  }
  row.for_each_vector([&](const Coordinate& at) {
    const auto y = apply_affine<P, false>(
        moments.normalise(input(at)), p, [&] { return weight.read(at); },
        [&] { return bias.read(at); });
    row.write(out, at, round_result<P>(y, p));
  });
}

}  // namespace fusednorm
