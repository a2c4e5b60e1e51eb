// Reads the marks that fusednorm's own saved-tensor hooks carry. fusednorm/_torch/private.py and
// fusednorm/_op/observer.py say what each one means.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <pybind11/pybind11.h>

namespace fusednorm {

// Returns this thread's innermost pack hook, or a null handle. This needs no GIL.
inline pybind11::handle innermost_pack_hook() {
  const auto& stack = at::SavedTensorDefaultHooks::get_tls_state().stack;
  if (stack.empty()) return {};
  const c10::SafePyObject& hook = stack.top().first;
  return hook.ptr(&hook.pyinterpreter());
}

// Returns whether there are hooks that may change what a saved tensor means. This needs the GIL.
inline bool has_foreign_hooks() {
  const pybind11::handle hook = innermost_pack_hook();
  if (!hook) return false;
  static PyObject* const mark = PyUnicode_InternFromString("fusednorm_is_transparent");
  return !pybind11::hasattr(hook, mark);
}

}  // namespace fusednorm
