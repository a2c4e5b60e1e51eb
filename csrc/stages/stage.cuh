// The hooks that a stage may fill in. `Row` is the family's way of reaching memory.
#pragma once

#include "device/moments.cuh"
#include "stages/affine.cuh"

namespace fusednorm {

FUSEDNORM_DEVICE auto unchanged() {
  return [](const auto& values, const Coordinate&) { return values; };
}

// One vector of one row, in backward.
template <class Row>
struct Site {
  const BackwardParams& p;
  const Row& row;
  Coordinate at;

  FUSEDNORM_DEVICE auto read(const Operand& operand) const { return row.read(operand, at); }
  FUSEDNORM_DEVICE auto load(const Operand& operand) const {
    return row.load(row.cursor(operand), at);
  }
  FUSEDNORM_DEVICE void write(const Operand& to, const typename Row::Vector& values) const {
    if (to) row.write(row.cursor(to), at, values);
  }
};

template <class Row>
struct Hooks {
  using Vector = typename Row::Vector;

  // Both directions: visits the full-size operands that the stage reads, and prefetches the others.
  template <class Params, class Visit>
  static FUSEDNORM_DEVICE void inputs(const Params&, Visit) {}
  template <class Params>
  static FUSEDNORM_DEVICE void prefetch(const Params&, const Row&) {}
  // The moments that normalise a row, given those that are saved.
  static FUSEDNORM_DEVICE Moments applied(const KernelParams&, Moments saved) { return saved; }

  // Forward. A pass of its own over the row; it returns what later passes read in place of `x`.
  static FUSEDNORM_DEVICE const Operand* prepare(const ForwardParams&, const Row&,
                                                 const Operand* x) {
    return x;
  }
  // These return functions of (values, coordinate): before the statistics, and after the affine.
  static FUSEDNORM_DEVICE auto before(const ForwardParams&, const Row&) { return unchanged(); }
  static FUSEDNORM_DEVICE auto after(const ForwardParams&, const Row&) { return unchanged(); }
  // Between the normalisation and the weight.
  static FUSEDNORM_DEVICE Vector scaled(const ForwardParams&, Vector normed) { return normed; }

  // Backward. What multiplies n in every row of a group, given what earlier stages made of it.
  static FUSEDNORM_DEVICE Vector gain(const Site<Row>&, Vector weight) { return weight; }
  // The row's means of g and of g * n, as far as they reach x's gradient.
  static FUSEDNORM_DEVICE float2 through_moments(const BackwardParams&, Moments /*saved*/,
                                                 float2 means) {
    return means;
  }
  // One object serves one vector in one pass, so these three may share members. They repeat
  // `before`, go back through `after`, and in the last pass go back through `before` and write the
  // stage's own gradients. `affine()` is n * gain + bias, and `sum(which, v)` adds to a column sum.
  FUSEDNORM_DEVICE Vector recompute(const Site<Row>&, Vector x) { return x; }
  template <class Affine>
  FUSEDNORM_DEVICE Vector through_after(const Site<Row>&, Vector grad, Affine) {
    return grad;
  }
  template <class Affine, class Sum>
  FUSEDNORM_DEVICE Vector through_before(const Site<Row>&, Vector grad, Affine, Sum) const {
    return grad;
  }
  // After the last pass. `total()` adds up the row's terms of `sum`; all threads call it, or none.
  template <class Total>
  static FUSEDNORM_DEVICE void finish(const BackwardParams&, const Row&, Total) {}
};

// The ends of the pipeline, which one stage at most may take over.
template <class Row>
struct Ends {
  // `output(coordinate)` gives the values. Every thread of the cluster must call this.
  template <class Reducer, class Output>
  static FUSEDNORM_DEVICE void store(const ForwardParams& p, const Row& row, Moments, Reducer&,
                                     Output output) {
    const Cursor out = row.cursor(p.out);
    row.for_each_vector([&](const Coordinate& at) { row.write_result(out, at, output(at)); });
    row.finish_result(out);
  }

  // A function that gives the gradient of those values. Every lane of the warp must call this.
  static FUSEDNORM_DEVICE auto upstream(const BackwardParams& p, const Row& row) {
    return [&](const Coordinate& at) { return row.read(p.grad_out, at); };
  }

  // With each row's copies, which go to ring stage `stage`.
  static FUSEDNORM_DEVICE void prefetch(const KernelParams&, const Row&, int /*stage*/) {}
};

}  // namespace fusednorm
