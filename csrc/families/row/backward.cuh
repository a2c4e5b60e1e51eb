// Backward over rows. Blocks are persistent: each walks its cohort's tiles round-robin, with
// threads owning fixed columns, and leaves one partial of the column sums for finalize.
#pragma once

#include "access/aligned.cuh"
#include "access/input.cuh"
#include "access/offset.cuh"
#include "access/segment.cuh"
#include "access/transposed.cuh"
#include "device/moments.cuh"
#include "device/pair.cuh"
#include "device/ring.cuh"
#include "families/row/column_sums.cuh"
#include "stages/pipeline.cuh"

namespace fusednorm {

template <class Row>
class RowBackward {
  static constexpr int N = Row::N, kVectors = Row::kVectors;
  using Vector = Values<N>;
  using Layout = typename Row::Layout;
  using Stages = BackwardStages<Row>;
  using Sums = ColumnSums<N, kVectors, Row::kFeatures>;

  static constexpr bool kNormalises = !Row::has(kNoNorm);
  // Without a norm, a rotation's gradient does not depend on x, and only modulation has a gain.
  static constexpr bool kReadsX = kNormalises || !Row::has(kRotate);
  static constexpr bool kHasGain = kNormalises || Row::has(kFullScale);

  // Where the stages add one vector's terms of their own gradients.
  struct StageSums {
    const Row& row;
    const Coordinate& at;
    bool first_row;
    Sums& columns;
    float& total;

    FUSEDNORM_DEVICE void add_to_columns(ColumnSum which, const Vector& terms) {
      columns.add(which, at, row.mask(terms, at), splat<N>(1.f), first_row);
    }
    FUSEDNORM_DEVICE void add_to_row(const Vector& terms) {
      const Vector counted = row.mask(terms, at);
#pragma unroll
      for (int i = 0; i < N; ++i) total += counted[i];
    }
  };

 public:
  FUSEDNORM_DEVICE explicit RowBackward(const BackwardParams& p)
      : p_(p), reducer_(p, Row::kIsShort, Row::kIsSegmented ? 0 : blockIdx.y), sums_(p) {}

  FUSEDNORM_DEVICE void run() {
    const Assignment own(p_, Row::kIsShort);
    const Crew& crew = own.crew;
    const uint32_t cohort = own.cohort;
    const uint32_t start = cohort * p_.partials.cohort_rows + (Row::kIsShort ? 0 : crew.first_row);
    const uint32_t first = own.slice * blockDim.y, place = first + threadIdx.y;
    const Layout layout(p_, place);
    const bool idles = Row::kIsOffset && place >= crew.step_rows.value;
    const auto row_at = [&](int step, int buffer) {
      const uint32_t row = start + place + step * crew.step_rows.value;
      return Row(p_, layout, row, !idles && row < start + crew.rows, buffer);
    };
    if constexpr (Row::kIsShort) {
      run_one(layout, row_at(0, 0));
    } else {
      run_many(layout, Row(p_, layout, start, true, 0), own.steps_from(first), row_at);
    }
    sums_.finish(layout, Row::kIsShort ? blockIdx.x : own.partial(p_));
  }

 private:
  // In a short kernel each block has a single tile, which goes straight to registers.
  FUSEDNORM_DEVICE void run_one(const Layout& layout, const Row& row) {
    const char* stats = row.address(p_.stats);
    Parameter<Row, true> weight(p_, row);
    arch::have_ready(row.address(p_.x), row.address(p_.grad_out), stats, p_.weight.data,
                     row.address(p_.grad.x), p_.partials.of_block(kNormedSum, blockIdx.x));
    arch::wait_for_previous_kernel(), arch::admit_next_kernel();
    const Row gradient = row;
    row.fetch(p_.x), gradient.fetch(p_.grad_out);
    weight.fetch();
    const Moments moments =
        row.exists() ? load_moments(arch::as_global(stats), centres()) : Moments{};
    row.for_each_vector_together(
        [&](const Coordinate& at) { gains_[at.vector] = weight(at) + p_.options.weight_offset; });
    process(layout, row, gradient, moments, true);
  }

