// Repeats a decision that a fused block's tape has made before, in a tenth of Python's time.
//
// fusednorm/_fuse/capture/shortcuts.py explains the idea, and owns every decision. This file only
// turns a call into a key of bytes, and applies a remembered `Deferral` as `Bundle.add` would.
#include "binding/shortcuts.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/SmallVector.h>
#include <frameobject.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/python_torch_function_mode.h>

#include "binding/hooks.h"
#include "binding/key.h"
#include "binding/ops.h"
#include "binding/tape_objects.h"

namespace fusednorm {
namespace {

using namespace tape_objects;

// A key holds everything that the tape's decision about a call depends on.
class TapeKey : public CallKey {
 public:
  TapeKey() : CallKey(known.lazy_type) {}

  c10::SmallVector<py::object, 2> bundles;  // These own the lazy tensors among `tensors`.

  // Returns false if the call has an argument, or runs in a setting, that Python must look at.
  bool describe(Object tape, Object func, Object args, Object kwargs, Object site) {
    if (!in_plain_eager_mode() || has_foreign_hooks()) return false;
    add(func.ptr());
    if (!add_arguments(args, kwargs)) return false;
    if (!add_lazies(tape) || !add_ordinary_tensors()) return false;
    if (bundles.empty()) site.is_none() ? add_call_site() : void(add_argument(site));
    return add_settings();
  }

  // Works like `describe`, for a flush of a bundle that has these lazies.
  bool describe_flush(Object bundle, const py::list& lazies, Object demanded, Object exposes) {
    // The steps that Python decided on have sites, which it has yet to learn about.
    if (!in_plain_eager_mode() || has_foreign_hooks() || !is_made_by_shortcuts(bundle))
      return false;
    const py::list leaves = of_bundle.leaves.list(bundle),
                   versions = of_bundle.versions.list(bundle);
    for (size_t slot = 0; slot < leaves.size(); ++slot) {
      const int64_t version = PyLong_AsLong(PyList_GET_ITEM(versions.ptr(), slot));
      const at::Tensor& leaf = THPVariable_Unpack(PyList_GET_ITEM(leaves.ptr(), slot));
      if (version >= 0 && leaf._version() != version) return false;
    }
    const py::object ambient = of_bundle.ambient.get(bundle);
    add(of_bundle.recipe.get(bundle).ptr());
    add(ambient.ptr());
    for (const Object lazy : lazies) add(int64_t{lazy.is_none()});
    device_ = device_at(ambient, kAmbientDevice);
    return add_argument(demanded) && add_argument(exposes) &&
           add_argument(of_bundle.numbers.list(bundle)) && add_settings();
  }

 private:
  // A lazy's layout follows from its bundle's recipe and its position there.
  bool add_lazies(Object tape) {
    for (const Object tensor : tensors) {
      if (!has_type(tensor, known.lazy_type)) continue;
      const py::object step = step_of(tensor);
      const Object owner = field(step, kOwner);
      auto found = std::find_if(bundles.begin(), bundles.end(),
                                [&](const py::object& bundle) { return bundle.is(owner); });
      add(int64_t{found - bundles.begin()});
      add(int64_t{PyLong_AsLong(field(step, kPosition).ptr())});
      if (found != bundles.end()) continue;
      if (!has_type(owner, known.bundle_type) || !of_bundle.tape.get(owner).is(tape)) {
        return false;
      }
      bundles.push_back(py::reinterpret_borrow<py::object>(owner));
      add(of_bundle.recipe.get(owner).ptr());
      add(of_bundle.ambient.get(owner).ptr());
      if (!device_) {
        device_ = device_at(field(step, kLayout), kLayoutDevice);
      }
    }
    return true;
  }

