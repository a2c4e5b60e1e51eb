// Runs a Python function once for each kind of call, and from then on repeats it without Python.
//
// fusednorm/_op/replay.py explains the idea, and what it asks of the function. This file decides
// which calls are of one kind, and keeps a `Program` for each. recording.h writes the programs.

#include "binding/replay.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/Exceptions.h>

#include "binding/binder.h"
#include "binding/key.h"
#include "binding/recording.h"
#include "families/device.h"

namespace fusednorm {
namespace {

namespace py = pybind11;
using at::Tensor;
using Object = py::handle;

// A function's memo is emptied when it has this many programs, of about a kilobyte each. A server
// whose number of tokens changes with every step needs one or two for each number.
constexpr Py_ssize_t kMostPrograms = 2048;

// Returns whether a TorchFunctionMode expects to see the calls that Python makes. The one behind
// `torch.set_default_device` does not count, since all of our new tensors are given a device.
bool is_watched_by_a_mode() {
  if (!at::impl::torch_function_mode_enabled()) return false;
  using Modes = at::impl::PythonTorchFunctionTLS;
  for (int64_t index = 0; index < Modes::stack_len(); ++index) {
    const auto& mode = Modes::get_stack_at(index);
    const std::string_view name = Py_TYPE(mode->ptr(&mode->pyinterpreter()))->tp_name;
    if (name != "DeviceContext") return true;
  }
  return false;
}

// A key holds everything that the function's steps may depend on. Addresses are not part of it,
// because each step looks at its tensors' alignment anew.
class Key : public CallKey {
 public:
  // Returns false if the call has an argument, or runs in a setting, that Python must look at.
  bool describe(Object args, Object kwargs) {
    if (!in_plain_eager_mode() || is_watched_by_a_mode()) return false;
    add(&kMostPrograms);  // This tells two builds of the extension in one process apart.
    if (!add_arguments(args, kwargs)) return false;
    for (size_t index = 0; index < tensors.size(); ++index) {
      const Tensor& tensor = tensor_at(index);
      if (!is_plain(tensor) || tensor.device().type() != kernel_device_type()) return false;
      add_metadata(tensor);
      add(int64_t{tensor.is_inference()});
      if (!add_sharing(index)) return false;
    }
    add_settings();
    return true;
  }

  // Returns the slots that a recording or a replay starts with.
  TensorVector first_slots() const {
    TensorVector slots(1);
    for (size_t index = 0; index < tensors.size(); ++index) slots.push_back(tensor_at(index));
    return slots;
  }

 private:
  const Tensor& tensor_at(size_t index) const { return THPVariable_Unpack(tensors[index].ptr()); }

  // Adds how a tensor lies relative to each earlier one in the same storage. With their sizes and
  // strides, that settles whether they overlap, so Python's verdict on an `out` holds for every
  // call with this key. It returns false if two different storages share memory.
  bool add_sharing(size_t index) {
    const Tensor& tensor = tensor_at(index);
    const auto start = [](const Tensor& t) { return reinterpret_cast<size_t>(t.storage().data()); };
    const auto end = [&](const Tensor& t) { return start(t) + t.storage().nbytes(); };
    const auto offset = [](const Tensor& t) { return t.storage_offset() * t.element_size(); };
    for (size_t earlier = 0; earlier < index; ++earlier) {
      const Tensor& other = tensor_at(earlier);
      if (tensor.storage().is_alias_of(other.storage())) {
        add(static_cast<int64_t>(earlier) << 1 | tensor.is_same(other));
        add(offset(tensor) - offset(other));
      } else if (start(tensor) < end(other) && start(other) < end(tensor)) {
        return false;
      }
    }
    add(int64_t{-1});  // This ends the list.
    return true;
  }

  void add_settings() {
    add(int64_t{at::GradMode::is_enabled()});
    // These two sets tell whether inference mode is on, and for which devices autocast is.
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    add(static_cast<int64_t>(keys.included_.raw_repr()));
    add(static_cast<int64_t>(keys.excluded_.raw_repr()));
    add(static_cast<int64_t>(at::autocast::get_autocast_dtype(kernel_device_type())));
  }
};

// This describes what a function returned: a tensor, None, or a tuple of such results.
struct Result {
  int slot = 0;  // The undefined tensor's slot stands for None.
  std::optional<std::vector<Result>> items;

