// Adds to the Python module the functions with which a fused block's tape repeats its decisions.
#pragma once

#include <pybind11/pybind11.h>

namespace fusednorm {

void define_shortcuts(pybind11::module_& module);

}  // namespace fusednorm