  bool add_ordinary_tensors() {
    const py::list leaves = bundles.empty() ? py::list() : of_bundle.leaves.list(bundles[0]);
    for (const Object object : tensors) {
      if (has_type(object, known.lazy_type)) continue;
      const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
      if (!is_plain(tensor)) return false;
      add(int64_t{tensor.storage().resizable()});  // Other memory may be NumPy's: see forms.py.
      // It matters which of them are one object, and which the bundle reads already.
      const auto is_it = [&](Object other) { return other.is(object); };
      add(int64_t{std::find_if(tensors.begin(), tensors.end(), is_it) - tensors.begin()});
      const auto slot = std::find_if(leaves.begin(), leaves.end(), is_it);
      add(slot == leaves.end() ? int64_t{-1} : int64_t{slot - leaves.begin()});
      add_metadata(tensor);
      if (!device_) device_ = tensor.device();
    }
    return true;
  }

  // Adds the place of the first frame that does more than pass the call on, as Python's `call_site`
  // finds it.
  void add_call_site() {
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      const py::object code = checked(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
      PyObject* file = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
      const auto files = py::reinterpret_borrow<py::tuple>(known.forwarding_files);
      const auto starts = [&](Object prefix) {
        return PyUnicode_Tailmatch(file, prefix.ptr(), 0, PY_SSIZE_T_MAX, -1) > 0;
      };
      if (std::none_of(files.begin(), files.end(), starts)) {
        add(code.ptr());
        return add(int64_t{PyLong_AsLong(py::getattr(frame, NAME(f_lasti)).ptr())});
      }
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
  }

  bool add_settings() {
    if (!device_ || !(device_->is_cuda() || device_->is_cpu())) return false;
    const c10::DeviceType type = device_->type();
    add(int64_t{at::GradMode::is_enabled()} << 1 | c10::InferenceMode::is_enabled());
    const bool autocasts = at::autocast::is_autocast_enabled(type);
    add(autocasts ? static_cast<int64_t>(at::autocast::get_autocast_dtype(type)) : int64_t{-1});
    if (device_->is_cuda()) add(c10::impl::getDeviceGuardImpl(type)->getStream(*device_).id());
    return true;
  }

  std::optional<c10::Device> device_;
};

// Makes a `Lazy` without running Python. It stands for no step yet.
py::object new_lazy() {
  const at::Tensor nothing(c10::make_intrusive<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::Meta), caffe2::TypeMeta::Make<float>(),
      c10::Device(c10::kMeta)));
  py::object lazy = checked(THPVariable_Wrap(nothing));
  py::setattr(lazy, NAME(__class__), known.lazy_type);
  return lazy;
}

// Makes the lazy stand for the bundle's next step.
py::object represent_next(py::object lazy, Object bundle, py::list& lazies, Object layout) {
  auto* type = reinterpret_cast<PyTypeObject*>(known.step_type.ptr());
  const py::object step = checked(type->tp_alloc(type, kStepFields));
  PyTuple_SET_ITEM(step.ptr(), kOwner, bundle.inc_ref().ptr());
  PyTuple_SET_ITEM(step.ptr(), kPosition, py::int_(lazies.size()).release().ptr());
  PyTuple_SET_ITEM(step.ptr(), kLayout, layout.inc_ref().ptr());
  PyTuple_SET_ITEM(step.ptr(), kKept, py::none().release().ptr());
  py::setattr(lazy, NAME(_step), step);
  lazies.append(checked(PyWeakref_NewRef(lazy.ptr(), nullptr)));
  return lazy;
}

// Works like `Tape.start_bundle`, but leaves the recipe and the ambient to the caller.
py::object start_bundle(Object tape) {
  auto* type = reinterpret_cast<PyTypeObject*>(known.bundle_type.ptr());
  py::object bundle = checked(type->tp_alloc(type, 0));
  const auto& b = of_bundle;
  b.tape.set(bundle, tape);
  b.journal.set(bundle, py::none());
  for (const Slot& slot : {b.leaves, b.versions, b.numbers, b.lazies, b.places})
    slot.set(bundle, py::list());
  for (const Slot& slot : {b.sites, b.names}) slot.set(bundle, py::dict());
  of_tape.bundles.list(tape).append(bundle);
  return bundle;
}

// Puts the call off by adding it to its bundle, and returns the lazy tensors that stand for it.
py::object defer(Object tape, const TapeKey& key, Object deferral) {
  const Object ambient = field(deferral, kAmbient), layouts = field(deferral, kLayouts);
  const py::object bundle = key.bundles.empty() ? start_bundle(tape) : key.bundles[0];
  of_bundle.recipe.set(bundle, field(deferral, kRecipe));
  of_bundle.ambient.set(bundle, ambient);
  for (const Object index : py::reinterpret_borrow<py::tuple>(field(deferral, kNewLeaves))) {
    const Object leaf = key.tensors[PyLong_AsLong(index.ptr())];
    const at::Tensor& tensor = THPVariable_Unpack(leaf.ptr());
    of_bundle.leaves.list(bundle).append(leaf);
    of_bundle.versions.list(bundle).append(tensor.is_inference() ? -1 : tensor._version());
  }
  for (const Object number : py::reinterpret_borrow<py::tuple>(field(deferral, kNumbers))) {
    of_bundle.numbers.list(bundle).append(number);
  }

  py::list lazies = of_bundle.lazies.list(bundle);
  const Object no_lazy = py::type::handle_of(py::none());
  if (field(deferral, kIsInPlace).ptr() == Py_True) {
    const Object target = key.tensors[0];
    lazies[field(step_of(target), kPosition)] = no_lazy;
    return represent_next(py::reinterpret_borrow<py::object>(target), bundle, lazies,
                          field(layouts, 0));
  }
  if (field(deferral, kReturnsTuple).ptr() != Py_True) {
    return represent_next(new_lazy(), bundle, lazies, field(layouts, 0));
  }
  lazies.append(no_lazy);
  py::tuple parts(PyTuple_GET_SIZE(layouts.ptr()));
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i] = represent_next(new_lazy(), bundle, lazies, field(layouts, i));
  }
  return std::move(parts);
}

