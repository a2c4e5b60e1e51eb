// The saved-tensor hooks of `recompute`, which also observe our calls and leave their notes.
//
// Every tensor that autograd saves comes through here, so no Python runs for a call on the
// kernels. fusednorm/_recompute/hooks.py has the same rules, for a process that has no
// extension, and gives their reasons. A change to one must be made to the other.
#include "binding/packer.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "binding/notes.h"
#include "binding/snapshots.h"

namespace fusednorm::recompute {
namespace {

constexpr int kLongestChain = 3;
constexpr size_t kMostSavedByACall = 48;

bool is_parameter(py::handle tensor) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(tensor.ptr())) == THPVariableClass) return false;
  return py::isinstance(tensor, ParameterClass);
}

bool is_part_of_parameter(const Tensor& tensor) {
  const Tensor base(base_of(tensor));
  return !base.grad_fn() && is_parameter(py::cast(base));
}

bool is_widened_copy(const Kept& wide, const Tensor& tensor) {
  const at::ScalarType dtype = wide.tensor.scalar_type();
  return wide.cast && (dtype == at::kFloat || dtype == at::kDouble) && tensor.requires_grad() &&
         wide.cast->source == torch::autograd::impl::gradient_edge(tensor) &&
         wide.cast->layout == Layout(tensor);
}

// Two tensors that are equal in this have the same elements.
using Identity = std::tuple<const void*, at::ScalarType, int64_t, Layout, int64_t>;
Identity identity_of(const Tensor& t) {
  return {storage_of(t), t.scalar_type(), t._version(), Layout(t), t.storage_offset()};
}

class Packer {
 public:
  // Unless the two hooks are None, they get the tensors that are not dropped.
  Packer(py::object box, py::object unbox) : box_(std::move(box)), unbox_(std::move(unbox)) {}

  HolderPtr pack(py::handle object) {
    const Tensor& tensor = THPVariable_Unpack(object.ptr());
    // A parameter is kept itself, because offloading exchanges its `data` between the passes.
    if (!boxes() && is_parameter(object)) return std::make_shared<Kept>(tensor);
    const bool is_exact = reinterpret_cast<PyObject*>(Py_TYPE(object.ptr())) == THPVariableClass;
    if (!is_exact || !is_ordinary(tensor)) return keep(tensor);
    HolderPtr holder = hold(tensor);
    latest_[count_++ % kMostSavedByACall] = {holder->memory(), holder};
    return holder;
  }

  // Leaves a note on the call's node, if its output can be made again from what is kept. If the
  // call had a residual, the operands are those of a norm of its sum.
  void note(const Tensors& operands, const Tensor& out, Repetition repetition) {
    // The formula's last operation may have saved the output already.
    if (repetition.formula && keeper_of(storage_of(out))) return;
    Holders holders, keepers;
    Tensors copies;
    size_t bytes_to_copy = 0;
    for (int id = 0; id < Id::kCount; ++id) {
      const Tensor& tensor = operands[id];
      if (!tensor.defined()) continue;
      if (!is_ordinary(tensor)) return;
      const bool may_be_freed = id == Id::weight || id == Id::bias || is_part_of_parameter(tensor);
      if (!may_be_freed && !tensor.is_inference())
        std::tie(keepers[id], holders[id]) = share(tensor);
      if (holders[id] ? holders[id]->depth >= kLongestChain : kOperands[id].role == Role::kFullSize)
        return;
      if (!holders[id]) copies[id] = tensor, bytes_to_copy += span_of(tensor) * tensor.itemsize();
    }
    if (2 * bytes_to_copy > out.nbytes()) return;
    {
      const py::gil_scoped_release release;  // A launch may have to wait for the GPU.
      replace_by_snapshots(copies);
    }
    for (int id = 0; id < Id::kCount; ++id) {
      if (!operands[id].defined()) continue;
      if (!holders[id]) holders[id] = std::make_shared<Kept>(std::move(copies[id]));
      if (holders[id] != keepers[id]) keepers[Id::x]->companions.push_back(holders[id]);
    }
    Note::leave_on(out, std::move(repetition), holders);
  }

 private:
  static bool is_ordinary(const Tensor& tensor) { return is_plain(tensor) && tensor.has_storage(); }
  bool boxes() const { return !box_.is_none(); }

  HolderPtr hold(const Tensor& tensor) {
    if (!tensor.requires_grad() || tensor._version()) return keep(tensor);
    const Edge origin = origin_of(tensor);
    std::optional<Cast> cast;
    HolderPtr dropped;
    if (Note* note = Note::at(origin)) {
      dropped = note->drop_view(tensor);
    } else if ((cast = cast_behind(tensor, origin)) && (note = Note::at(cast->source))) {
      dropped = note->drop_cast(tensor, *cast);
    }
    return dropped ? dropped : keep(tensor, std::move(cast));
  }

