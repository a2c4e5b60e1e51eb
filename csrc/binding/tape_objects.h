// How shortcuts.cpp reads and writes the Python objects of fusednorm/_fuse/capture/.
#pragma once

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <structmember.h>
#include <torch/csrc/Device.h>

// The names are hidden, so that two builds of the extension in one process each have their own.
namespace fusednorm {
namespace [[gnu::visibility("hidden")]] tape_objects {

namespace py = pybind11;
using Object = py::handle;

// Python hands these objects over once. They are never released, because the interpreter ends
// first.
inline struct Known {
  Object tape_type, lazy_type, step_type, bundle_type, forwarding_files;
  Object queries;           // This is the set of functions that only read a shape or the like.
  Object run, skip, merge;  // These are the members of `Decision`.
} known;

// These number the fields of Python's named tuples `Step`, `Deferral`, `Ambient` and `Layout`.
enum StepField { kOwner, kPosition, kLayout, kKept, kStepFields };
enum DeferralField { kRecipe, kAmbient, kNewLeaves, kNumbers, kLayouts, kIsInPlace, kReturnsTuple };
constexpr int kAmbientDevice = 1, kLayoutDevice = 3;

// Gives an attribute's name as an interned string, which is quicker to look up.
#define NAME(text)                                                   \
  [] {                                                               \
    static PyObject* const name = PyUnicode_InternFromString(#text); \
    return Object(name);                                             \
  }()

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}
inline bool has_type(Object object, Object type) { return py::type::handle_of(object).is(type); }
inline Object field(Object tuple, int index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }
inline py::object dereference(Object reference) {
  return checked(PyObject_CallNoArgs(reference.ptr()));
}
inline py::object step_of(Object lazy) { return py::getattr(lazy, NAME(_step)); }
inline c10::Device device_at(Object tuple, int index) {
  return reinterpret_cast<THPDevice*>(field(tuple, index).ptr())->device;
}

// One of a class's `__slots__`, reached by its offset. That spares each use a lookup by name.
class Slot {
 public:
  Slot() = default;
  Slot(Object type, const char* name) {
    const py::object descriptor = type.attr(name);
    TORCH_CHECK(Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type), "fusednorm: no slot ", name);
    offset_ = reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member->offset;
  }

  // The object must be of that class, and the slot must have been set.
  py::object get(Object object) const { return py::reinterpret_borrow<py::object>(at(object)); }
  py::list list(Object object) const { return py::reinterpret_borrow<py::list>(at(object)); }
  void set(Object object, Object value) const { Py_XSETREF(at(object), value.inc_ref().ptr()); }

 private:
  PyObject*& at(Object object) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
  }

  Py_ssize_t offset_ = 0;
};

inline struct TapeSlots {
  Slot count, barriers, shortcuts, bundles;

  TapeSlots() = default;
  explicit TapeSlots(Object type)
      : count(type, "count"),
        barriers(type, "barriers"),
        shortcuts(type, "shortcuts"),
        bundles(type, "bundles") {}
} of_tape;

inline struct BundleSlots {
  Slot tape, ambient, journal, recipe, leaves, versions, numbers, lazies, places, sites, names;

  BundleSlots() = default;
  explicit BundleSlots(Object type)
      : tape(type, "tape"),
        ambient(type, "ambient"),
        journal(type, "journal"),
        recipe(type, "recipe"),
        leaves(type, "leaves"),
        versions(type, "versions"),
        numbers(type, "numbers"),
        lazies(type, "lazies"),
        places(type, "places"),
        sites(type, "sites"),
        names(type, "names") {}
} of_bundle;

inline bool is_made_by_shortcuts(Object bundle) {
  return !PyDict_Size(of_bundle.sites.get(bundle).ptr()) &&
         !PyDict_Size(of_bundle.names.get(bundle).ptr());
}

}  // namespace tape_objects
}  // namespace fusednorm