// Moves the other bundle's steps to the end of the first one's, as `Bundle.take_in` does.
void take_in(Object bundle, Object other) {
  py::list leaves = of_bundle.leaves.list(bundle), lazies = of_bundle.lazies.list(bundle);
  const py::list its_leaves = of_bundle.leaves.list(other);
  py::tuple slots(its_leaves.size());
  for (size_t index = 0; index < slots.size(); ++index) {
    const Object leaf = PyList_GET_ITEM(its_leaves.ptr(), index);
    const auto is_it = [&](Object known_leaf) { return known_leaf.is(leaf); };
    const size_t slot = std::find_if(leaves.begin(), leaves.end(), is_it) - leaves.begin();
    slots[index] = slot;
    if (slot < leaves.size()) continue;
    leaves.append(leaf);
    of_bundle.versions.list(bundle).append(of_bundle.versions.list(other)[index]);
  }
  const py::object joined = py::getattr(of_bundle.recipe.get(bundle), NAME(joined));
  of_bundle.recipe.set(bundle, joined(of_bundle.recipe.get(other), slots));
  for (const Object reference : of_bundle.lazies.list(other)) {
    const py::object lazy = dereference(reference);
    if (lazy.is_none()) {
      lazies.append(reference);
    } else {
      represent_next(lazy, bundle, lazies, field(step_of(lazy), kLayout));
    }
  }
  for (const Slot& slot : {of_bundle.numbers, of_bundle.places}) {
    for (const Object item : slot.list(other)) slot.list(bundle).append(item);
  }
}

