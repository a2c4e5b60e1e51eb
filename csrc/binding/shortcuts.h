// The host-side fast path of a fused block's tape. It launches nothing.
#pragma once

#include <pybind11/pybind11.h>

namespace fusednorm {

void define_shortcuts(pybind11::module_& module);

}  // namespace fusednorm
