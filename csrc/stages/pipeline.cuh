// The stages in the order of the formula, and the loops over those that a kernel has.
#pragma once

#include "stages/activation.cuh"
#include "stages/add.cuh"
#include "stages/gate.cuh"
#include "stages/l2.cuh"
#include "stages/modulate.cuh"
#include "stages/pre_bias.cuh"
#include "stages/quantise.cuh"
#include "stages/rotary.cuh"

namespace fusednorm {

template <class First, class... Others>
struct Chain {
  First first;
  Chain<Others...> rest;

  template <class Visit>
  FUSEDNORM_DEVICE void each(Visit visit) {
    visit(first), rest.each(visit);
  }
  template <class Visit>
  FUSEDNORM_DEVICE void each_reversed(Visit visit) {
    rest.each_reversed(visit), visit(first);
  }

  // The functions that hook(stage) returns, applied in turn.
  template <class Hook>
  FUSEDNORM_DEVICE auto composed(Hook hook) const {
    const auto head = hook(first);
    const auto tail = rest.composed(hook);
    return [=](const auto& values, const Coordinate& at) { return tail(head(values, at), at); };
  }
};

template <>
struct Chain<void> {
  template <class Visit>
  FUSEDNORM_DEVICE void each(Visit) {}
  template <class Visit>
  FUSEDNORM_DEVICE void each_reversed(Visit) {}
  template <class Hook>
  FUSEDNORM_DEVICE auto composed(Hook) const {
    return unchanged();
  }
};

template <class Row, unsigned kStages>
struct Pipeline {
  template <unsigned kStage, class S, class Otherwise = Hooks<Row>>
  using If = std::conditional_t<kStage != 0, S, Otherwise>;

  using Stages =
      Chain<If<kStages & kAdd, Add<Row, kStages>>, If<kStages & kPreBias, PreBias<Row>>,
            If<kStages & kGate, Gate<Row>>, If<kStages & kL2, L2<Row>>,
            If<kStages & kModulate, Modulate<Row>>, If<!Row::kIsOffset, SharedModulation<Row>>,
            If<kStages & kActivate, Activate<Row>>, void>;
  using End = If<kStages & kRotate, Rotate<Row, (kStages & kHeads) != 0>,
                 If<kStages & kQuantise, Quantise<Row>, Ends<Row>>>;

  // The hooks that need no object, through every stage.
  template <class Params>
  static FUSEDNORM_DEVICE Moments applied(const Params& p, Moments moments) {
    Stages().each([&](auto& stage) { moments = stage.applied(p, moments); });
    return moments;
  }
  static FUSEDNORM_DEVICE auto scaled(const ForwardParams& p, typename Row::Vector normed) {
    Stages().each([&](auto& stage) { normed = stage.scaled(p, normed); });
    return normed;
  }
  static FUSEDNORM_DEVICE float2 through_moments(const BackwardParams& p, Moments saved,
                                                 float2 means) {
    Stages().each([&](auto& stage) { means = stage.through_moments(p, saved, means); });
    return means;
  }
};

}  // namespace fusednorm
