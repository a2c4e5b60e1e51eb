// The host halves of all the stages, and the kernels' complete arguments.
#pragma once

#include "stages/activate.h"
#include "stages/add.h"
#include "stages/affine.h"
#include "stages/dropout.h"
#include "stages/gate.h"
#include "stages/l2.h"
#include "stages/modulate.h"
#include "stages/pre_bias.h"
#include "stages/quantise.h"
#include "stages/rotate.h"

namespace fusednorm {

// The weight and the bias come first, because later stages adjust their rounding and gradients.
struct HostStages {
  AffineHost affine;
  ModulateHost modulate;
  RotateHost rotate;
  L2Host l2;
  DropoutHost dropout;
  QuantiseHost quantise;
  AddHost add;
  PreBiasHost pre_bias;
  GateHost gate;
  ActivateHost activate;

  template <class Visit>
  void each(Visit visit) {
    visit(affine);
    each_optional(visit);
  }

  template <class Visit>
  void each_used_by(const Outline& call, Visit visit) {
    visit(affine);
    each_optional([&](auto& stage) {
      if (stage.used_by(call)) visit(stage);
    });
  }

 private:
  template <class Visit>
  void each_optional(Visit visit) {
    const auto all = [&](auto&... stages) { (visit(stages), ...); };
    all(modulate, rotate, l2, dropout, quantise, add, pre_bias, gate, activate);
  }
};

struct ForwardParams : ForwardBase {
  HostStages stages;
};

struct BackwardParams : BackwardBase {
  HostStages stages;
};

inline SummedGradients summed_gradients(const BackwardBase& p) {
  SummedGradients gradients;
  HostStages().each([&](auto& stage) { stage.list_gradients(p, gradients); });
  return gradients;
}

}  // namespace fusednorm
