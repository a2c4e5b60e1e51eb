// Launches the kernels of a plan. In every function, `device` must be the current device.
#pragma once

#include "families/device.h"
#include "families/group/group.h"
#include "families/problem.h"
#include "families/transpose/transpose.h"

namespace fusednorm {

// Launches the plan's own kernel alone, which is all that a forward call takes.
void launch(const Plan& plan, const void* params, int device);

// Backward needs this many floats of scratch memory.
int64_t scratch_floats(const BackwardParams& params, const Plan& plan);
void launch_backward(BackwardParams& params, const Plan& plan, float* scratch, int device);

// In backward, `grads` are the gradients of the operands that have a value for each channel.
void launch_groups(const GroupParams& params, const Plan& plan, const PerOperand<Operand>& grads,
                   int device);

void launch_transpose(const TransposeParams& params, int64_t matrices, int element_bytes,
                      int device);

// The names under which `probes::take_launches` may report kernels.
std::vector<std::string> kernel_names();

}  // namespace fusednorm
