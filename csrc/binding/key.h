// Turns a Python call into a string of bytes, under which a dict can remember something about all
// calls that are like it. replay.cpp and shortcuts.cpp each add what else their answers depend on.
#pragma once

#include <c10/util/SmallVector.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>

namespace fusednorm {

class CallKey {
 public:
  // These are the tensors that have been found among the arguments, in order.
  c10::SmallVector<pybind11::handle, 8> tensors;

  pybind11::bytes bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)};
  }

 protected:
  // Tensors and Parameters count as tensors, and of their subclasses only `subclass` does.
  explicit CallKey(pybind11::handle subclass = {}) : subclass_(subclass) {}

  void add(int64_t word) { words_.push_back(word); }
  void add(const void* identity) { add(reinterpret_cast<int64_t>(identity)); }

  void add_device(c10::Device device) {
    add(static_cast<int64_t>(device.type()) << 16 | static_cast<uint8_t>(device.index()));
  }

  // Adds the tensor's dtype, sizes, strides and device, and whether it requires a gradient.
  void add_metadata(const at::Tensor& tensor) {
    add(tensor.dim() << 16 | static_cast<int64_t>(tensor.scalar_type()) << 1 |
        tensor.requires_grad());
    words_.append(tensor.sizes().begin(), tensor.sizes().end());
    words_.append(tensor.strides().begin(), tensor.strides().end());
    add_device(tensor.device());
  }

  // Calls `add_argument` for a tuple of arguments, and for a dict of keywords or None.
  bool add_arguments(pybind11::handle args, pybind11::handle kwargs) {
    if (!add_argument(args)) return false;
    PyObject *name, *value;
    for (Py_ssize_t at = 0; !kwargs.is_none() && PyDict_Next(kwargs.ptr(), &at, &name, &value);) {
      if (!add_argument(name) || !add_argument(value)) return false;
    }
    return true;
  }

  // Adds an argument's type and value, or returns false if it has a type that is not known here. A
  // tensor is only appended to `tensors`, because what matters about it is up to the caller.
  bool add_argument(pybind11::handle argument) {
    PyObject* value = argument.ptr();
    add(Py_TYPE(value));
    if (pybind11::type::handle_of(argument).is(subclass_) || THPVariable_CheckExact(value)) {
      tensors.push_back(argument);
    } else if (value == Py_None || value == Py_Ellipsis || PyBool_Check(value) ||
               THPDtype_Check(value) || THPMemoryFormat_Check(value)) {
      add(value);  // There is one object for each of their values.
    } else if (PyLong_CheckExact(value)) {
      int overflow = 0;
      add(int64_t{PyLong_AsLongLongAndOverflow(value, &overflow)});
      return !overflow;
    } else if (PyFloat_CheckExact(value)) {
      const double number = PyFloat_AS_DOUBLE(value);
      std::memcpy(&words_.emplace_back(), &number, sizeof(number));
    } else if (PyUnicode_CheckExact(value)) {
      Py_ssize_t size = 0;
      const char* text = PyUnicode_AsUTF8AndSize(value, &size);
      if (!text) throw pybind11::error_already_set();
      add(int64_t{size});
      const size_t start = words_.size();
      words_.resize(start + size / sizeof(int64_t) + 1, 0);
      std::memcpy(&words_[start], text, size);
    } else if (THPDevice_Check(value)) {
      add_device(reinterpret_cast<THPDevice*>(value)->device);
    } else if (PySlice_Check(value)) {
      const auto* slice = reinterpret_cast<PySliceObject*>(value);
      return add_argument(slice->start) && add_argument(slice->stop) && add_argument(slice->step);
    } else if (PyTuple_Check(value) || PyList_CheckExact(value)) {
      add(int64_t{PySequence_Fast_GET_SIZE(value)});
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
        if (!add_argument(PySequence_Fast_GET_ITEM(value, i))) return false;
      }
    } else {
      return false;
    }
    return true;
  }

 private:
  pybind11::handle subclass_;
  c10::SmallVector<int64_t, 128> words_;
};

}  // namespace fusednorm
