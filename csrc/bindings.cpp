// The Python module. It is private: fusednorm's Python layer is its only caller.
#include <ATen/autocast_mode.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <limits>

#include "host/autograd.h"
#include "host/dispatch.h"
#include "host/tiles.h"

namespace fusednorm {
namespace {

namespace py = pybind11;
using at::Tensor;
using Dtype = at::ScalarType;
using MaybeDtype = std::optional<Dtype>;
using Object = py::handle;

// None stands for an undefined tensor, both ways.
Tensor to_tensor(Object object) { return object.is_none() ? Tensor() : object.cast<Tensor>(); }
py::object to_python(const Tensor& tensor) {
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
}

// A lazily negated or all-zero tensor does not hold its values in memory.
Tensor to_readable(Object object) {
  const Tensor tensor = to_tensor(object);
  return tensor.defined() && (tensor.is_neg() || tensor._is_zerotensor()) ? tensor.clone() : tensor;
}

// Fills `tensor` and returns true if `object` is None or a tensor that the kernels can simply read.
bool take_plain(Object object, Tensor& tensor) {
  if (object.is_none()) return true;
  if (!THPVariable_CheckExact(object.ptr())) return false;
  tensor = THPVariable_Unpack(object.ptr());
  return tensor.device().type() == kernel_device_type() && is_supported(tensor.scalar_type()) &&
         is_plain(tensor);
}

template <bool kOnlyPlain>
bool take(Object object, Tensor& tensor) {
  if (kOnlyPlain) return take_plain(object, tensor);
  tensor = to_readable(object);
  return true;
}

bool take_number(Object object, double& number) {
  if (PyFloat_CheckExact(object.ptr())) {
    number = PyFloat_AS_DOUBLE(object.ptr());
    return std::isfinite(number);
  }
  if (!PyLong_CheckExact(object.ptr())) return false;
  int overflow = 0;
  number = static_cast<double>(PyLong_AsLongLongAndOverflow(object.ptr(), &overflow));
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
  Tensors in;
  const Tensor& x = in[kX];
  if (!take_plain(input, in[kX]) || !x.defined() || x.dim() == 0 || !in_plain_eager_mode() ||
      !take_plain(weight, in[kWeight]) || !take_plain(bias, in[kBias]) ||
      !PyBool_Check(in_place.ptr())) {
    return py::none();
  }
  const int64_t width = x.size(-1);
  if (!names_width(shape, width) || width == 0 || width > kMaxWidth ||
      x.numel() / width > kMaxRows) {
    return py::none();
  }

  ForwardDtypes dtypes{{}, x.scalar_type(), {}};
  if (!is_string(rounding, "once")) {
    if (!is_string(rounding, "stepwise")) return py::none();
    dtypes.step = x.scalar_type();
  }
  for (const Tensor* parameter : {&in[kWeight], &in[kBias]}) {
    if (!parameter->defined()) continue;
    if (parameter->dim() != 1 || parameter->size(0) != width || parameter->device() != x.device()) {
      return py::none();
    }
    if (dtypes.step) dtypes.out = c10::promoteTypes(dtypes.out, parameter->scalar_type());
  }
  if (THPDtype_Check(out_dtype.ptr())) {
    dtypes.out = reinterpret_cast<THPDtype*>(out_dtype.ptr())->scalar_type;
    if (!is_supported(dtypes.out)) return py::none();
  } else if (!out_dtype.is_none() || at::autocast::is_autocast_enabled(kernel_device_type())) {
    return py::none();
  }

  Formula formula;
  formula.centre = centre;
  if (eps.is_none() && !centre) {
    formula.eps = std::numeric_limits<float>::epsilon();
  } else if (!take_number(eps, formula.eps) || formula.eps < 0) {
    return py::none();
  }
  if (!take_number(weight_offset, formula.weight_offset)) return py::none();

  Tensor out;
  {
    const py::gil_scoped_release release;
    out = apply(in, formula, dtypes, in_place.ptr() == Py_True).first;
  }
  return to_python(out);
  END_HANDLE_TH_ERRORS_PYBIND
}

Formula make_formula(bool centre, double eps, int64_t dim, double weight_offset,
                     double scale_offset, std::string_view activation, bool gate_first,
                     bool interleaved) {
  TORCH_CHECK(activation == "silu" || activation == "sigmoid",
              "fusednorm: activation must be 'silu' or 'sigmoid', not '", activation, "'");
  const Activation kind = activation == "silu" ? Activation::kSilu : Activation::kSigmoid;
  return {eps, weight_offset, scale_offset, dim, kind, centre, gate_first, interleaved};
}

enum class Action { kApply, kForward, kExplain };

// All three take the same arguments; `flag` is in_place or keep_stats.
template <Action kAction>
py::object run_forward(Object x, Object weight, Object bias, Object residual, Object branch_scale,
                       Object gate, Object scale, Object shift, Object cos, Object sin, bool centre,
                       double eps, int64_t dim, double weight_offset, double scale_offset,
                       MaybeDtype step_dtype, Dtype out_dtype, MaybeDtype summed_dtype,
                       std::string_view activation, bool gate_first, bool interleaved, bool flag) {
  HANDLE_TH_ERRORS
  constexpr bool kRecords = kAction == Action::kApply;
  const Object objects[] = {x, weight, bias, residual, branch_scale, gate, scale, shift, cos, sin};
  const Formula formula = make_formula(centre, eps, dim, weight_offset, scale_offset, activation,
                                       gate_first, interleaved);
  const ForwardDtypes dtypes{step_dtype, out_dtype, summed_dtype};
  if (kRecords && !(in_plain_eager_mode() && is_supported(out_dtype) &&
                    is_supported(step_dtype.value_or(out_dtype)) &&
                    is_supported(summed_dtype.value_or(out_dtype))))
    return py::none();
  Tensors in;
  for (int i = 0; i < kOperandCount; ++i) {
    if (!take<kRecords>(objects[i], in[i])) return py::none();
  }
  if (kAction == Action::kExplain) return py::str(explain(in, formula, dtypes));
  ForwardResult result;
  {
    const py::gil_scoped_release release;
    if (kRecords) {
      std::tie(result.out, result.summed) = apply(in, formula, dtypes, flag);
    } else {
      const at::NoGradGuard no_grad;
      result = forward(in, formula, dtypes, flag);
    }
  }
  if (kRecords) return py::make_tuple(to_python(result.out), to_python(result.summed));
  return py::make_tuple(to_python(result.out), to_python(result.summed), to_python(result.stats));
  END_HANDLE_TH_ERRORS_PYBIND
}

// Returns (values, scales, summed). With `kDeclines`, returns None unless this is a plain eager
// call.
template <bool kDeclines>
py::object run_quantised(Object x, Object weight, Object bias, Object residual, Object scale,
                         bool centre, double eps, double weight_offset, MaybeDtype step_dtype,
                         Dtype out_dtype, MaybeDtype summed_dtype,
                         std::optional<int64_t> group_size) {
  HANDLE_TH_ERRORS
  Tensors in;
  Tensor given;
  if (!take<kDeclines>(x, in[kX]) || !take<kDeclines>(weight, in[kWeight]) ||
      !take<kDeclines>(bias, in[kBias]) || !take<kDeclines>(residual, in[kResidual]) ||
      !take<kDeclines>(scale, given) || (kDeclines && !in_plain_eager_mode())) {
    return py::none();
  }
  const Formula formula = make_formula(centre, eps, -1, weight_offset, 0, "silu", false, false);
  QuantisedResult result;
  {
    const py::gil_scoped_release release;
    const at::NoGradGuard no_grad;
    const ProfilerEvent event("fusednorm::norm_fp8", kDeclines);
    result =
        quantised_forward(in, formula, {step_dtype, out_dtype, summed_dtype}, given, group_size);
  }
  return py::make_tuple(to_python(result.values), to_python(result.scales),
                        to_python(result.summed));
  END_HANDLE_TH_ERRORS_PYBIND
}

py::list run_backward(Object grad_out, Object grad_summed, Object normalised, Object stats,
                      Object weight, Object bias, Object branch, Object branch_scale, Object gate,
                      Object scale, Object cos, Object sin, bool centre, double eps, int64_t dim,
                      double weight_offset, double scale_offset, std::string_view activation,
                      bool gate_first, bool interleaved, const GradientDtypes& wanted,
                      bool in_place) {
  HANDLE_TH_ERRORS
  const Tensor incoming[] = {to_readable(grad_out), to_readable(grad_summed)};
  const Saved saved{to_readable(normalised), to_readable(stats),  to_readable(weight),
                    to_readable(bias),       to_readable(branch), to_readable(branch_scale),
                    to_readable(gate),       to_readable(scale),  to_readable(cos),
                    to_readable(sin)};
  const Formula formula = make_formula(centre, eps, dim, weight_offset, scale_offset, activation,
                                       gate_first, interleaved);
  Tensors grads;
  {
    const py::gil_scoped_release release;
    const at::NoGradGuard no_grad;
    grads = backward(incoming[0], incoming[1], saved, formula, wanted, in_place);
  }
  py::list result;
  for (const Tensor& grad : grads) result.append(to_python(grad));
  return result;
  END_HANDLE_TH_ERRORS_PYBIND
}

// `fallback` takes run_backward's arguments.
void use_backward_fallback(const py::object& fallback) {
  set_backward_fallback([fallback](const Tensor& grad_out, const Tensor& grad_summed,
                                   const Saved& saved, const Formula& formula,
                                   const GradientDtypes& wanted, bool in_place) {
    const py::gil_scoped_acquire acquire;
    const py::sequence results =
        fallback(to_python(grad_out), to_python(grad_summed), to_python(saved.normalised),
                 to_python(saved.stats), to_python(saved.weight), to_python(saved.bias),
                 to_python(saved.branch), to_python(saved.branch_scale), to_python(saved.gate),
                 to_python(saved.scale), to_python(saved.cos), to_python(saved.sin), formula.centre,
                 formula.eps, formula.dim, formula.weight_offset, formula.scale_offset,
                 formula.activation == Activation::kSilu ? "silu" : "sigmoid", formula.gate_first,
                 formula.interleaved, wanted, in_place);
    Tensors grads;
    for (int i = 0; i < kOperandCount; ++i) grads[i] = to_tensor(results[i]);
    return grads;
  });
}

// (vectors, threads, rows, cluster, stages, blocks per multiprocessor), or None for the planner's.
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
  module.def("apply", run_forward<Action::kApply>);
  module.def("forward", run_forward<Action::kForward>);
  module.def("try_quantise", run_quantised<true>);
  module.def("quantise", run_quantised<false>);
  module.def("backward", run_backward);
  module.def("set_backward_fallback", use_backward_fallback);
  module.def("explain", run_forward<Action::kExplain>);
  module.def("tuned_widths", tuned_widths);
  module.def("probe", runtime::probe);

  module.def("kernel_names", probes::kernel_names);
  module.def("record_launches", probes::record_launches);
  module.def("take_launches", probes::take_launches);
  module.def("pretend_device", probes::pretend_device);
  module.def("force_tile", force_tile);
}