  static Result of(Object object, Recording& recording) {
    Result result;
    if (THPVariable_CheckExact(object.ptr())) {
      result.slot = recording.slot_of(THPVariable_Unpack(object.ptr()));
    } else if (PyTuple_CheckExact(object.ptr())) {
      result.items.emplace();
      for (const Object item : object) result.items->push_back(of(item, recording));
    } else if (!object.is_none()) {
      recording.abandon();
    }
    return result;
  }

  py::object from(const TensorVector& slots) const {
    if (!items) return py::reinterpret_steal<py::object>(THPVariable_Wrap(slots[slot]));
    py::tuple tuple(items->size());
    for (size_t index = 0; index < items->size(); ++index) {
      tuple[index] = (*items)[index].from(slots);
    }
    return std::move(tuple);
  }
};

// A program never changes once it is recorded, so any number of threads may run it at once.
struct Program {
  std::vector<Step> steps;
  Result result;

  py::object run(TensorVector slots) const {
    // The environment is read here, under the GIL, because the backward that needs it runs without.
    const auto trains = [](const Tensor& t) { return t.defined() && t.requires_grad(); };
    if (at::GradMode::is_enabled() && std::any_of(slots.begin(), slots.end(), trains)) {
      read_environment();
    }
    {
      const py::gil_scoped_release release;
      for (const Step& step : steps) step.run(slots);
    }
    return result.from(slots);
  }
};

py::object call(Object function, Object args, Object kwargs) {
  PyObject* result = PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Runs the function, and leaves in the memo its program, or None if it cannot be repeated. A call
// that raises leaves nothing, so the next one runs the same checks and raises the same error.
py::object record(Object memo, Object function, Object args, Object kwargs, const Key& key) {
  Recording recording(key.first_slots());
  py::object returned = call(function, args, kwargs);
  Result result = Result::of(returned, recording);
  py::object entry = py::none();
  if (std::optional<std::vector<Step>> steps = recording.take_steps()) {
    entry = py::capsule(new Program{std::move(*steps), std::move(result)},
                        [](void* program) { delete static_cast<Program*>(program); });
  }
  if (PyDict_Size(memo.ptr()) >= kMostPrograms) PyDict_Clear(memo.ptr());
  memo[key.bytes()] = entry;
  return returned;
}

// Returns `function(*args, **kwargs)`. The dict `memo` belongs to that function, and the GIL
// guards it.
py::object replay(Object memo, Object function, Object args, Object kwargs) {
  Key key;
  // If another function is being recorded, this one's steps simply become part of that recording.
  if (Recording::current || !key.describe(args, kwargs)) return call(function, args, kwargs);
  // The reference keeps the program alive if another thread empties the memo while it runs.
  const auto entry =
      py::reinterpret_borrow<py::object>(PyDict_GetItem(memo.ptr(), key.bytes().ptr()));
  if (!entry) return record(memo, function, args, kwargs, key);
  if (entry.is_none()) return call(function, args, kwargs);
  const auto* program = static_cast<const Program*>(PyCapsule_GetPointer(entry.ptr(), nullptr));
  return program->run(key.first_slots());
}

// This uses CPython's own interface, since pybind11's dispatch would add a third of a microsecond.
PyObject* replay_from_python(PyObject*, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK(
      count == 4 && PyDict_Check(given[0]) && PyTuple_Check(given[2]) && PyDict_Check(given[3]),
      "fusednorm: replay takes a dict, a function, a tuple and a dict");
  return replay(given[0], given[1], given[2], given[3]).release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace

TensorVector run_as_step(const Work& work, c10::ArrayRef<Tensor> inputs) {
  Recording* recording = Recording::current;
  const bool is_recorded = recording && recording->is_between_steps();
  if (is_recorded) recording->begin_step(work, inputs);
  const py::gil_scoped_release release;
  TensorVector results = work(inputs);
  if (is_recorded) recording->end_step(results, /*is_ours=*/true);
  return results;
}

void abandon_recording() {
  if (Recording::current) Recording::current->abandon();
}

void define_replay(py::module_& module) {
  static PyMethodDef functions[] = {
      {"replay", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(replay_from_python)),
       METH_FASTCALL},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions) < 0) throw py::error_already_set();
  module.attr("most_programs") = kMostPrograms;
}

}  // namespace fusednorm