  HolderPtr keep(const Tensor& tensor, std::optional<Cast> cast = {}) {
    // A node may save its own output, whose history would make a cycle.
    if (!boxes()) return std::make_shared<Kept>(detached(tensor), std::move(cast));
    const HolderPtr holder = std::make_shared<Boxed>(box_(tensor), unbox_);
    if (is_ordinary(tensor)) boxed_.emplace_back(identity_of(tensor), holder);
    return holder;
  }

  // Returns the holder that autograd has of the tensor's values, and one of the tensor, or nulls.
  std::pair<HolderPtr, HolderPtr> share(const Tensor& tensor) {
    if (boxes()) {  // A box's tensor may be exchanged for a copy, which a repetition must follow.
      if (misalignment_of(tensor)) return {};
      const Identity identity = identity_of(tensor);
      for (auto each = boxed_.rbegin(); each != boxed_.rend(); ++each) {
        if (each->first == identity) return {each->second.lock(), each->second.lock()};
      }
      return {};
    }
    const HolderPtr holder = hold(tensor);
    // A companion must not refer to a node, which might lead back to its keeper's.
    if (auto* kept = dynamic_cast<Kept*>(holder.get())) kept->cast.reset();
    if (HolderPtr keeper = keeper_of(holder->memory())) return {keeper, holder};
    if (tensor.itemsize() != 2 || tensor._version()) return {};
    for (size_t age = 0; age < std::min(count_, kMostSavedByACall); ++age) {
      const HolderPtr keeper = latest(age).holder.lock();
      const auto* wide = dynamic_cast<const Kept*>(keeper.get());
      if (wide && is_widened_copy(*wide, tensor))
        return {keeper, std::make_shared<Narrowed>(*wide, tensor)};
    }
    return {};
  }

  HolderPtr keeper_of(const void* memory) const {
    for (size_t age = 0; age < std::min(count_, kMostSavedByACall); ++age) {
      if (latest(age).memory != memory) continue;
      if (HolderPtr holder = latest(age).holder.lock()) return holder;
    }
    return nullptr;
  }

  // The latest holders tell which of a call's operands are kept anyway.
  struct Packed {
    const void* memory = nullptr;
    std::weak_ptr<Holder> holder;
  };
  const Packed& latest(size_t age) const { return latest_[(count_ - 1 - age) % kMostSavedByACall]; }

  std::array<Packed, kMostSavedByACall> latest_;
  size_t count_ = 0;
  py::object box_, unbox_;
  std::vector<std::pair<Identity, std::weak_ptr<Holder>>> boxed_;
};

// `named` has the call's operands by their names, and `formula` repeats it.
void observe_formula(py::handle packer, const py::dict& named, const Tensor& out,
                     const std::optional<Tensor>& summed, py::object formula) {
  Call call;
  for (int id = 0; id < Id::kCount; ++id) {
    if (named.contains(kOperands[id].name)) call.in[id] = named[kOperands[id].name].cast<Tensor>();
  }
  Owned<Packer>::in(packer).note(from_the_sum(call, summed.value_or(Tensor())).in, out,
                                 {Options(), /*follows_add=*/false, std::move(formula)});
}

// The two hooks use CPython's own interface, since pybind11's dispatch would double their time.
PyObject* pack(PyObject*, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK(count == 2 && THPVariable_Check(given[1]),
              "fusednorm: pack takes a packer and a tensor");
  return Owned<HolderPtr>::wrap(Owned<Packer>::in(given[0]).pack(given[1])).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyObject* unpack(PyObject*, PyObject* holder) {
  HANDLE_TH_ERRORS
  return THPVariable_Wrap(Owned<HolderPtr>::in(holder)->get());
  END_HANDLE_TH_ERRORS
}

}  // namespace

void observe(py::handle packer, const Call& call, const Outputs& outputs) {
  if (outputs.summed.defined() &&
      !can_repeat_from_sum(call, {outputs.out, /*stats=*/{}, outputs.summed})) {
    return;
  }
  const Call rest = from_the_sum(call, outputs.summed);
  Owned<Packer>::in(packer).note(rest.in, outputs.out,
                                 {rest.options, rest.follows_add, /*formula=*/{}});
}

void define_packer(py::module_& module) {
  static PyMethodDef hooks[] = {
      {"pack", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(pack)), METH_FASTCALL},
      {"unpack", unpack, METH_O},
      {}};
  if (PyModule_AddFunctions(module.ptr(), hooks) < 0) throw py::error_already_set();
  module.def("new_packer", [](py::object box, py::object unbox) {
    return Owned<Packer>::wrap(Packer(std::move(box), std::move(unbox)));
  });
  module.def("observe_formula", observe_formula);
  module.def("set_node_kinds", [](const py::dict& kinds) {
    for (const auto& [name, kind] : kinds)
      kinds_by_name[name.cast<std::string>()] = static_cast<Kind>(kind.cast<int>());
  });
}

}  // namespace fusednorm::recompute
