// Defines the Python module, whose functions convert Python's arguments and call those of ops.h.
// The module is private: fusednorm's Python layer is its only caller.
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <limits>

#include "binding/binder.h"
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

// Runs `work` without the GIL.
template <class Work>
auto unlocked(Work work) {
  const py::gil_scoped_release release;
  return work();
}

// The environment is read here, under the GIL, because the backward that needs it runs without.
Outputs apply_unlocked(const Call& call, bool in_place) {
  if (needs_gradient(call)) read_environment();
  return unlocked([&] { return apply(call, in_place); });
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

bool take_number(Object object, float& number) {
  if (PyFloat_CheckExact(object.ptr())) {
    number = PyFloat_AS_DOUBLE(object.ptr());
    return std::isfinite(number);
  }
  if (!PyLong_CheckExact(object.ptr())) return false;
  int overflow = 0;
  number = static_cast<float>(PyLong_AsLongLongAndOverflow(object.ptr(), &overflow));
  return !overflow;
}

// Whether `shape` is `width`, alone or as the one element of a tuple, torch.Size or list.
bool names_width(Object shape, int64_t width) {
  PyObject* item = shape.ptr();
  if (PyTuple_Check(item) || PyList_CheckExact(item)) {
    if (PySequence_Fast_GET_SIZE(item) != 1) return false;
    item = PySequence_Fast_GET_ITEM(item, 0);
  }
  int overflow = 0;
  return PyLong_CheckExact(item) && PyLong_AsLongLongAndOverflow(item, &overflow) == width;
}

bool is_string(Object object, const char* text) {
  return PyUnicode_Check(object.ptr()) && PyUnicode_CompareWithASCIIString(object.ptr(), text) == 0;
}

// The common call of layer_norm or rms_norm, from the user's own arguments. Anything else, bad
// arguments included, gets None and goes through the Python layer's checks.
py::object plain(Object input, Object shape, Object weight, Object bias, Object eps, bool centre,
                 Object weight_offset, Object rounding, Object out_dtype, Object in_place) {
  HANDLE_TH_ERRORS
  Call call;
  Tensors& in = call.in;
  Options& options = call.options;
  const Tensor& x = in.x;
  if (!take_plain(input, in.x) || !x.defined() || x.dim() == 0 || !in_plain_eager_mode() ||
      !take_plain(weight, in.weight) || !take_plain(bias, in.bias) ||
      !PyBool_Check(in_place.ptr())) {
    return py::none();
  }
  const int64_t width = x.size(-1);
  if (!names_width(shape, width) || width == 0 || width > kMaxWidth ||
      x.numel() / width > kMaxRows) {
    return py::none();
  }

  at::ScalarType dtype = x.scalar_type();
  const bool stepwise = !is_string(rounding, "once");
  if (stepwise && !is_string(rounding, "stepwise")) return py::none();
  options.step_dtype = stepwise ? torch_dtype(dtype) : TorchDType::kNone;
  for (const Tensor* parameter : {&in.weight, &in.bias}) {
    if (!parameter->defined()) continue;
    if (parameter->dim() != 1 || parameter->size(0) != width || parameter->device() != x.device()) {
      return py::none();
    }
    if (stepwise) dtype = c10::promoteTypes(dtype, parameter->scalar_type());
  }
  if (THPDtype_Check(out_dtype.ptr())) {
    dtype = reinterpret_cast<THPDtype*>(out_dtype.ptr())->scalar_type;
    if (!is_supported(dtype)) return py::none();
  } else if (!out_dtype.is_none() || at::autocast::is_autocast_enabled(kernel_device_type())) {
    return py::none();
  }

  options.centre = centre;
  options.out_dtype = torch_dtype(dtype);
  options.eps = std::numeric_limits<float>::epsilon();
  if ((centre || !eps.is_none()) && !(take_number(eps, options.eps) && options.eps >= 0))
    return py::none();
  if (!take_number(weight_offset, options.weight_offset)) return py::none();
  return to_python(apply_unlocked(call, in_place.ptr() == Py_True).out);
  END_HANDLE_TH_ERRORS_PYBIND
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

py::object to_python(const Outputs& outputs) {
  return py::make_tuple(to_python(outputs.out), to_python(outputs.stats),
                        to_python(outputs.summed));
}

// Runs a call with autograd. It returns None, and leaves the call to Python, unless every operand
// is plain and nothing needs to see the operators.
py::object run_eagerly(const py::tuple& fields, bool in_place) {
  HANDLE_TH_ERRORS
  const std::optional<Call> call = in_plain_eager_mode() ? to_call(fields, true) : std::nullopt;
  return call ? to_python(apply_unlocked(*call, in_place)) : py::none();
  END_HANDLE_TH_ERRORS_PYBIND
}

// Returns a contiguous copy with no autograd history, or None where `run_eagerly` would.
py::object contiguous_copy(Object object) {
  HANDLE_TH_ERRORS
  Tensor x;
  if (!in_plain_eager_mode() || !take_plain(object, x)) return py::none();
  const at::NoGradGuard no_grad;
  const c10::DeviceGuard guard(x.device());
  return to_python(unlocked([&] { return copy_into(at::empty(x.sizes(), x.options()), x); }));
  END_HANDLE_TH_ERRORS_PYBIND
}

// Implements the operator `norm`. With `explains`, it only returns a description of the plan.
py::object run_forward(const py::tuple& fields, bool explains) {
  HANDLE_TH_ERRORS
  const at::NoGradGuard no_grad;
  const Call call = *to_call(fields, false);
  std::string text = "no kernel: the input is empty";
  const Outputs outputs =
      unlocked([&] { return forward(call, !explains, explains ? &text : nullptr); });
  return explains ? py::str(text) : to_python(outputs);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Works like `run_forward`, but returns None where `run_eagerly` would.
py::object run_if_plain(const py::tuple& fields) {
  HANDLE_TH_ERRORS
  const std::optional<Call> call = in_plain_eager_mode() ? to_call(fields, true) : std::nullopt;
  const at::NoGradGuard no_grad;
  return call ? to_python(unlocked([&] { return forward(*call, true, nullptr); })) : py::none();
  END_HANDLE_TH_ERRORS_PYBIND
}

// Writes a call's results to the given tensors, whose overlaps Python has checked.
void run_into(const py::tuple& fields, Object out, Object summed) {
  HANDLE_TH_ERRORS
  const at::NoGradGuard no_grad;
  const Call call = *to_call(fields, false);
  const Outputs given{to_tensor(out), {}, to_tensor(summed)};
  unlocked([&] {
    // This gives a copy-on-write tensor its own memory.
    for (const Tensor& output : {given.out, given.summed}) {
      if (output.defined()) output.mutable_data_ptr();
    }
    return forward(call, false, nullptr, given);
  });
  END_HANDLE_TH_ERRORS_PYBIND
}

// Implements the operator `norm_backward`. It returns a gradient, or None, for each operand.
py::list run_backward(const py::tuple& fields, Object grad_out, Object grad_summed, Object stats,
                      Object branch, const std::array<MaybeDType, Id::kCount>& wanted) {
  HANDLE_TH_ERRORS
  const at::NoGradGuard no_grad;
  Backward b{*to_call(fields, false), to_readable(grad_out), to_readable(grad_summed),
             to_readable(stats), to_readable(branch)};
  for (int id = 0; id < Id::kCount; ++id) b.wanted[id] = wanted[id];
  read_environment();
  const Tensors grads = unlocked([&] { return backward(b, false); });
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
  module.def("plain", plain);
  module.def("apply", run_eagerly);
  module.def("contiguous_copy", contiguous_copy);
  module.def("forward", run_forward);
  module.def("forward_if_plain", run_if_plain);
  module.def("forward_into", run_into);
  module.def("backward", run_backward);
  module.def("set_backward_fallback", use_backward_fallback);
  module.def("probe", runtime::probe);
  define_shortcuts(module);

  module.def("kernel_names", kernel_names);
  module.def("default_options", default_options);
  module.def("combinations", combinations);
  module.def("record_launches", probes::record_launches);
  module.def("take_launches", probes::take_launches);
  module.def("pretend_device", probes::pretend_device);
  module.def("force_tile", force_tile);
}
