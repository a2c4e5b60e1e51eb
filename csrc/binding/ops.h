// Declares the one operation in terms of torch's tensors. checks.cpp refuses a bad call, ops.cpp
// and groups.cpp allocate and launch, and autograd.cpp records the node that runs backward.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <string>

#include "stages/host.h"

namespace fusednorm {

using Tensors = PerOperand<at::Tensor>;  // An absent operand is an undefined tensor.

// The counterpart of Python's `Call`.
struct Call {
  Tensors in;
  Options options;
  // If this is set, x is the sum that an earlier call wrote. Its rows are then divided among the
  // threads as that call's were, so that their statistics have the same bits.
  bool follows_add = false;

  // Returns whether every operand that is present is one of `ids`.
  bool has_only(std::initializer_list<int> ids) const;
  // Returns whether x is multiplied by anything, or dropped out, before it joins the residual.
  bool scales_branch() const {
    return in.branch_scale.defined() || in.seed.defined() || options.branch_gain != 1;
  }
};

struct Outputs {
  at::Tensor out;
  // These are the statistics that backward needs. An FP8 output has no backward, and puts its
  // dynamic scales here.
  at::Tensor stats;
  at::Tensor summed;  // This is x plus the residual, and is undefined if there is no residual.
};

// The arguments of a backward pass.
struct Backward {
  Call call;  // It has the operands that forward kept. If there was a residual, its x is the sum.
  at::Tensor grad_out, grad_summed, stats;
  at::Tensor branch;  // This is forward's own x, which only the gradient of branch_scale needs.
  // This has the dtype of each gradient that is to be computed, and is empty for the others.
  PerOperand<std::optional<at::ScalarType>> wanted;
};

constexpr at::ScalarType scalar_type(TorchDType dtype) {
  return static_cast<at::ScalarType>(dtype);
}
constexpr TorchDType torch_dtype(at::ScalarType dtype) { return static_cast<TorchDType>(dtype); }

static_assert(scalar_type(TorchDType::kFloat32) == at::kFloat);

// These throw for any call that the kernels could misread. Python has usually checked it already,
// but the operator can also be called directly. The outline that they return holds a reference to
// the call's options.
Outline check_forward(const Call& call, const Outputs& given);
Outline check_backward(const Backward& backward);

// Checks and launches a call, and allocates the outputs that are not `given`. The caller must
// ensure that a given output overlaps nothing, except that `out` may be x and `summed` the
// residual. If there is an `explanation`, it receives a description of the plan, and nothing is
// launched.
Outputs forward(const Call& call, bool keep_stats, std::string* explanation = nullptr,
                Outputs given = {});

// Returns what is left of a call once its add has given `summed`. A call without an add has no sum,
// and is returned whole.
Call from_the_sum(Call call, const at::Tensor& summed);

// Returns whether that rest of a call with a residual, which gave `outputs`, makes the same `out`
// to the bit.
bool can_repeat_from_sum(const Call& call, const Outputs& outputs);

// Returns the wanted gradients. Those of x and the residual are one tensor when they are equal.
// With `in_place`, x's gradient may be written over `grad_out`.
Tensors backward(const Backward& backward, bool in_place);

// These are for two calls with a rotation, such as a layer's queries and keys. They give the
// results of the two calls made one by one, in one launch if the plans agree. No given output may
// overlap anything of the other call's.
template <class T>
using Both = std::array<T, 2>;
Both<Outputs> forward(const Both<Call>& calls, bool keep_stats, Both<Outputs> given = {});
Both<Tensors> backward(const Both<Backward>& backwards);

// Runs a checked group norm: backward if `grad_out` is defined, and otherwise forward. In backward,
// `out` receives x's gradient, and is undefined if that is not wanted.
void run_groups(const Call& call, const at::Tensor& stats, const at::Tensor& grad_out,
                const at::Tensor& out, const Tensors& grads, std::string* explanation);

// Returns false if a dispatch mode, a transform or a tracer expects to see the operators that run.
bool in_plain_eager_mode();

// Returns whether the tensor is no more than its values in memory. A wrapper, a lazily negated view
// and a tensor with a tangent are more. An undefined tensor counts as plain.
bool is_plain(const at::Tensor& tensor);

bool needs_gradient(const Call& call);

// Runs forward, and records an autograd node if a gradient is needed.
Outputs apply(const Call& call, bool in_place);
Both<Outputs> apply(const Both<Call>& calls);

// The autograd node calls this in place of `backward` if the pass must itself be differentiable, be
// visible to the dispatcher, or give cos and sin their gradients. It is never destroyed, because it
// holds a Python object, and the interpreter ends before static objects do.
inline auto& backward_fallback = *new std::function<Tensors(const Backward&)>;

}  // namespace fusednorm
