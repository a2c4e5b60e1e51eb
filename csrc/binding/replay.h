// Connects the module's functions to replay.cpp, which repeats a Python function without Python.
//
// Every function of the module that touches a tensor's memory must do so inside one of the two
// functions here. Otherwise a recording would miss that work, and its replays would leave it out.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <pybind11/pybind11.h>

#include <functional>

namespace fusednorm {

using TensorVector = c10::SmallVector<at::Tensor, 24>;

// A piece of work maps tensors, some of which may be undefined, to tensors. It must capture no
// tensor and no Python object, because it is kept and run again on other tensors.
using Work = std::function<TensorVector(c10::ArrayRef<at::Tensor>)>;

// Runs `work` without the GIL. If a call is being recorded, this becomes one of its steps.
TensorVector run_as_step(const Work& work, c10::ArrayRef<at::Tensor> inputs);

// Ensures that the call which this thread is recording, if there is one, is never replayed.
void abandon_recording();

// Runs a function without the GIL, where that cannot be repeated as a step.
template <class Function>
auto run_unrecorded(Function function) {
  abandon_recording();
  const pybind11::gil_scoped_release release;
  return function();
}

// Adds `replay` to the Python module.
void define_replay(pybind11::module_& module);

}  // namespace fusednorm