// Finds what the tape decided about an equal call, and applies that if it was to put the call off.
// Returns the lazy result, `Decision.RUN`, the key of a call that is new, or None if it has no key.
py::object look_up(Object tape, Object func, Object args, Object kwargs, Object site,
                   TapeKey& key) {
  const py::object shortcuts = of_tape.shortcuts.get(tape);
  if (shortcuts.is_none() || !key.describe(tape, func, args, kwargs, site)) return py::none();
  py::bytes bytes = key.bytes();
  const Object entry = PyDict_GetItem(shortcuts.ptr(), bytes.ptr());
  if (!entry) return std::move(bytes);
  const auto decision = py::reinterpret_borrow<py::object>(field(entry, 0));
  if (decision.is(known.skip)) return py::reinterpret_borrow<py::object>(key.tensors[0]);
  if (decision.is(known.run)) return decision;
  if (!decision.is(known.merge)) return defer(tape, key, decision);
  for (const py::object& other : c10::ArrayRef<py::object>(key.bundles).slice(1)) {
    if (is_made_by_shortcuts(other)) {
      take_in(key.bundles[0], other);
    } else {
      py::getattr(key.bundles[0], NAME(take_in))(other);
    }
    py::getattr(of_tape.bundles.list(tape), NAME(remove))(other);
  }
  return look_up(tape, func, args, kwargs, site, key = TapeKey());
}

py::object call_torch(Object func, Object args, Object kwargs) {
  return checked(PyObject_Call(func.ptr(), args.ptr(), kwargs.is_none() ? nullptr : kwargs.ptr()));
}

// Runs a call that is not to be put off, after computing the lazy tensors that it reads.
py::object run_at_once(Object tape, Object func, Object args, Object kwargs, const TapeKey& key) {
  bool has_lazy = false;
  for (const Object tensor : key.tensors) {
    if (!has_type(tensor, known.lazy_type)) continue;
    py::getattr(field(step_of(tensor), kOwner), NAME(use))(tensor);
    has_lazy |= has_type(tensor, known.lazy_type);  // A sum stays lazy in training.
  }
  return has_lazy ? py::getattr(tape, NAME(run_on_lazies))(func, args, kwargs)
                  : call_torch(func, args, kwargs);
}

bool holds_lazy(Object value) {
  PyObject* raw = value.ptr();
  if (!PyTuple_Check(raw) && !PyList_Check(raw)) return has_type(value, known.lazy_type);
  PyObject** items = PySequence_Fast_ITEMS(raw);
  return std::any_of(items, items + PySequence_Fast_GET_SIZE(raw), holds_lazy);
}

// Returns whether the call runs at once whatever its tensors and its site are, so that it needs no
// key. That holds for most of a block's calls, such as its products and its attention.
bool needs_no_key(Object shortcuts, Object func, Object args, Object kwargs) {
  // Under hooks, a checkpoint may be counting the calls from each site.
  if (has_foreign_hooks() || shortcuts.is_none()) return false;
  if (!PyDict_GetItem(shortcuts.ptr(), func.ptr()) || holds_lazy(args)) return false;
  if (kwargs.is_none()) return true;
  PyObject *name, *value;
  for (Py_ssize_t at = 0; PyDict_Next(kwargs.ptr(), &at, &name, &value);) {
    const bool writes =
        !PyUnicode_Compare(name, NAME(out).ptr()) || !PyUnicode_Compare(name, NAME(inplace).ptr());
    if ((writes && value != Py_False) || holds_lazy(value) || PyDict_Check(value)) return false;
  }
  return true;
}

// Handles a call as `Tape.decide` would, and calls that if there is no shortcut. The tape must be
// off torch's stack of modes.
py::object follow(Object tape, Object func, Object args, Object kwargs) {
  if (PySet_Contains(known.queries.ptr(), func.ptr()) > 0 && PyTuple_GET_SIZE(args.ptr()) > 0 &&
      !has_type(field(args, 0), known.lazy_type)) {
    return call_torch(func, args, kwargs);
  }
  const py::int_ count = PyLong_AsLong(of_tape.count.get(tape).ptr()) + 1;
  const bool is_barrier = PySet_Contains(of_tape.barriers.get(tape).ptr(), count.ptr()) > 0;
  if (!is_barrier && needs_no_key(of_tape.shortcuts.get(tape), func, args, kwargs)) {
    of_tape.count.set(tape, count);
    return call_torch(func, args, kwargs);
  }
  TapeKey key;
  const py::object found =
      is_barrier ? py::none() : look_up(tape, func, args, kwargs, py::none(), key);
  if (found.is_none() || PyBytes_CheckExact(found.ptr())) {
    return py::getattr(tape, NAME(decide))(func, args, kwargs, found);
  }
  of_tape.count.set(tape, count);
  return found.is(known.run) ? run_at_once(tape, func, args, kwargs, key) : found;
}

