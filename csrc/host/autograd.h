// The eager path: the operation as a C++ autograd node.
#pragma once

#include <functional>

#include "host/ops.h"

namespace fusednorm {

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
