// From a call's bound operands to its plan. This asks the stages what they need, looks at the
// operands' dtypes and alignment, hands that to a family's planner as a `Problem`, and writes the
// result into the kernel's arguments.
#pragma once

#include "families/plan.h"
#include "stages/all.h"

namespace fusednorm {

// `contiguous_rows` describes the outputs, and chooses between the row and the column kernels.
// There is no plan if no kernel can read a transposed input where it lies. With `follows_add`, a
// call that has no residual gets the tile of one that has.
std::optional<Plan> plan_forward(const Outline& call, ForwardParams& params, bool contiguous_rows,
                                 bool follows_add, const DeviceFacts& device);
std::optional<Plan> plan_backward(const Outline& call, BackwardParams& params, uint32_t cohort_rows,
                                  bool contiguous_rows, DeviceFacts device);

}  // namespace fusednorm
