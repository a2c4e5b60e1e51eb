// Defines the Python module, whose functions convert Python's arguments and call those of ops.h.
// The module is private: fusednorm's Python layer is its only caller.
#include <c10/core/DeviceGuard.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "binding/binder.h"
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

// Runs `function(call, given)`, which returns `Outputs`, as a step that a replay can repeat. The
// step's inputs are the call's operands, followed by the outputs that are given.
template <class Function>
Outputs run_call_as_step(const Call& call, const Outputs& given, Function function) {
  TensorVector inputs;
  for (int id = 0; id < Id::kCount; ++id) inputs.push_back(call.in[id]);
  inputs.append({given.out, given.summed});
  const auto work = [function, options = call.options](c10::ArrayRef<Tensor> tensors) {
    Call call{/*in=*/{}, options};
    for (int id = 0; id < Id::kCount; ++id) call.in[id] = tensors[id];
    Outputs outputs = function(call, {tensors[Id::kCount], /*stats=*/{}, tensors[Id::kCount + 1]});
    return TensorVector{std::move(outputs.out), std::move(outputs.stats),
                        std::move(outputs.summed)};
  };
  const TensorVector results = run_as_step(work, inputs);
  return {results[0], results[1], results[2]};
}

// A lazily negated or all-zero tensor does not hold its values in memory, so this copies it.
Tensor to_readable(Object object) {
  const Tensor tensor = to_tensor(object);
  return tensor.defined() && (tensor.is_neg() || tensor._is_zerotensor()) ? tensor.clone() : tensor;
}

// Fills `tensor` and returns true if `object` is None or a tensor that the kernels can simply read.
bool take_plain(Object object, Tensor& tensor, bool is_seed = false) {
  if (object.is_none()) return true;
  if (!THPVariable_CheckExact(object.ptr())) return false;
  tensor = THPVariable_Unpack(object.ptr());
  return tensor.device().type() == kernel_device_type() &&
         (is_seed || is_supported(tensor.scalar_type())) && is_plain(tensor);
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
    return only_plain ? take_plain(object, tensor, role == Role::kSeed)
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

// Runs a call with autograd. It returns None, and leaves the call to Python, unless every operand
// is plain and nothing needs to see the operators.
py::object run_eagerly(const py::tuple& fields, bool in_place) {
  HANDLE_TH_ERRORS
  const std::optional<Call> call = to_plain_call(fields);
  if (!call) return py::none();
  // The environment is read here, under the GIL, because the backward that needs it runs without.
  if (needs_gradient(*call)) read_environment();
  const auto run = [in_place](const Call& call, const Outputs&) { return apply(call, in_place); };
  return to_python(run_call_as_step(*call, /*given=*/{}, run));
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

// Writes a call's results to the given tensors, whose overlaps Python has checked. Either may be
// None, and is then allocated. It returns what `run_eagerly` does.
py::object run_into(const py::tuple& fields, Object out, Object summed) {
  HANDLE_TH_ERRORS
  const auto run = [](const Call& call, const Outputs& given) {
    const at::NoGradGuard no_grad;
    for (const Tensor* output : {&given.out, &given.summed}) {
      // This gives a copy-on-write tensor its own memory.
      if (output->defined()) output->mutable_data_ptr();
    }
    Outputs outputs = forward(call, /*keep_stats=*/false, /*explanation=*/nullptr, given);
    for (const Tensor* output : {&given.out, &given.summed}) {
      // This tells autograd about the write. An inference tensor has no version.
      if (output->defined() && !output->is_inference())
        output->unsafeGetTensorImpl()->bump_version();
    }
    return outputs;
  };
  const Outputs given{to_tensor(out), /*stats=*/{}, to_tensor(summed)};
  return to_python(run_call_as_step(*to_call(fields, /*only_plain=*/false), given, run));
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
    py::list fields, wanted;
#define FUSEDNORM_GIVE(name, ...) \
  fields.append(to_python(b.call.in.name)), wanted.append(b.wanted.name);
#define FUSEDNORM_GIVE_OPTION(type, name, fallback) fields.append(to_python(b.call.options.name));
    FUSEDNORM_CALL(FUSEDNORM_GIVE, FUSEDNORM_GIVE_OPTION)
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
  const auto [vectors, threads, rows, cluster, stages, blocks] = *numbers;
  probes::force_tile(Tile{vectors, threads, rows, cluster, stages, blocks});
}

}  // namespace
}  // namespace fusednorm

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace fusednorm;
  module.attr("device_type") = runtime::kDeviceType;
  module.def("apply", run_eagerly);
  module.def("contiguous_copy", contiguous_copy);
  module.def("forward", run_forward);
  module.def("forward_if_plain", run_if_plain);
  module.def("forward_into", run_into);
  module.def("backward", run_backward);
  module.def("set_backward_fallback", use_backward_fallback);
  module.def("probe", runtime::probe);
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