  // `any_row` is one of the cohort's, for the operands that they share.
  template <class RowAt>
  FUSEDNORM_DEVICE void run_many(const Layout& layout, const Row& any_row, int steps,
                                 RowAt row_at) {
    const Cursor weight = any_row.cursor(p_.weight);
    arch::have_ready(weight.start);
    arch::wait_for_previous_kernel();
    // These prefetches go ahead of the ring's first copies. Otherwise each load in `start` would
    // queue behind those copies in turn.
    any_row.prefetch(weight, kWeightPrefetch);
    for_each_stage_input([&](const Operand& operand, Prefetch number) {
      if (number != kNoPrefetch && operand) any_row.prefetch(any_row.cursor(operand), number);
    });
    run_ring<!Row::kIsUnaligned>(
        p_, steps, [&](int step, int buffer) { fetch(row_at(step, buffer), buffer); },
        [&] { start(any_row); },
        [&](int step, int buffer) {
          const Row row = row_at(step, buffer);
          const Moments saved = kNormalises ? load_moments(row.stats_slot(), centres()) : Moments{};
          process(layout, row, row, saved, step == 0);
        });
  }

  FUSEDNORM_DEVICE bool centres() const { return Row::has(kCentre) && p_.options.centre; }

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_stage_input(Visit visit) const {
    Stages().each([&](auto& stage) { stage.for_each_input(p_, visit); });
  }

  // Visits the inputs that arrive with each row.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_input(Visit visit) const {
    if constexpr (kReadsX) visit(p_.x);
    visit(p_.grad_out);
    for_each_stage_input([&](const Operand& operand, Prefetch number) {
      if (number == kNoPrefetch && operand.is_full_size()) visit(operand);
    });
  }

  FUSEDNORM_DEVICE void fetch(const Row& row, int buffer) const {
    if (Row::kIsStreaming || (!Row::kIsTransposed && !row.exists())) return;
    row.vacate();
    for_each_input([&](const Operand& operand) { row.fetch(operand); });
    if (!row.exists()) return;
    Stages().each([&](auto& stage) { stage.prefetch(p_, row, buffer); });
    if constexpr (kNormalises) fetch_moments(row.stats_slot(), row.address(p_.stats), centres());
  }

  // The *gain* is the factor of n that a cohort's rows share: the weight, times any shared scale.
  // It is not the L2 norm's option of that name.
  FUSEDNORM_DEVICE Vector load_gain(const Row& row, const Coordinate& at) const {
    const BackwardVector<Row> here{p_, row, at};
    Vector gain = effective_weight<N>(p_, [&] { return here.load(p_.weight); });
    Stages().each([&](auto& stage) { stage.scale_gain(here, gain); });
    return gain;
  }

  FUSEDNORM_DEVICE Vector times_gain(const Vector& values, const Row& row,
                                     const Coordinate& at) const {
    if constexpr (!kHasGain) return values;
    return values * (kVectors > 0 ? gains_[at.vector] : load_gain(row, at));
  }

  FUSEDNORM_DEVICE void start(const Row& row) {
    if constexpr (kVectors > 0 && kHasGain) {
      row.for_each_vector([&](const Coordinate& at) { gains_[at.vector] = load_gain(row, at); });
    }
    reducer_.connect();
  }

