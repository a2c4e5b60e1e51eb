// From bound operands to launches: picks the format and features, plans, and assigns slots.
//
// On entry, an input with a value for every element of x has slot 0, and one that is broadcast over
// rows has a negative slot. `contiguous_rows` describes the outputs, and chooses between the row
// and the column kernels. `device` must be the current device.
#pragma once

#include "host/plan.h"

namespace fusednorm {

// The gradients of operands that are broadcast over rows, which finalize writes.
struct SharedGradients {
  Operand weight, bias, scale, shift, branch_scale;
};

Plan plan_forward(ForwardParams& params, bool contiguous_rows, int device);
void launch_forward(const ForwardParams& params, const Plan& plan, int device);

class BackwardLaunch {
 public:
  BackwardLaunch(BackwardParams& params, const SharedGradients& gradients, uint32_t group_rows,
                 bool contiguous_rows, int device);
  int64_t scratch_floats() const;
  void run(float* scratch);

 private:
  bool needs(int sum) const;
  bool sums_are_gradients() const;
  int plan_finalize(FinalizeParams& finalize) const;

  BackwardParams& params_;
  const SharedGradients& gradients_;
  int device_;
  Plan plan_;
};

// For tests and tuning. The setters must not run beside a call in another thread.
namespace probes {

std::vector<std::string> kernel_names();
void record_launches(bool on);
std::vector<std::string> take_launches();
// Plans for a smaller device than the real one. Zero keeps the real figure.
void pretend_device(int multiprocessors, int shared_bytes, bool clusters);
void force_tile(const std::optional<Tile>& tile);

}  // namespace probes
}  // namespace fusednorm
