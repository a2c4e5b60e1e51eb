// Backward over rows. Blocks are persistent: each walks its group's tiles round-robin, with threads
// owning fixed columns, and leaves one partial of the column sums for finalize.
#pragma once

#include "access/aligned.cuh"
#include "access/offset.cuh"
#include "access/parameter.cuh"
#include "access/segment.cuh"
#include "access/transposed.cuh"
#include "device/moments.cuh"
#include "device/ring.cuh"
#include "families/row/column_sums.cuh"
#include "stages/pipeline.cuh"

namespace fusednorm {

template <class Row, unsigned kStages>
class RowBackward {
  static constexpr int N = Row::N, kVectors = Row::kVectors;
  using Vector = Values<N>;
  using Layout = typename Row::Layout;
  using All = Pipeline<Row, kStages>;
  using Stages = typename All::Stages;
  using End = typename All::End;

 public:
  FUSEDNORM_DEVICE explicit RowBackward(const BackwardParams& p)
      : p_(p), reducer_(p, Row::kIsSmall, Row::kIsSegmented ? 0 : blockIdx.y), sums_(p) {}

  FUSEDNORM_DEVICE void run() {
    const Assignment own(p_, Row::kIsSmall);
    const Crew& crew = own.crew;
    const uint32_t group = Row::kHasOneStride ? 0 : own.group;
    const uint32_t start = group * p_.partials.group_rows + (Row::kIsSmall ? 0 : crew.first_row);
    const uint32_t first = own.slice * blockDim.y, place = first + threadIdx.y;
    const Layout layout(p_, place);
    const bool idles = Row::kIsOffset && place >= crew.step_rows.value;
    const auto row_at = [&](int step, int stage) {
      const uint32_t row = start + place + step * crew.step_rows.value;
      return Row(p_, layout, row, !idles && row < start + crew.rows, stage);
    };
    if constexpr (Row::kIsSmall) {
      run_one(layout, row_at(0, 0));
    } else {
      run_many(layout, Row(p_, layout, start, true, 0), own.steps_from(first), row_at);
    }
    sums_.finish(layout, Row::kIsSmall ? blockIdx.x : own.partial(p_));
  }

 private:
  // As small_forward, with a single tile that goes straight to registers.
  FUSEDNORM_DEVICE void run_one(const Layout& layout, const Row& row) {
    const char* stats = row.address(p_.stats);
    arch::have_ready(row.address(p_.x), row.address(p_.grad_out), stats, p_.weight.data,
                     row.address(p_.grad.x), p_.partials.of_block(kNormedSum, blockIdx.x));
    arch::wait_for_previous_kernel(), arch::admit_next_kernel();
    const Row gradient = row;
    row.fetch(p_.x), gradient.fetch(p_.grad_out);
    const Parameter<Row> weight(p_, row, p_.weight, kWeightPrefetch);
    const Moments moments =
        row.exists() ? load_moments(arch::as_global(stats), centres()) : Moments{};
    row.for_each_vector_together(
        [&](const Coordinate& at) { gains_[at.vector] = weight.read(at); });
    process(layout, row, gradient, moments, true);
  }

  // `any_row` is one of the group's, for the operands that they share.
  template <class RowAt>
  FUSEDNORM_DEVICE void run_many(const Layout& layout, const Row& any_row, int steps,
                                 RowAt row_at) {
    const Cursor weight = any_row.cursor(p_.weight);
    arch::have_ready(weight.start);
    arch::wait_for_previous_kernel();
    // Ahead of the ring's first copies, which would otherwise delay each of start's loads in turn.
    any_row.prefetch(weight, kWeightPrefetch);
    Stages().each([&](auto& stage) { stage.prefetch(p_, any_row); });
    run_ring<!Row::kIsUnaligned>(
        p_, steps, [&](int step, int stage) { fetch(row_at(step, stage), stage); },
        [&] { start(any_row); },
        [&](int step, int stage) {
          const Row row = row_at(step, stage);
          process(layout, row, row, load_moments(row.stats_slot(), centres()), step == 0);
        });
  }

  FUSEDNORM_DEVICE bool centres() const { return (kStages & kCentre) && p_.options.centre; }

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_input(Visit visit) const {
    visit(p_.x), visit(p_.grad_out);
    const auto if_staged = [&](const Operand& operand) {
      if (operand.staged()) visit(operand);
    };
    Stages().each([&](auto& stage) { stage.inputs(p_, if_staged); });
  }