// Works like `follow`, for a call of a lazy's method. The tape is then still on the stack, because
// torch takes a mode off only for the calls that it dispatches itself.
py::object follow_method(Object without_tape, Object func, Object args, Object kwargs) {
  if (at::impl::torch_function_mode_enabled()) {
    using Modes = at::impl::PythonTorchFunctionTLS;
    const auto& mode = Modes::get_stack_at(Modes::stack_len() - 1);
    const Object tape = mode->ptr(&mode->pyinterpreter());
    if (has_type(tape, known.tape_type)) {
      const torch::overrides::StashTorchFunctionModeGuard tape_off;
      return follow(tape, func, args, kwargs);
    }
  }
  return without_tape(func, args, kwargs);
}

py::object look_up_call(Object tape, Object func, Object args, Object place) {
  TapeKey key;
  return look_up(tape, func, args, py::none(), place, key);
}

// Returns the bundle's lazies, with None for the dead ones, and the `Flush` of an equal bundle. In
// the place of that it gives the key of a flush that is new, or None if it has no key.
py::object look_up_flush(Object tape, Object bundle, Object demanded, Object exposes) {
  py::list lazies;
  for (const Object reference : of_bundle.lazies.list(bundle))
    lazies.append(dereference(reference));
  const py::object shortcuts = of_tape.shortcuts.get(tape);
  TapeKey key;
  if (shortcuts.is_none() || !key.describe_flush(bundle, lazies, demanded, exposes)) {
    return py::make_tuple(lazies, py::none());
  }
  const py::bytes bytes = key.bytes();
  const Object entry = PyDict_GetItem(shortcuts.ptr(), bytes.ptr());
  return py::make_tuple(lazies, entry ? field(entry, 0) : Object(bytes));
}

// Exposes a function through CPython's own interface, since pybind11's dispatch would take as long
// as the function does.
template <py::object (*kFunction)(Object, Object, Object, Object)>
PyMethodDef with_four_arguments(const char* name) {
  const auto entry = +[](PyObject*, PyObject* const* given, Py_ssize_t count) -> PyObject* {
    HANDLE_TH_ERRORS
    TORCH_CHECK(count == 4 && known.lazy_type, "fusednorm: a shortcut was called wrongly");
    return kFunction(given[0], given[1], given[2], given[3]).release().ptr();
    END_HANDLE_TH_ERRORS
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(entry)), METH_FASTCALL};
}

}  // namespace

void define_shortcuts(py::module_& module) {
  static PyMethodDef functions[] = {with_four_arguments<follow>("follow"),
                                    with_four_arguments<follow_method>("follow_method"),
                                    with_four_arguments<look_up_call>("look_up_call"),
                                    with_four_arguments<look_up_flush>("look_up_flush"),
                                    {}};
  if (PyModule_AddFunctions(module.ptr(), functions) < 0) throw py::error_already_set();
  module.def("set_up_shortcuts", [](const py::kwargs& given) {
    const auto kept = [&](const char* name) { return py::object(given[name]).release(); };
    known.tape_type = kept("tape_type");
    known.lazy_type = kept("lazy_type");
    known.step_type = kept("step_type");
    known.bundle_type = kept("bundle_type");
    known.forwarding_files = kept("forwarding_files");
    known.queries = kept("queries");
    known.run = kept("run");
    known.skip = kept("skip");
    known.merge = kept("merge");
    of_tape = TapeSlots(known.tape_type);
    of_bundle = BundleSlots(known.bundle_type);
  });
}

}  // namespace fusednorm