  // Takes one row through both passes. `gradient` is the row that reads grad_out. It is `row`
  // itself except in a short kernel, where a row's registers hold only one operand.
  FUSEDNORM_DEVICE void process(const Layout& layout, const Row& row, const Row& gradient,
                                const Moments& saved, bool first_row) {
    const Moments moments = applied_moments<Row>(p_, saved);
    for_each_input([&](const Operand& operand) { row.settle(operand); });
    const auto grad_out = [&](const auto& at) { return gradient.read_anywhere(p_.grad_out, at); };
    const auto upstream =
        Stages().replaced_or([&](auto& stage) { return stage.through_mix(p_, gradient, grad_out); },
                             [&] { return grad_out; });
    // Both passes rebuild n and the gradient of n * gain, which costs less than keeping them would.
    const auto pass = [&](auto visit) {
      row.for_each_vector([&](const Coordinate& at) {
        const BackwardVector<Row> here{p_, row, at};
        Stages stages;
        Vector x = kReadsX ? here.read(p_.x) : Vector{}, grad = upstream(at);
        stages.each([&](auto& stage) { x = stage.recompute(here, x); });
        const Vector normed = kNormalises ? moments.normalise(x) : x;
        const auto affine = [&] {
          const Vector weighted = times_gain(normed, row, at);
          return kNormalises && p_.bias ? weighted + here.load(p_.bias) : weighted;
        };
        stages.each_reversed([&](auto& stage) { grad = stage.through_after(here, grad, affine); });
        visit(at, stages, normed, grad, affine);
      });
    };

    const auto add_to_columns = [&](const Coordinate& at, Vector normed, Vector grad) {
      sums_.add(kNormedSum, at, grad, normed, first_row);
      sums_.add(kGradSum, at, grad, splat<N>(1.f), first_row);
    };
    float2 means{};
    if constexpr (kNormalises) {
      float2 sums[Layout::kParts] = {};
      pass([&](const Coordinate& at, Stages&, Vector normed, Vector grad, auto) {
        normed = row.mask(normed, at), grad = row.mask(grad, at);
        const Vector grad_normed = times_gain(grad, row, at);
        const unsigned counted = row.counted(at);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (counted >> i & 1)
            add_gradient_terms(sums[i % Layout::kParts], grad_normed[i], normed[i]);
        }
        add_to_columns(at, normed, grad);
      });
      means = through_moments<Row>(
          p_, saved, gradient_means(row.total(p_, reducer_, layout.join(sums)), p_, centres()));
    }

    const Cursor grad_x = row.cursor(p_.grad.x);
    float total = 0.f;
    pass([&](const Coordinate& at, Stages& stages, Vector normed, Vector grad, auto affine) {
      if constexpr (!kNormalises && kHasGain)
        add_to_columns(at, row.mask(normed, at), row.mask(grad, at));
      grad = times_gain(grad, row, at);
      if constexpr (kNormalises)
        grad =
            tabulate<N>([&](int i) { return moments.input_gradient(grad[i], normed[i], means); });
      StageSums own{row, at, first_row, sums_, total};
      stages.each_reversed(
          [&](auto& stage) { grad = stage.through_before({p_, row, at}, grad, affine, own); });
      if (p_.grad.x) row.write_result(grad_x, at, grad);
    });
    if (p_.grad.x) row.finish_result(grad_x);
    Stages().each([&](auto& stage) { stage.finish(p_, row, [&] { return reducer_.sum(total); }); });
  }

  const BackwardParams& p_;
  RowReducer reducer_;
  Vector gains_[kVectors > 0 ? kVectors : 1];
  Sums sums_;
};

template <class Row>
using BackwardArguments = OneOrPair<Row, BackwardParams>;

// A block finds its rows from its crew, whose first block counts from the start of the launch.
template <class Row>
FUSEDNORM_KERNEL(kMaxBackwardThreads, 1)
row_backward(FUSEDNORM_PARAMS(BackwardArguments<Row>) arguments) {
  if constexpr (!Row::kIsPaired) {
    RowBackward<Row>(arguments).run();
  } else if (blockIdx.x < arguments.second_block) {
    RowBackward<Row>(arguments.first).run();
  } else {
    RowBackward<Row>(arguments.second).run();
  }
}

}  // namespace fusednorm
