// The one operation, on tensors: checks, allocation and launches, with no autograd.
//
//   x -> summed = residual + x * branch_scale -> gate first -> normalise -> weight, bias
//     -> (scale, shift | gate after | rotate | quantise) -> out
//
// Operands broadcast against x with the normalised dimension moved last. Absent ones are undefined.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string>

#include "params.h"

namespace fusednorm {

enum OperandIndex {
  kX,
  kWeight,
  kBias,
  kResidual,
  kBranchScale,
  kGateInput,
  kScale,
  kShift,
  kCos,
  kSin,
  kOperandCount
};
using Tensors = std::array<at::Tensor, kOperandCount>;
using GradientDtypes = std::array<std::optional<at::ScalarType>, kOperandCount>;

// The options that both directions need.
struct Formula {
  double eps = 0;
  double weight_offset = 0;
  double scale_offset = 0;
  int64_t dim = -1;  // Negative.
  Activation activation = Activation::kSilu;
  bool centre = false;
  bool gate_first = false;
  bool interleaved = false;
};

struct ForwardDtypes {
  std::optional<at::ScalarType> step;  // What stepwise rounding rounds n to; empty to round once.
  at::ScalarType out;
  std::optional<at::ScalarType> summed;
};

struct ForwardResult {
  at::Tensor out, summed, stats;
};

// What backward reads. `normalised` is the sum if there was a residual, else x. `branch` is x, and
// only branch_scale's gradient needs it.
struct Saved {
  at::Tensor normalised, stats, weight, bias, branch, branch_scale, gate, scale, cos, sin;
};

bool is_supported(at::ScalarType dtype);
c10::DeviceType kernel_device_type();

ForwardResult forward(const Tensors& operands, const Formula& formula, const ForwardDtypes& dtypes,
                      bool keep_stats);

struct QuantisedResult {
  at::Tensor values, scales, summed;
};

// Forward with an FP8 `dtypes.out`. The scales are `scale` itself if it is defined, and else are
// found for each row, or for each group of `group_size` columns.
QuantisedResult quantised_forward(const Tensors& operands, const Formula& formula,
                                  const ForwardDtypes& dtypes, const at::Tensor& scale,
                                  std::optional<int64_t> group_size);

// Returns the gradients that have a dtype in `wanted`, which cos and sin may not. Those of x and
// the residual are one tensor when they are equal.
Tensors backward(const at::Tensor& grad_out, const at::Tensor& grad_summed, const Saved& saved,
                 const Formula& formula, const GradientDtypes& wanted, bool in_place);

std::string explain(const Tensors& operands, const Formula& formula, const ForwardDtypes& dtypes);

}  // namespace fusednorm
