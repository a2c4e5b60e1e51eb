// The device halves of the stages in the order of the formula, and the loops that call their hooks.
// A kernel has only the stages that its features ask for. The others are replaced by empty hooks.
#pragma once

#include <utility>

#include "stages/activate.cuh"
#include "stages/add.cuh"
#include "stages/gate.cuh"
#include "stages/l2.cuh"
#include "stages/modulate.cuh"
#include "stages/pre_bias.cuh"
#include "stages/quantise.cuh"
#include "stages/rotate.cuh"

namespace fusednorm {

// `Hook` is a function that calls one hook of the stage that it is given.
template <class Stage, class Hook>
constexpr bool kReplaces =
    !std::is_same_v<decltype(std::declval<Hook>()(std::declval<Stage&>())), OnlyForRows>;

// One stage of a `Chain`. Its place tells it apart from other stages of the same type.
template <size_t kPlace, class Stage>
struct Link {
  Stage stage;
};

// Returns a function of (values, coordinate) that applies the given ones in turn.
FUSEDNORM_DEVICE Unchanged in_turn() { return {}; }
template <class First, class... Others>
FUSEDNORM_DEVICE auto in_turn(First first, Others... others) {
  const auto rest = in_turn(others...);
  if constexpr (std::is_same_v<First, Unchanged>) {
    return rest;
  } else if constexpr (std::is_same_v<decltype(rest), const Unchanged>) {
    return first;
  } else {
    return [=](const auto& values, const auto& at) { return rest(first(values, at), at); };
  }
}

template <class Places, class... Stages>
class ChainOf;

// A list of stage objects. It calls their hooks directly, and not through a recursion, because nvcc
// optimises a hook's code again in every function that it is inlined through.
template <size_t... kPlaces, class... Stages>
class ChainOf<std::index_sequence<kPlaces...>, Stages...> : Link<kPlaces, Stages>... {
 public:
  template <class... Arguments>
  FUSEDNORM_DEVICE explicit ChainOf(const Arguments&... arguments)
      : Link<kPlaces, Stages>{Stages(arguments...)}... {}

  template <class Visit>
  FUSEDNORM_DEVICE void each(Visit visit) {
    (visit(stage_at<kPlaces>(*this)), ...);
  }
  template <class Visit>
  FUSEDNORM_DEVICE void each_reversed(Visit visit) {
    (visit(stage_at<sizeof...(Stages) - 1 - kPlaces>(*this)), ...);
  }

  // Returns one function that applies, in turn, the functions that hook(stage) returns.
  template <class Hook>
  FUSEDNORM_DEVICE auto composed(Hook hook) {
    return in_turn(hook(stage_at<kPlaces>(*this))...);
  }

  // Returns hook(stage) for the one stage that has replaced that hook, or else otherwise().
  template <class Hook, class Otherwise>
  FUSEDNORM_DEVICE auto replaced_or(Hook hook, Otherwise otherwise) {
    static_assert((kReplaces<Stages, Hook> + ...) <= 1, "only one stage may have it");
    if constexpr (kIsReplaced<Hook>) {
      return hook(stage_at<((kReplaces<Stages, Hook> ? kPlaces : 0) + ...)>(*this));
    } else {
      return otherwise();
    }
  }

  // Whether any stage has replaced the hook, which is one of those that are `OnlyForRows`.
  template <class Hook>
  static constexpr bool kIsReplaced = (kReplaces<Stages, Hook> || ...);

 private:
  template <size_t kPlace, class Stage>
  static FUSEDNORM_DEVICE Stage& stage_at(Link<kPlace, Stage>& link) {
    return link.stage;
  }
};

template <class... Stages>
using Chain = ChainOf<std::index_sequence_for<Stages...>, Stages...>;

template <class Row, unsigned kFeature, template <class> class Stage>
using ForwardIf = std::conditional_t<Row::has(kFeature), Stage<Row>, ForwardHooks<Row>>;

template <class Row>
using ForwardStages = Chain<ForwardIf<Row, kAdd, AddForward>,            //
                            ForwardIf<Row, kPreBias, PreBiasForward>,    //
                            ForwardIf<Row, kGate, GateForward>,          //
                            ForwardIf<Row, kL2, L2Forward>,              //
                            ForwardIf<Row, kModulate, ModulateForward>,  //
                            ForwardIf<Row, kActivate, ActivateForward>,  //
                            ForwardIf<Row, kRotate, RotateForward>,      //
                            ForwardIf<Row, kQuantise, QuantiseForward>>;

template <class Row, bool kIsPresent, template <class> class Stage>
using BackwardIf = std::conditional_t<kIsPresent, Stage<Row>, BackwardHooks<Row>>;

template <class Row>
using BackwardStages = Chain<BackwardIf<Row, Row::has(kAdd), AddBackward>,
                             BackwardIf<Row, Row::has(kPreBias), PreBiasBackward>,
                             BackwardIf<Row, Row::has(kGate), GateBackward>,
                             BackwardIf<Row, Row::has(kL2), L2Backward>,
                             BackwardIf<Row, Row::has(kFullScale), FullScaleBackward>,
                             BackwardIf<Row, Row::kMayHaveCohorts, SharedScaleBackward>,
                             BackwardIf<Row, Row::has(kActivate), ActivateBackward>,
                             BackwardIf<Row, Row::has(kRotate), RotateBackward>>;

// The hooks that pass one value through every stage.

template <class Stages>
FUSEDNORM_DEVICE Moments applied_moments(Stages& stages, Moments moments) {
  stages.each([&](auto& stage) { moments = stage.applied(moments); });
  return moments;
}

template <class Stages, class Vector>
FUSEDNORM_DEVICE Vector scaled(Stages& stages, Vector normed) {
  stages.each([&](auto& stage) { normed = stage.scaled(normed); });
  return normed;
}

template <class Row>
FUSEDNORM_DEVICE Moments applied_moments(const BackwardParams& p, Moments moments) {
  BackwardStages<Row>().each([&](auto& stage) { moments = stage.applied(p, moments); });
  return moments;
}

template <class Row>
FUSEDNORM_DEVICE float2 through_moments(const BackwardParams& p, Moments saved, float2 means) {
  BackwardStages<Row>().each([&](auto& stage) { means = stage.through_moments(p, saved, means); });
  return means;
}

// A family that does not call the hooks that are `OnlyForRows` calls one of these instead. They do
// nothing, and compile only if none of the kernel's stages has replaced such a hook.

template <class... Results>
FUSEDNORM_DEVICE void must_be_defaults(Results...) {
  static_assert((std::is_same_v<Results, OnlyForRows> && ...), "only row kernels call this hook");
}

template <class Row>
FUSEDNORM_DEVICE void refuse_row_hooks(const ForwardParams& p, const Row& row) {
  const Operand* x = &p.x;
  const Unchanged unused{};
  Moments moments;
  ForwardStages<Row>(p, row).each([&](auto& stage) {
    must_be_defaults(stage.for_each_input(unused), stage.replace_x(x), stage.spoil(moments),
                     stage.mix(unused, unused), stage.store(unused, unused));
  });
}

template <class Row>
FUSEDNORM_DEVICE void refuse_row_hooks(const BackwardParams& p, const Row& row) {
  typename Row::Vector gain;
  const Unchanged unused{};
  BackwardStages<Row>().each([&](auto& stage) {
    must_be_defaults(stage.for_each_input(p, unused), stage.prefetch(p, row, 0),
                     stage.scale_gain({p, row, {}}, gain), stage.through_mix(p, row, unused),
                     stage.finish(p, row, unused));
  });
}

}  // namespace fusednorm
