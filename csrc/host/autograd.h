// The eager path: the operation as a C++ autograd node.
#pragma once

#include <ATen/record_function.h>

#include <functional>

#include "host/ops.h"

namespace fusednorm {

// Shows a call that bypasses the dispatcher to torch.profiler, under its operator's name.
class ProfilerEvent {
 public:
  explicit ProfilerEvent(const char* name, bool wanted = true) {
    if (wanted && record_.isActive()) record_.before(name);
  }

 private:
  at::RecordFunction record_{at::RecordScope::FUNCTION};
};

// Whether nothing (a mode, a transform, a tracer) expects to see the operators being called.
bool in_plain_eager_mode();

// Whether the kernels may read the tensor's memory and be done. True of an absent tensor.
bool is_plain(const at::Tensor& tensor);

// Returns (out, summed), recording a node only if a gradient is needed.
std::pair<at::Tensor, at::Tensor> apply(const Tensors& operands, const Formula& formula,
                                        const ForwardDtypes& dtypes, bool in_place);

// Takes over from backward() when that must itself be differentiable or visible to the dispatcher,
// or must give cos and sin their gradients.
using BackwardFunction = std::function<decltype(backward)>;
void set_backward_fallback(BackwardFunction fallback);

}  // namespace fusednorm
