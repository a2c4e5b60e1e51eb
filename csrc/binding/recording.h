// Records what a Python function does to tensors, as a list of steps that can be run on others.
//
// A step is either an ATen operator, such as a view, or a piece of the extension's own work. The
// operators are observed through RecordFunction, the profiler's hook, which changes nothing about
// how they run. They are repeated through the dispatcher, so autograd sees them as it did then.
//
// Tensors are known by their *slots*, which number them in their order of appearance: first the
// undefined tensor, then the function's arguments, and then each step's results. A recording is
// abandoned as soon as anything happens that it cannot account for.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "binding/replay.h"

namespace fusednorm {

struct Step {
  Work work;
  std::vector<int> input_slots;

  // Appends the step's results to the tensors of the earlier slots.
  void run(TensorVector& slots) const {
    TensorVector inputs;
    for (const int slot : input_slots) inputs.push_back(slots[slot]);
    for (at::Tensor& result : work(inputs)) slots.push_back(std::move(result));
  }
};

// Lists the tensors among an operator's arguments or results, with those in lists of tensors.
template <class Values>
TensorVector tensors_among(const Values& values) {
  TensorVector tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    if (!value.isTensorList()) continue;
    for (const c10::IValue& item : value.toListRef()) tensors.push_back(item.toTensor());
  }
  return tensors;
}

// Returns whether two tensors have the same elements in the same memory, and neither has a
// gradient.
inline bool is_shallow_copy(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && a.key_set() == b.key_set() && a.storage().is_alias_of(b.storage()) &&
         a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() &&
         a.strides() == b.strides() && a.dtype() == b.dtype() && !a.requires_grad() &&
         !b.requires_grad();
}

// This is the `Work` of calling an ATen operator with new tensors and the same other arguments.
class OperatorCall {
 public:
  // The result is empty if the event is not such a call, or has an argument that cannot be kept.
  static std::optional<OperatorCall> of(const at::RecordFunction& event) {
    const std::optional<c10::OperatorName> name = event.operator_name();
    // Torch calls lift_fresh on a tensor that it has filled from Python's data, unobserved.
    if (!name || name->getNamespace() != "aten" || name->name == "aten::lift_fresh") return {};
    OperatorCall call(*c10::Dispatcher::singleton().findOp(*name));
    for (const c10::IValue& value : event.inputs()) {
      Argument& argument = call.arguments_.emplace_back();
      if (value.isTensor()) {
        argument.is_tensor = true;
      } else if (value.isTensorList()) {
        argument.list_length = value.toListRef().size();
      } else if (value.isNone() || value.isScalar() || value.isIntList() || value.isDevice() ||
                 value.isString()) {
        argument.constant = value;
      } else {
        return {};
      }
    }
    return call;
  }

  TensorVector operator()(c10::ArrayRef<at::Tensor> tensors) const {
    torch::jit::Stack stack;
    stack.reserve(arguments_.size());
    size_t next = 0;
    for (const Argument& argument : arguments_) {
      if (argument.is_tensor) {
        stack.emplace_back(tensors[next++]);
      } else if (argument.list_length) {
        stack.emplace_back(tensors.slice(next, *argument.list_length));
        next += *argument.list_length;
      } else {
        stack.push_back(argument.constant);
      }
    }
    operator_.callBoxed(stack);
    return tensors_among(stack);
  }

 private:
  struct Argument {
    bool is_tensor = false;
    std::optional<size_t> list_length;  // This is set for a list of tensors.
    c10::IValue constant;
  };

  explicit OperatorCall(c10::OperatorHandle handle) : operator_(std::move(handle)) {}

  c10::OperatorHandle operator_;
  std::vector<Argument> arguments_;
};

// Records its thread's steps for as long as it lives. A thread has at most one at a time.
class Recording {
 public:
  static inline thread_local Recording* current = nullptr;

