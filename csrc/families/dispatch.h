// Launches the kernels of a plan. In every function, `device` must be the current device.
#pragma once

#include "families/device.h"
#include "families/elementwise/elementwise.h"
#include "families/group/group.h"
#include "families/problem.h"
#include "families/transpose/transpose.h"

namespace fusednorm {

// A call that is ready to be launched.
template <class Params>
struct Planned {
  Params params;
  Plan plan;
};

// Whether two calls may be given to one of the functions below together.
bool can_share_launch(const Plan& first, const Plan& second);

void launch_forward(const Planned<ForwardParams>& call, int device);
void launch_forward(const Planned<ForwardParams>& first, const Planned<ForwardParams>& second,
                    int device);

// Backward needs this many floats of scratch memory, and two calls need the sum of theirs.
int64_t scratch_floats(const BackwardParams& params, const Plan& plan);
void launch_backward(Planned<BackwardParams>& call, float* scratch, int device);
void launch_backward(Planned<BackwardParams>& first, Planned<BackwardParams>& second,
                     float* scratch, int device);

// In backward, `grads` are the gradients of the operands that have a value for each channel.
void launch_groups(const GroupParams& params, const Plan& plan, const PerOperand<Operand>& grads,
                   int device);

void launch_transpose(const TransposeParams& params, int64_t matrices, int element_bytes,
                      int device);

void launch_wide_sum(const WideSumParams& params, int device);
void launch_epilogue(const EpilogueParams& params, Format format, int device);

// The names under which `probes::take_launches` may report kernels.
std::vector<std::string> kernel_names();

}  // namespace fusednorm
