// Connects the module to packer.cpp, which has the saved-tensor hooks of `recompute`.
#pragma once

#include <pybind11/pybind11.h>

#include "binding/ops.h"

namespace fusednorm::recompute {

// Shows a packer a call that ran on the kernels, and that autograd has recorded. This needs the
// GIL.
void observe(pybind11::handle packer, const Call& call, const Outputs& outputs);

// Adds the functions that fusednorm/_recompute/native.py calls to the Python module.
void define_packer(pybind11::module_& module);

}  // namespace fusednorm::recompute
