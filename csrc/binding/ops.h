// The one operation, on tensors: its checks, its launches and its autograd node.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "stages/host.h"

namespace fusednorm {

using Tensors = PerOperand<at::Tensor>;  // Absent ones are undefined.

struct Call {
  Tensors in;
  Options options;

  // Whether there are no other operands than these.
  bool has_only(std::initializer_list<int> ids) const;
  bool scales_branch() const {
    return in.branch_scale.defined() || in.seed.defined() || options.branch_gain != 1;
  }
};

// With FP8 output, `stats` holds the scales, unless one was given.
struct Outputs {
  at::Tensor out, stats, summed;
};

// `call` has the operands that backward keeps. Its x is the sum if there was a residual, and then
// `branch` is forward's x, which only branch_scale's gradient needs.
struct Backward {
  Call call;
  at::Tensor grad_out, grad_summed, stats, branch;
  PerOperand<std::optional<at::ScalarType>> wanted;
};

constexpr at::ScalarType scalar_type(TorchDType dtype) {
  return static_cast<at::ScalarType>(dtype);
}
constexpr TorchDType torch_dtype(at::ScalarType dtype) { return static_cast<TorchDType>(dtype); }

static_assert(scalar_type(TorchDType::kFloat32) == at::kFloat);

// The operator can be called directly, so these refuse whatever the kernels could misread. The
// outline that they return refers to the call's options.
Outline check_forward(const Call& call, const Outputs& given);
Outline check_backward(const Backward& backward);

// With an `explanation` to fill in, nothing is launched. The caller answers for how the outputs
// that are `given` overlap: `out` may be x, and `summed` the residual.
Outputs forward(const Call& call, bool keep_stats, std::string* explanation = nullptr,
                Outputs given = {});

// The gradients of x and the residual are one tensor when they are equal.
Tensors backward(const Backward& backward, bool in_place);

// Either direction of a checked call with `groups`. In backward, `out` is x's gradient, if wanted.
void run_groups(const Call& call, const at::Tensor& stats, const at::Tensor& grad_out,
                const at::Tensor& out, const Tensors& grads, std::string* explanation);

// Whether nothing (a mode, a transform, a tracer) expects to see the operators being called.
bool in_plain_eager_mode();

// Whether the kernels may read the tensor's memory and be done. True of an absent tensor.
bool is_plain(const at::Tensor& tensor);

bool needs_gradient(const Call& call);

// Records a node only if a gradient is needed.
Outputs apply(const Call& call, bool in_place);

// Takes over from backward() when that must itself be differentiable or visible to the dispatcher,
// or must give cos and sin their gradients.
// It is never destroyed: it holds a Python object, and the interpreter goes first.
inline auto& backward_fallback = *new std::function<Tensors(const Backward&)>;

}  // namespace fusednorm