  FUSEDNORM_DEVICE void fetch(const Row& row, int stage) const {
    if (Row::kIsStreaming || (!Row::kIsTransposed && !row.exists())) return;
    row.vacate();
    for_each_input([&](const Operand& operand) { row.fetch(operand); });
    if (!row.exists()) return;
    End::prefetch(p_, row, stage);
    fetch_moments(row.stats_slot(), row.address(p_.stats), centres());
  }

  FUSEDNORM_DEVICE Vector load_gain(const Row& row, const Coordinate& at) const {
    const Site<Row> site{p_, row, at};
    Vector gain = effective_weight<N>(p_, [&] { return site.load(p_.weight); });
    Stages().each([&](auto& stage) { gain = stage.gain(site, gain); });
    return gain;
  }

  FUSEDNORM_DEVICE Vector gain(const Row& row, const Coordinate& at) const {
    return kVectors > 0 ? gains_[at.vector] : load_gain(row, at);
  }

  FUSEDNORM_DEVICE void start(const Row& row) {
    if constexpr (kVectors > 0) {
      row.for_each_vector([&](const Coordinate& at) { gains_[at.vector] = load_gain(row, at); });
    }
    reducer_.connect();
  }

  FUSEDNORM_DEVICE void process(const Layout& layout, const Row& row, const Row& gradient,
                                const Moments& saved, bool first_row) {
    const Moments moments = All::applied(p_, saved);
    for_each_input([&](const Operand& operand) { row.settle(operand); });
    const auto upstream = End::upstream(p_, gradient);
    // Both passes rebuild n and the gradient of n * gain, which costs less than keeping them would.
    const auto pass = [&](auto visit) {
      row.for_each_vector([&](const Coordinate& at) {
        const Site<Row> site{p_, row, at};
        Stages stages;
        Vector x = site.read(p_.x), grad = upstream(at);
        stages.each([&](auto& stage) { x = stage.recompute(site, x); });
        const Vector normed = moments.normalise(x);
        const auto affine = [&] {
          return p_.bias ? normed * gain(row, at) + site.load(p_.bias) : normed * gain(row, at);
        };
        stages.each_reversed([&](auto& stage) { grad = stage.through_after(site, grad, affine); });
        visit(at, stages, normed, grad, affine);
      });
    };

    float2 sums[Layout::kParts] = {};
    pass([&](const Coordinate& at, Stages&, Vector normed, Vector grad, auto) {
      normed = row.mask(normed, at), grad = row.mask(grad, at);
      const Vector grad_normed = grad * gain(row, at);
      const unsigned counted = row.counted(at);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (counted >> i & 1)
          add_gradient_terms(sums[i % Layout::kParts], grad_normed[i], normed[i]);
      }
      sums_.add(kNormedSum, at, grad, normed, first_row);
      sums_.add(kGradSum, at, grad, splat<N>(1.f), first_row);
    });
    const float2 means = All::through_moments(
        p_, saved, gradient_means(row.total(p_, reducer_, layout.join(sums)), p_, centres()));

    const Cursor grad_x = row.cursor(p_.grad.x);
    float total = 0.f;
    pass([&](const Coordinate& at, Stages& stages, Vector normed, Vector grad, auto affine) {
      grad = grad * gain(row, at);
      grad = tabulate<N>([&](int i) { return moments.input_gradient(grad[i], normed[i], means); });
      const auto sum = [&](ColumnSum which, Vector term) {
        term = row.mask(term, at);
        sums_.add(which, at, term, splat<N>(1.f), first_row);
#pragma unroll
        for (int i = 0; i < N; ++i) total += term[i];
      };
      stages.each_reversed(
          [&](auto& stage) { grad = stage.through_before({p_, row, at}, grad, affine, sum); });
      if (p_.grad.x) row.write_result(grad_x, at, grad);
    });
    if (p_.grad.x) row.finish_result(grad_x);
    Stages().each(
        [&](auto& stage) { stage.finish(p_, row, [&] { return reducer_.sum({total, 0.f}).x; }); });
  }

  const BackwardParams& p_;
  RowReducer reducer_;
  Vector gains_[kVectors > 0 ? kVectors : 1];
  ColumnSums<N, kVectors, kStages> sums_;
};

template <class Row, unsigned kStages>
FUSEDNORM_KERNEL(kMaxBackwardThreads, 1)
row_backward(FUSEDNORM_PARAMS(BackwardParams) p) {
  RowBackward<Row, kStages>(p).run();
}

}  // namespace fusednorm
