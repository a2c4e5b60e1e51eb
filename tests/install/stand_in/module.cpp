// A stand-in for csrc/ that compiles in seconds: just what the loader asks of an extension.
#include <Python.h>

#include <cstdlib>
#include <string>

#include "detail/architecture.h"

#define PASTE(a, b) a##b
#define INIT_FUNCTION(name) PASTE(PyInit_, name)

namespace {

// PRETEND_GPUS lists the compute capability of each GPU, such as "90,80".
PyObject* probe(PyObject*, PyObject* index) {
  if (const char* error = std::getenv("PRETEND_ERROR")) {
    return PyErr_SetString(PyExc_RuntimeError, error), nullptr;
  }
  char* rest = std::getenv("PRETEND_GPUS");
  long gpu = std::strtol(rest, &rest, 10);
  for (long i = 0; i < PyLong_AsLong(index); ++i) gpu = std::strtol(rest + 1, &rest, 10);
  const std::string problem = built_for(gpu) ? "" : "not built for sm_" + std::to_string(gpu);
  return PyUnicode_FromString(problem.c_str());
}

PyObject* ignore(PyObject*, PyObject*) { Py_RETURN_NONE; }

int add_attributes(PyObject* module) {
  return PyModule_AddStringConstant(module, "device_type", "cuda");
}

PyMethodDef methods[] = {
    {"probe", probe, METH_O, nullptr}, {"set_backward_fallback", ignore, METH_O, nullptr}, {}};
PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_attributes)}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stand_in", nullptr, 0, methods, slots};

}  // namespace

PyMODINIT_FUNC INIT_FUNCTION(TORCH_EXTENSION_NAME)() { return PyModuleDef_Init(&definition); }