  // `slots` has the undefined tensor and the function's arguments.
  explicit Recording(TensorVector slots) : slots_(std::move(slots)) {
    at::RecordFunctionCallback observer(before_operator, after_operator);
    observer_ = at::addThreadLocalCallback(observer.needsInputs(true).needsOutputs(true));
    current = this;
  }
  ~Recording() {
    current = nullptr;
    at::removeCallback(observer_);
  }
  Recording(const Recording&) = delete;

  // Whatever happens inside a step is that step's own business, and so is not recorded.
  bool is_between_steps() const { return !is_abandoned_ && !is_inside_step_; }
  void abandon() { is_abandoned_ |= !is_inside_step_; }

  // If a step throws, it is never ended, and then the recording is not complete.
  void begin_step(Work work, c10::ArrayRef<at::Tensor> inputs) {
    // A replay runs every step in its caller's gradient mode.
    if (at::GradMode::is_enabled() != has_grad_mode_) abandon();
    Step& step = steps_.emplace_back(Step{std::move(work), /*input_slots=*/{}});
    for (const at::Tensor& input : inputs) step.input_slots.push_back(slot_of(input));
    is_inside_step_ = true;
  }
  void end_step(c10::ArrayRef<at::Tensor> results, bool is_ours) {
    slots_.append(results.begin(), results.end());
    has_own_step_ |= is_ours;
    is_inside_step_ = false;
  }

  // A tensor that is no argument and no step's result has no slot, and abandons the recording.
  int slot_of(const at::Tensor& tensor) {
    const auto is_it = [&](const at::Tensor& known) { return known.is_same(tensor); };
    // Factories such as `torch.randint` hand Python a shallow copy of their operator's result.
    if (std::none_of(slots_.begin(), slots_.end(), is_it)) {
      const auto is_its_source = [&](const at::Tensor& known) {
        return is_shallow_copy(tensor, known);
      };
      const auto source = std::find_if(slots_.begin() + first_result_, slots_.end(), is_its_source);
      if (source != slots_.end()) *source = tensor;
    }
    const auto found = std::find_if(slots_.begin(), slots_.end(), is_it);
    if (found == slots_.end()) abandon();
    return static_cast<int>(found - slots_.begin());
  }

  // Returns the steps, if they are complete. A call that never reached the extension has none,
  // because it ran as plain PyTorch, whose time is not the host's.
  std::optional<std::vector<Step>> take_steps() {
    if (!is_between_steps() || !has_own_step_) return {};
    return std::move(steps_);
  }

 private:
  // This marks an operator that `before_operator` began a step for.
  struct IsStep : at::ObserverContext {};

  static std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& event) {
    if (!current || !current->is_between_steps()) return nullptr;
    try {
      // Events that are not ATen's operators include Python's autograd Functions and compiled code.
      if (std::optional<OperatorCall> call = OperatorCall::of(event)) {
        current->begin_step(std::move(*call), tensors_among(event.inputs()));
        return std::make_unique<IsStep>();
      }
    } catch (const std::exception&) {
      // Torch would only log the error and run the operator, which the recording would then lack.
    }
    current->abandon();
    return nullptr;
  }

  static void after_operator(const at::RecordFunction& event, at::ObserverContext* is_step) {
    if (!is_step) return;
    Recording& recording = *current;
    const TensorVector results = tensors_among(event.outputs());
    recording.end_step(results, /*is_ours=*/false);
    if (!results.empty()) return;
    // An operator that turns tensors into something else, as `item` does, lets Python see their
    // values. One that has no tensors at all, such as `promote_types`, need not be repeated.
    if (!recording.steps_.back().input_slots.empty()) recording.abandon();
    recording.steps_.pop_back();
  }

  TensorVector slots_;
  const size_t first_result_ = slots_.size();  // This is the first slot after the arguments'.
  std::vector<Step> steps_;
  at::CallbackHandle observer_;
  const bool has_grad_mode_ = at::GradMode::is_enabled();
  bool is_abandoned_ = !at::isRecordFunctionEnabled();  // No operator would be observed.
  bool is_inside_step_ = false, has_own_step_ = false;
};

}  // namespace fusednorm
