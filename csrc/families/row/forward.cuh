// Forward over rows. A block has one row, or several when a row takes at most one warp. It loads
// them once, finds their statistics, and writes the results from what is still on chip.
#pragma once

#include "access/aligned.cuh"
#include "access/input.cuh"
#include "access/transposed.cuh"
#include "access/unaligned.cuh"
#include "device/moments.cuh"
#include "device/pair.cuh"
#include "stages/pipeline.cuh"

namespace fusednorm {

// `input(at)` gives the values to normalise. Every thread of the cluster must call this.
template <class Row, class Reducer, class Input>
FUSEDNORM_DEVICE Moments row_moments(const KernelParams& p, const Row& row, Reducer& reducer,
                                     Input input) {
  constexpr bool kMayAddHalves = Row::kMayHalve && !Row::kIsShort;
  const auto sum_pass = [&](bool is_first, auto deviation) {
    float2 sums{0.f, 0.f}, of_first_half{0.f, 0.f};
    const auto add_vector = [&](const Coordinate& at) {
      const auto x = input(at);
      const auto d = row.mask(tabulate<Row::N>([&](int i) { return deviation(x[i]); }), at);
      // Each vector is summed alone first, so that a spread kernel can give it to another lane.
      float2 of_vector{d[0], arch::exact_product(d[0], d[0])};
#pragma unroll
      for (int i = 1; i < Row::N; ++i) MomentFinder::add(of_vector, d[i]);
      if (kMayAddHalves && 2 * at.vector < p.halved_vectors) {
        of_first_half = of_first_half + of_vector;
      } else {
        sums = sums + of_vector;
      }
    };
    // A short row holds zeros past its end, which add nothing in the first pass. Without a branch
    // around each vector, their chains of additions overlap.
    if (Row::kIsShort && is_first) {
      row.for_each_vector_together(add_vector);
    } else {
      row.for_each_vector(add_vector);
    }
    if constexpr (Row::kIsSpread) {
      return float2{Row::has(kCentre) ? sum_spread(sums.x, p.unspread_threads) : 0.f,
                    sum_spread(sums.y, p.unspread_threads)};
    }
    if (kMayAddHalves && p.halved_vectors)
      return reducer.sum_of_warps(sum_halves(of_first_half, sums));
    return Row::has(kCentre) ? reducer.sum(sums) : float2{0.f, reducer.sum(sums.y)};
  };
  const bool centres = Row::has(kCentre) && p.options.centre;
  MomentFinder finder;
  Moments moments;
  bool retry = finder.refine(sum_pass(true, [](float x) { return x; }), p, centres, moments);
#pragma unroll 1
  for (int i = 0; i < MomentFinder::kMaxRetries && __builtin_expect(row.any_beside(retry), 0);
       ++i) {
    const float2 sums = sum_pass(false, [&](float x) { return finder.deviation(x); });
    if (retry) retry = finder.refine(sums, p, centres, moments);
  }
  return {Row::has(kCentre) ? moments.mean : 0.f, moments.rstd};
}

// Writes the results. `values(at)` gives them as they are before any stage that mixes columns.
template <class Row, class Values>
FUSEDNORM_DEVICE void store_results(const ForwardParams& p, const Row& row,
                                    ForwardStages<Row>& stages, RowReducer& reducer,
                                    const Location<Row>& target, Values values) {
  const auto rounded = [&](const Coordinate& at) { return round_result<Row>(values(at), p); };
  const auto own_store = [&](auto& stage) { return stage.store(reducer, rounded); };
  const Cursor out = target.cursor();
  const auto emit = [&](const Coordinate& at, const auto& result) {
    row.write_result(out, at, round_result<Row>(result, p));
  };
  const auto mix = [&](auto& stage) { return stage.mix(values, emit); };
  static_assert(!(ForwardStages<Row>::template kIsReplaced<decltype(own_store)> &&
                  ForwardStages<Row>::template kIsReplaced<decltype(mix)>),
                "a stage's own store takes the vectors in order, so it cannot follow a mix");
  stages.replaced_or(own_store, [&] {
    stages.replaced_or(
        mix, [&] { row.for_each_vector([&](const Coordinate& at) { emit(at, values(at)); }); });
    row.finish_result(out);
  });
}

// Keeps memory busy while this block computes, by starting a later block's rows on their way.
FUSEDNORM_DEVICE void look_ahead(const ForwardParams& p) {
  const auto [blocks, lead, tile_bytes] = p.lookahead;
  if (blockIdx.x >= blocks || thread_in_block() > 0 || blockIdx.y > 0) return;
  arch::bring_to_l2(p.x.data + uint64_t{blockIdx.x + lead} * tile_bytes, tile_bytes);
}

// Runs one block's rows. `block` counts from the call's first block, which in a pair need not be
// the launch's first.
template <class Row>
FUSEDNORM_DEVICE void forward_block(const ForwardParams& p, uint32_t block) {
  const uint32_t index = block * blockDim.y + threadIdx.y;
  const Row row(p, typename Row::Layout(p), index, index < p.shape.rows, 0);
  ForwardStages<Row> stages(p, row);
  Parameter<Row, true> weight(p, row);
  Parameter<Row, false> bias(p, row);
  const Location<Row> out(row, p.out);
  const auto for_each_input = [&](auto visit) {
    stages.each([&](auto& stage) { stage.for_each_input(visit); });
  };
  // In a short call, one warp's chain of instructions after the wait sets the time.
  if constexpr (Row::kIsShort) {
    // The last three arguments are named only to bring their lines into the constant cache.
    arch::have_ready(row.address(p.x), p.rounding.result, p.options.centre, p.stats.data);
    if constexpr (!Row::has(kQuantise)) out.locate();
    weight.locate();
    bias.locate();
    for_each_input([](auto& input) { input.locate(); });
  }

  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  row.fetch(p.x);
  for_each_input([](auto& input) { input.fetch(); });
  weight.fetch();
  bias.fetch();
  if (block < p.cold_blocks) {
    weight.prefetch();
    bias.prefetch();
  }
  for_each_input([](auto& input) { input.prefetch(); });
  if constexpr (!Row::kIsShort) arch::end_copy_batch();
  if constexpr (Row::kLooksAhead) look_ahead(p);
  RowReducer reducer(p, Row::kIsShort);
  reducer.connect();
  if constexpr (!Row::kIsShort) arch::wait_for_copies(0);
  row.settle(p.x);
  for_each_input([](auto& input) { input.settle(); });

  const Operand* x = &p.x;
  stages.each([&](auto& stage) { stage.replace_x(x); });
  const auto before = stages.composed([](auto& stage) { return stage.before(); });
  const auto input = [&](const auto& at) { return before(row.read_anywhere(*x, at), at); };
  const auto after = stages.composed([](auto& stage) { return stage.after(); });
  if constexpr (Row::has(kNoNorm)) {
    store_results(p, row, stages, reducer, out,
                  [&](const auto& at) { return after(input(at), at); });
  } else {
    Moments found = row_moments(p, row, reducer, input);
    stages.each([&](auto& stage) { stage.spoil(found); });
    const auto save_moments = [&] {
      if (p.stats && row.leads()) store_moments(row.address(p.stats), found, p.options.centre);
    };
    if constexpr (!Row::kIsShort) save_moments();

    const Moments moments = applied_moments(stages, found);
    store_results(p, row, stages, reducer, out, [&](const auto& at) {
      const auto normed = scaled(stages, moments.normalise(input(at)));
      return after(apply_affine<Row>(normed, p, weight, bias, at), at);
    });
    if constexpr (Row::kIsShort) save_moments();  // Last, so as not to delay the results.
  }
}

template <class Row>
using ForwardArguments = OneOrPair<Row, ForwardParams>;

template <class Row>
FUSEDNORM_KERNEL(Row::kIsShort ? kMostShortThreads : kMaxForwardThreads, 1)
row_forward(FUSEDNORM_PARAMS(ForwardArguments<Row>) arguments) {
  if constexpr (!Row::kIsPaired) {
    forward_block<Row>(arguments, blockIdx.x);
  } else if (blockIdx.x < arguments.second_block) {
    forward_block<Row>(arguments.first, blockIdx.x);
  } else {
    forward_block<Row>(arguments.second, blockIdx.x - arguments.second_block);
  }
}

}  // namespace fusednorm
