// What the device half of a stage can do. Its host half fills in the hooks of host.h.
//
// A stage has one struct for each direction, which derives from `ForwardHooks` or `BackwardHooks`
// and replaces the hooks that it needs. `Row` is the family's way of reaching memory. pipeline.cuh
// calls each hook on every stage in turn, so the kernels name no stage.
#pragma once

#include "device/moments.cuh"
#include "stages/affine.cuh"

namespace fusednorm {

// The default return type of the hooks that only the row kernels call. A stage's own version
// returns another type, so the pipeline can tell at compile time that it has been replaced. The
// column kernels refuse such a stage.
struct OnlyForRows {};

// The function of (values, coordinate) that does nothing.
struct Unchanged {
  template <class Values, class At>
  FUSEDNORM_DEVICE Values operator()(const Values& values, const At&) const {
    return values;
  }
};

template <class Row>
struct ForwardHooks {
  using Vector = typename Row::Vector;

  // The constructor may work out addresses, but must not touch global memory.
  FUSEDNORM_DEVICE ForwardHooks(const ForwardParams& p, const Row& row) : p(p), row(row) {}

  // Visits the stage's `Input`s (access/input.cuh), so that the kernel can fetch them beside x.
  template <class Visit>
  FUSEDNORM_DEVICE OnlyForRows for_each_input(Visit) {
    return {};
  }

  // Makes a pass of its own over the row, and points `x` at what the later passes are to read.
  FUSEDNORM_DEVICE OnlyForRows replace_x(const Operand*& /*x*/) const { return {}; }

  // Returns a function of (values, coordinate) that runs before the statistics, in every pass.
  FUSEDNORM_DEVICE auto before() const { return Unchanged(); }

  // May make the row's moments NaN, and with them all its results and gradients.
  FUSEDNORM_DEVICE OnlyForRows spoil(Moments&) const { return {}; }

  // Returns the moments that normalise the row, given those that were found and are saved.
  FUSEDNORM_DEVICE Moments applied(Moments found) const { return found; }

  // Runs between the normalisation and the weight.
  FUSEDNORM_DEVICE Vector scaled(Vector normed) const { return normed; }

  // Returns a function of (values, coordinate) that runs after the weight and the bias.
  FUSEDNORM_DEVICE auto after() const { return Unchanged(); }

  // For a stage that mixes columns. `values(at)` gives its input at a coordinate or a `Gather`, and
  // the stage calls `emit(coordinate, result)` once for each vector of the row, in any thread of
  // the row. Every lane of the warp must call this.
  template <class Values, class Emit>
  FUSEDNORM_DEVICE OnlyForRows mix(Values, Emit) const {
    return {};
  }

  // Writes the results, in the place of the usual store to `p.out`. `values(coordinate)` gives
  // them. Every thread of the cluster must call this.
  template <class Reducer, class Values>
  FUSEDNORM_DEVICE OnlyForRows store(Reducer&, Values) const {
    return {};
  }

  const ForwardParams& p;
  const Row& row;
};

// One vector of one row, as the stages see it in backward.
template <class Row>
struct BackwardVector {
  const BackwardParams& p;
  const Row& row;
  Coordinate at;

  // Reads a full-size input, from where it waits on chip.
  FUSEDNORM_DEVICE auto read(const Operand& operand) const { return row.read(operand, at); }
  // Reads an operand that rows share, from global memory.
  FUSEDNORM_DEVICE auto load(const Operand& operand) const {
    return row.load(row.cursor(operand), at);
  }
  // Writes a full-size gradient, if it is wanted.
  FUSEDNORM_DEVICE void write(const Operand& to, const typename Row::Vector& values) const {
    if (to) row.write(row.cursor(to), at, values);
  }
};

// Backward makes two passes over a row: one for the row's sums, and one for its gradients. Each
// vector gets a fresh stage object in each pass, so a hook that is not static may leave values in
// members for the later hooks. Below, n is the normalised value, and g is its gradient.
template <class Row>
struct BackwardHooks {
  using Vector = typename Row::Vector;
  using Here = BackwardVector<Row>;

  // Calls visit(operand, its Prefetch) for each input. One that has such a number is prefetched
  // once for the block's cohort. One that has none is fetched with each row, if it is full-size.
  template <class Visit>
  static FUSEDNORM_DEVICE OnlyForRows for_each_input(const BackwardParams&, Visit) {
    return {};
  }

  // Prefetches what else a row needs, beside its copies into that buffer of the ring.
  static FUSEDNORM_DEVICE OnlyForRows prefetch(const BackwardParams&, const Row&, int /*buffer*/) {
    return {};
  }

  // Changes the *gain*: the factor of n that every row of a cohort shares. It starts as the weight.
  static FUSEDNORM_DEVICE OnlyForRows scale_gain(const Here&, Vector& /*gain*/) { return {}; }

  // Returns the moments that normalised the row, given those that were saved.
  static FUSEDNORM_DEVICE Moments applied(const BackwardParams&, Moments saved) { return saved; }

  // Returns the row's means of g and of g * n, as far as they reach the gradient of x.
  static FUSEDNORM_DEVICE float2 through_moments(const BackwardParams&, Moments /*saved*/,
                                                 float2 means) {
    return means;
  }

  // Goes back through `mix`. `grad(at)` gives the gradient of its result, at a coordinate or a
  // `Gather`, and this returns such a function for its input. Every lane of the warp must call it.
  template <class Gradient>
  static FUSEDNORM_DEVICE OnlyForRows through_mix(const BackwardParams&, const Row&, Gradient) {
    return {};
  }

  // Repeats `before`.
  FUSEDNORM_DEVICE Vector recompute(const Here&, Vector x) { return x; }

  // Goes back through `after`. `affine()` gives n * gain + bias.
  template <class Affine>
  FUSEDNORM_DEVICE Vector through_after(const Here&, Vector grad, Affine) {
    return grad;
  }

  // In the second pass, goes back through `before` and `replace_x`, and writes the stage's own
  // gradients. `sums.add_to_columns(which, terms)` and `sums.add_to_row(terms)` gather the others.
  template <class Affine, class Sums>
  FUSEDNORM_DEVICE Vector through_before(const Here&, Vector grad, Affine, Sums&) const {
    return grad;
  }

  // Runs after the second pass. `total()` adds up the terms of `add_to_row`, and either all the
  // row's threads call it or none does.
  template <class Total>
  static FUSEDNORM_DEVICE OnlyForRows finish(const BackwardParams&, const Row&, Total) {
    return {};
  }
};

}  // namespace fusednorm
