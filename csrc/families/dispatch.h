// From bound operands to launches: picks the format and access, plans, and assigns slots.
//
// On entry, an operand with a value for every element of x has slot 0, or kTransposedSlot if it
// runs across the outputs' memory order. One that is broadcast over rows has a negative slot.
// `contiguous_rows` describes the outputs, and chooses between the row and the column kernels.
// `device` must be the current device. There is no plan if no kernel can read a transposed input
// where it lies.
#pragma once

#include "families/group/group.h"
#include "families/transpose/transpose.h"

namespace fusednorm {

constexpr int kTransposedSlot = 1;

// Notes the environment variables that later backward plans depend on. The caller must hold
// Python's GIL, because `getenv` is not safe beside another thread's change to `os.environ`.
void read_environment();

std::optional<Plan> plan_forward(ForwardParams& params, bool contiguous_rows, int device);
void launch(const Plan& plan, const void* params, int device);

std::optional<Plan> plan_backward(BackwardParams& params, uint32_t group_rows, bool contiguous_rows,
                                  int device);
int64_t scratch_floats(const BackwardParams& params, const Plan& plan);
void launch_backward(BackwardParams& params, const Plan& plan, float* scratch, int device);

Plan plan_group_call(GroupParams& params, int device);
void launch_groups(const GroupParams& params, const Plan& plan, const PerOperand<Operand>& grads,
                   int device);

void launch_transpose(const TransposeParams& params, int64_t matrices, int element_bytes,
                      int device);

// For tests and tuning. The setters must not run beside a call in another thread.
namespace probes {

std::vector<std::string> kernel_names();
void record_launches(bool on);
std::vector<std::string> take_launches();
// Plans for another device, no larger than the real one. Zero keeps the real figure.
void pretend_device(int multiprocessors, int shared_bytes, bool clusters, float bytes_per_cycle);
void force_tile(const std::optional<Tile>& tile);

}  // namespace probes
}  // namespace fusednorm
