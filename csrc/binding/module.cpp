// Defines the Python module, whose functions convert Python's arguments and call those of ops.h.
// The module is private: fusednorm's Python layer is its only caller.
#include <ATen/core/grad_mode.h>
#include <c10/core/DeviceGuard.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "binding/binder.h"
#include "binding/elementwise.h"
#include "binding/hooks.h"
#include "binding/packer.h"
#include "binding/relays.h"
#include "binding/replay.h"
#include "binding/shortcuts.h"
#include "families/dispatch.h"

namespace fusednorm {
namespace {

namespace py = pybind11;
using at::Tensor;
using MaybeDType = std::optional<at::ScalarType>;
using Object = py::handle;

// In both directions, None stands for an undefined tensor.
Tensor to_tensor(Object object) { return object.is_none() ? Tensor() : object.cast<Tensor>(); }
py::object to_python(const Tensor& tensor) {
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
}

// Runs `function(calls, given)`, which returns the `Outputs` of each call, as a step that a replay
// can repeat. The step's inputs are each call's operands, followed by the outputs that it is given.
template <size_t kCalls, class Function>
py::tuple run_calls_as_step(const std::array<Call, kCalls>& calls,
                            const std::array<Outputs, kCalls>& given, Function function) {
  TensorVector inputs;
  std::array<Options, kCalls> options;
  for (size_t i = 0; i < kCalls; ++i) {
    for (int id = 0; id < Id::kCount; ++id) inputs.push_back(calls[i].in[id]);
    inputs.append({given[i].out, given[i].summed});
    options[i] = calls[i].options;
  }
  const auto work = [function, options](c10::ArrayRef<Tensor> tensors) {
    std::array<Call, kCalls> calls;
    std::array<Outputs, kCalls> given;
    const Tensor* next = tensors.begin();
    for (size_t i = 0; i < kCalls; ++i) {
      calls[i].options = options[i];
      for (int id = 0; id < Id::kCount; ++id) calls[i].in[id] = *next++;
      given[i].out = *next++;
      given[i].summed = *next++;
    }
    TensorVector results;
    for (Outputs& outputs : function(calls, given)) {
      for (Tensor* each : {&outputs.out, &outputs.stats, &outputs.summed})
        results.push_back(std::move(*each));
    }
    return results;
  };
  const TensorVector results = run_as_step(work, inputs);
  py::tuple all(results.size());
  for (size_t i = 0; i < results.size(); ++i) all[i] = to_python(results[i]);
  return all;
}

// Runs `write()`, which fills the given outputs, with the bookkeeping of an in-place operation.
template <size_t kCalls, class Write>
auto writing_to(const std::array<Outputs, kCalls>& given, Write write) {
  const auto for_each_given = [&](auto visit) {
    for (const Outputs& outputs : given) {
      if (outputs.out.defined()) visit(outputs.out);
      if (outputs.summed.defined()) visit(outputs.summed);
    }
  };
  const at::NoGradGuard no_grad;
  // This gives a copy-on-write tensor its own memory.
  for_each_given([](const Tensor& output) { output.mutable_data_ptr(); });
  auto results = write();
  for_each_given([](const Tensor& output) {
    if (!output.is_inference()) output.unsafeGetTensorImpl()->bump_version();
  });
  return results;
}

// A lazily negated or all-zero tensor does not hold its values in memory, so this copies it.
Tensor to_readable(Object object) {
  const Tensor tensor = to_tensor(object);
  return tensor.defined() && (tensor.is_neg() || tensor._is_zerotensor()) ? tensor.clone() : tensor;
}

// Fills `tensor` and returns true if `object` is None or a tensor that the kernels can simply read.
bool take_plain(Object object, Tensor& tensor, bool is_integer = false) {
  if (object.is_none()) return true;
  if (!THPVariable_CheckExact(object.ptr())) return false;
  tensor = THPVariable_Unpack(object.ptr());
  return tensor.device().type() == kernel_device_type() &&
         (is_integer || is_supported(tensor.scalar_type())) && is_plain(tensor);
}

bool is_string(Object object, const char* text) {
  return PyUnicode_Check(object.ptr()) && PyUnicode_CompareWithASCIIString(object.ptr(), text) == 0;
}

// These convert an option of each type from Python, and back to it.
template <class T>
void parse(Object object, T& value) {
  value = object.cast<T>();
}
void parse(Object object, TorchDType& value) {
  value = object.is_none() ? TorchDType::kNone : torch_dtype(object.cast<at::ScalarType>());
}
void parse(Object object, Activation& value) {
  const auto found = std::find_if(std::begin(kActivationNames), std::end(kActivationNames),
                                  [&](const char* name) { return is_string(object, name); });
  TORCH_CHECK(found != std::end(kActivationNames), "fusednorm: no activation is named ", object);
  value = static_cast<Activation>(found - kActivationNames);
}
template <class T>
py::object to_python(T value) {
  return py::cast(value);
}
py::object to_python(Activation value) {
  return py::str(kActivationNames[static_cast<int>(value)]);
}
py::object to_python(TorchDType value) {
  return value == TorchDType::kNone ? py::none() : py::cast(scalar_type(value));
}

// Converts Python's `Call`. With `only_plain`, the result is empty unless `take_plain` accepts
// every operand.
std::optional<Call> to_call(const py::tuple& fields, bool only_plain) {
  Call call;
  size_t next = 0;
  const auto take = [&](Object object, Tensor& tensor, Role role) {
    return only_plain ? take_plain(object, tensor, holds_integers(role))
                      : (tensor = to_readable(object), true);
  };
#define FUSEDNORM_TAKE(name, role, kept) \
  if (!take(fields[next++], call.in.name, Role::role)) return {};
#define FUSEDNORM_PARSE(type, name, fallback) parse(fields[next++], call.options.name);
  FUSEDNORM_CALL(FUSEDNORM_TAKE, FUSEDNORM_PARSE)
  TORCH_CHECK(next == fields.size(), "fusednorm: Python's Call has fields that C++'s lacks");
  return call;
}

// The result is empty if the kernels cannot simply read the operands, or something must see the
// call.
std::optional<Call> to_plain_call(const py::tuple& fields) {
  return in_plain_eager_mode() ? to_call(fields, /*only_plain=*/true) : std::nullopt;
}

py::object to_python(const Outputs& outputs) {
  return py::make_tuple(to_python(outputs.out), to_python(outputs.stats),
                        to_python(outputs.summed));
}

// Returns the fields of Python's `Call`.
py::list to_fields(const Call& call) {
  py::list fields;
#define FUSEDNORM_GIVE(name, ...) fields.append(to_python(call.in.name));
#define FUSEDNORM_GIVE_OPTION(type, name, fallback) fields.append(to_python(call.options.name));
  FUSEDNORM_CALL(FUSEDNORM_GIVE, FUSEDNORM_GIVE_OPTION)
  return fields;
}

// Shows a call that autograd has recorded to the observer, if there is one (see
// fusednorm/_op/observer.py). This is part of a step, so that a replay does it too.
void show_to_observer(const Call& call, const Outputs& outputs) {
  const Object hook = innermost_pack_hook();
  if (!hook || !outputs.out.requires_grad()) return;
  const py::gil_scoped_acquire acquire;
  static PyObject* const native = PyUnicode_InternFromString("fusednorm_packer");
  if (const py::object packer = py::getattr(hook, native, py::none()); !packer.is_none())
    return recompute::observe(packer, call, outputs);
  const py::object observe = py::getattr(hook, "fusednorm_observe", py::none());
  if (observe.is_none()) return;
  observe(to_fields(call), to_python(outputs.out), to_python(outputs.summed), /*on_kernels=*/true);
}

// Runs a call with autograd. It returns None, and leaves the call to Python, unless every operand
// is plain and nothing needs to see the operators.
py::object run_eagerly(const py::tuple& fields, bool in_place) {
  HANDLE_TH_ERRORS
  const std::optional<Call> call = to_plain_call(fields);
  if (!call) return py::none();
  // The environment is read here, under the GIL, because the backward that needs it runs without.
  if (needs_gradient(*call)) read_environment();
  const auto run = [in_place](const auto& calls, const auto&) {
    std::array outputs{apply(calls[0], in_place)};
    show_to_observer(calls[0], outputs[0]);
    return outputs;
  };
  return run_calls_as_step<1>({*call}, /*given=*/{}, run);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Works like `run_eagerly`, and returns the first call's three outputs followed by the second's.
py::object run_pair_eagerly(const py::tuple& first_fields, const py::tuple& second_fields) {
  HANDLE_TH_ERRORS
  const std::optional<Call> first = to_plain_call(first_fields),
                            second = to_plain_call(second_fields);
  if (!first || !second) return py::none();
  if (needs_gradient(*first) || needs_gradient(*second)) read_environment();
  const auto run = [](const Both<Call>& calls, const auto&) {
    Both<Outputs> outputs = fusednorm::apply(calls);
    for (const int i : {0, 1}) show_to_observer(calls[i], outputs[i]);
    return outputs;
  };
  return run_calls_as_step<2>({*first, *second}, /*given=*/{}, run);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Returns a contiguous copy with no autograd history, or None where `run_eagerly` would.
py::object contiguous_copy(Object object) {
  HANDLE_TH_ERRORS
  Tensor x;
  if (!in_plain_eager_mode() || !take_plain(object, x)) return py::none();
  const auto work = [](c10::ArrayRef<Tensor> inputs) {
    const Tensor& source = inputs[0];
    const at::NoGradGuard no_grad;
    const c10::DeviceGuard guard(source.device());
    return TensorVector{copy_into(allocate(source.sizes(), source.scalar_type(), source), source)};
  };
  return to_python(run_as_step(work, x)[0]);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Records no autograd history. It returns None where `run_eagerly` would, and where
// `finish_convolution` declines.
py::object run_epilogue(Object x, Object bias, Object residual, Object activation,
                        double negative_slope, std::optional<int> gating_half) {
  HANDLE_TH_ERRORS
  Tensor in[3];
  if (!in_plain_eager_mode() || !take_plain(x, in[0]) || !take_plain(bias, in[1]) ||
      !take_plain(residual, in[2])) {
    return py::none();
  }
  Options options;
  parse(activation, options.out_activation);
  options.negative_slope = negative_slope;
  const GatingHalf gating = !gating_half   ? GatingHalf::kNone
                            : *gating_half ? GatingHalf::kSecond
                                           : GatingHalf::kFirst;
  // Whether it declines depends on the addresses, so it is never replayed.
  return to_python(run_unrecorded([&] {
    const at::NoGradGuard no_grad;
    return finish_convolution(in[0], in[1], in[2], gating, options);
  }));
  END_HANDLE_TH_ERRORS_PYBIND
}

// Implements the operator `norm`. With `explains`, it only returns a description of the plan.
py::object run_forward(const py::tuple& fields, bool explains) {
  HANDLE_TH_ERRORS
  const at::NoGradGuard no_grad;
  const Call call = *to_call(fields, /*only_plain=*/false);
  std::string text = "no kernel: the input is empty";
  const Outputs outputs = run_unrecorded(
      [&] { return forward(call, /*keep_stats=*/!explains, explains ? &text : nullptr); });
  return explains ? py::str(text) : to_python(outputs);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Works like `run_forward`, but returns None where `run_eagerly` would.
py::object run_if_plain(const py::tuple& fields) {
  HANDLE_TH_ERRORS
  const std::optional<Call> call = to_plain_call(fields);
  if (!call) return py::none();
  const at::NoGradGuard no_grad;
  return to_python(run_unrecorded([&] { return forward(*call, /*keep_stats=*/true); }));
  END_HANDLE_TH_ERRORS_PYBIND
}

// Returns a call's `out` alone, with no autograd history.
py::object run_again(const py::tuple& fields, bool follows_add) {
  HANDLE_TH_ERRORS
  const at::NoGradGuard no_grad;
  Call call = *to_call(fields, /*only_plain=*/false);
  call.follows_add = follows_add;
  return to_python(run_unrecorded([&] { return forward(call, /*keep_stats=*/false).out; }));
  END_HANDLE_TH_ERRORS_PYBIND
}

bool can_run_again_from_sum(const py::tuple& fields, const Tensor& out, const Tensor& summed) {
  return can_repeat_from_sum(*to_call(fields, /*only_plain=*/false), {out, /*stats=*/{}, summed});
}

// Shows a packer a call that reached the kernels by another route than `run_eagerly`.
void observe_kernels(Object packer, const py::tuple& fields, const Tensor& out, Object summed) {
  HANDLE_TH_ERRORS
  const Outputs outputs{out, /*stats=*/{}, to_tensor(summed)};
  recompute::observe(packer, *to_call(fields, /*only_plain=*/false), outputs);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Writes a call's results to the given tensors, whose overlaps Python has checked. Either may be
// None, and is then allocated. It returns what `run_eagerly` does.
py::object run_into(const py::tuple& fields, Object out, Object summed) {
  HANDLE_TH_ERRORS
  const auto run = [](const auto& calls, const auto& given) {
    return writing_to(given, [&] {
      return std::array{forward(calls[0], /*keep_stats=*/false, /*explanation=*/nullptr, given[0])};
    });
  };
  const Outputs given{to_tensor(out), /*stats=*/{}, to_tensor(summed)};
  return run_calls_as_step<1>({*to_call(fields, /*only_plain=*/false)}, {given}, run);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Works like `run_into`, for a pair of calls.
py::object run_pair_into(const py::tuple& first, const py::tuple& second, Object first_out,
                         Object second_out) {
  HANDLE_TH_ERRORS
  const auto run = [](const Both<Call>& calls, const Both<Outputs>& given) {
    return writing_to(given, [&] { return forward(calls, /*keep_stats=*/false, given); });
  };
  const Both<Call> calls{*to_call(first, /*only_plain=*/false),
                         *to_call(second, /*only_plain=*/false)};
  const Both<Outputs> given{Outputs{to_tensor(first_out)}, Outputs{to_tensor(second_out)}};
  return run_calls_as_step(calls, given, run);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Implements the operator `norm_backward`. It returns a gradient, or None, for each operand.
py::list run_backward(const py::tuple& fields, Object grad_out, Object grad_summed, Object stats,
                      Object branch, const std::array<MaybeDType, Id::kCount>& wanted) {
  HANDLE_TH_ERRORS
  const at::NoGradGuard no_grad;
  Backward b{*to_call(fields, /*only_plain=*/false), to_readable(grad_out),
             to_readable(grad_summed), to_readable(stats), to_readable(branch)};
  for (int id = 0; id < Id::kCount; ++id) b.wanted[id] = wanted[id];
  read_environment();
  const Tensors grads = run_unrecorded([&] { return backward(b, /*in_place=*/false); });
  py::list result;
  for (int id = 0; id < Id::kCount; ++id) result.append(to_python(grads[id]));
  return result;
  END_HANDLE_TH_ERRORS_PYBIND
}

// Sets `backward_fallback` to a Python function, which takes the arguments of `run_backward`.
void use_backward_fallback(const py::object& fallback) {
  backward_fallback = [fallback](const Backward& b) {
    const py::gil_scoped_acquire acquire;
    py::list fields = to_fields(b.call), wanted;
    for (int id = 0; id < Id::kCount; ++id) wanted.append(b.wanted[id]);
    const py::sequence results = fallback(fields, to_python(b.grad_out), to_python(b.grad_summed),
                                          to_python(b.stats), to_python(b.branch), wanted);
    Tensors grads;
    for (int id = 0; id < Id::kCount; ++id) grads[id] = to_tensor(results[id]);
    return grads;
  };
}

// These two let a test compare the tables with their copies in Python.
py::dict default_options() {
  py::dict defaults;
#define FUSEDNORM_DEFAULT(type, name, fallback) defaults[#name] = to_python(Options().name);
  FUSEDNORM_CALL(FUSEDNORM_SKIP, FUSEDNORM_DEFAULT)
  return defaults;
}

py::list combinations() {
  py::list all;
  for (const auto [extent, stages] : kCombinations)
    all.append(py::make_tuple(static_cast<int>(extent), feature_words(stages, " ")));
  return all;
}

// Makes the planner use this tile, for tuning. The numbers are the fields of `Tile`, in its order.
// None gives the choice back to the planner.
void force_tile(const std::optional<std::array<int, 6>>& numbers) {
  if (!numbers) return probes::force_tile({});
  const auto [vectors, threads, rows, cluster, buffers, blocks] = *numbers;
  probes::force_tile(Tile{vectors, threads, rows, cluster, buffers, blocks});
}

}  // namespace
}  // namespace fusednorm

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace fusednorm;
  module.attr("device_type") = runtime::kDeviceType;
  module.def("apply", run_eagerly);
  module.def("apply_pair", run_pair_eagerly);
  module.def("contiguous_copy", contiguous_copy);
  module.def("finish_convolution", run_epilogue);
  module.def("forward", run_forward);
  module.def("forward_if_plain", run_if_plain);
  module.def("forward_into", run_into);
  module.def("forward_pair_into", run_pair_into);
  module.def("forward_again", run_again);
  module.def("can_repeat_from_sum", can_run_again_from_sum);
  module.def("observe_kernels", observe_kernels);
  module.def("backward", run_backward);
  module.def("set_backward_fallback", use_backward_fallback);
  module.def("probe", runtime::probe);
  module.def("share", torch::wrap_pybind_function(share));
  py::class_<Switch>(module, "Switch", py::module_local())
      .def(py::init())
      .def("relay", [](Switch& self, const std::vector<Tensor>& all) { return self.relay(all); })
      .def("reroute", [](Switch& self, const std::vector<Tensor>& all) { self.reroute(all); });
  recompute::define_packer(module);
  define_replay(module);
  define_shortcuts(module);

  module.def("kernel_names", kernel_names);
  module.def("default_options", default_options);
  module.def("combinations", combinations);
  module.def("record_launches", probes::record_launches);
  module.def("take_launches", probes::take_launches);
  module.def("pretend_device", probes::pretend_device);
  module.def("force_tile", force_tile);
}
