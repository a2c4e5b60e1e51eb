// The objects that autograd holds in the place of saved tensors while `recompute` has a scope open.
// Each has the contract of its namesake in fusednorm/_recompute/.
//
// The GIL guards all of them. Their owners are Python objects, so it is also held when they die.
#pragma once

#include <ATen/core/grad_mode.h>
#include <ATen/ops/as_strided_native.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "binding/history.h"
#include "binding/ops.h"
#include "binding/replay.h"

namespace fusednorm::recompute {

namespace py = pybind11;
using at::Tensor;

inline const void* storage_of(const Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

// Works like `as_strided` with no history, and spares a plain tensor the dispatcher.
inline Tensor laid_out(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides,
                       int64_t offset) {
  return is_plain(tensor) ? at::native::as_strided_tensorimpl(tensor, sizes, strides, offset)
                          : tensor.detach().as_strided(sizes, strides, offset);
}

// Works like `detach`, and spares a plain tensor the dispatcher.
inline Tensor detached(const Tensor& tensor) {
  if (!in_plain_eager_mode() || !is_plain(tensor)) return tensor.detach();
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  return Tensor(impl->shallow_copy_and_detach(impl->version_counter(),
                                              /*allow_tensor_metadata_change=*/true));
}

struct Holder;
using HolderPtr = std::shared_ptr<Holder>;
using Holders = std::array<HolderPtr, Id::kCount>;  // An absent operand has none.

// Stands for one tensor, which `get` returns.
struct Holder {
  virtual ~Holder() = default;
  virtual Tensor get() = 0;
  // Returns an address that is equal for living holders whose tensors share their memory.
  virtual const void* memory() const { return this; }

  std::vector<HolderPtr> companions;  // These are freed with it.
  int depth = 0;  // This is how many calls `get` may have to repeat, one after another.
};

// Keeps the very tensor that it is given, which must have no history, and checks its version.
struct Kept : Holder {
  const Tensor tensor;
  const int64_t version = tensor._version();
  std::optional<Cast> cast;  // This is set if the tensor's memory was written by a cast.

  explicit Kept(Tensor tensor, std::optional<Cast> cast = {})
      : tensor(std::move(tensor)), cast(std::move(cast)) {}

  Tensor get() override {
    TORCH_CHECK(tensor._version() == version, "a tensor that backward needs (",
                tensor.scalar_type(), ", ",
                tensor.is_nested() ? "nested" : c10::str(tensor.sizes()),
                ") has been modified by an inplace operation: it is at version ", tensor._version(),
                ", but was saved at version ", version,
                ". To find the operation that saved it, use "
                "torch.autograd.set_detect_anomaly(True).");
    return tensor;
  }
  const void* memory() const override { return storage_of(tensor); }
};

// Stands for a 16-bit tensor of which only a widened copy is kept, as the formula does.
struct Narrowed : Holder {
  Kept wide;
  const Layout layout;
  const at::ScalarType dtype;

  Narrowed(const Kept& wide, const Tensor& tensor)
      : wide(wide.tensor), layout(tensor), dtype(tensor.scalar_type()) {}
  Tensor get() override { return laid_out(wide.get(), layout.sizes, layout.strides, 0).to(dtype); }
};

// Stands for a tensor that another pair of hooks has packed.
struct Boxed : Holder {
  const py::object packed, unpack;

  Boxed(py::object packed, py::object unpack)
      : packed(std::move(packed)), unpack(std::move(unpack)) {}
  Tensor get() override { return unpack(packed).cast<Tensor>(); }
};

// Says how to run a call again, and holds no tensor.
struct Repetition {
  Options options;
  bool follows_add = false;
  py::object formula;  // If this is set, it runs instead of the kernels, on the operands by name.

  Tensor run(Tensors operands) const {
    if (formula) {
      py::dict named;
      for (int id = 0; id < Id::kCount; ++id) {
        if (operands[id].defined()) named[kOperands[id].name] = operands[id];
      }
      return formula(named).cast<Tensor>();
    }
    const Call call{std::move(operands), options, follows_add};
    return run_unrecorded([&] { return forward(call, /*keep_stats=*/false).out; });
  }
};

// Makes one output again, in one dtype, for all the holders that have dropped it. Only they own it,
// so the output is freed when the last of their nodes has run.
class Repeater : public std::enable_shared_from_this<Repeater> {
 public:
  Repeater(Repetition repetition, Holders holders, at::ScalarType dtype)
      : dtype(dtype), repetition_(std::move(repetition)), holders_(std::move(holders)) {
    for (const HolderPtr& holder : holders_)
      depth = std::max(depth, holder ? holder->depth + 1 : 0);
  }

  const at::ScalarType dtype;
  int depth = 0;
  size_t readers = 0;

  Tensor output_for(const Holder* reader) {
    // Outside a backward pass, somebody is inspecting the graph.
    if (torch::autograd::get_current_graph_task_id() == -1) return make();
    Tensor output = output_;
    if (!output.defined()) {
      output_ = output = make();
      // Some readers may take no part in this backward pass, and then live on after it.
      torch::autograd::Engine::get_default_engine().queue_callback([weak = weak_from_this()] {
        if (weak.expired()) return;
        const py::gil_scoped_acquire acquire;
        if (const auto self = weak.lock()) self->forget();
      });
    }
    // If the graph is kept, no holder is freed, so the readers are counted.
    if (torch::autograd::get_current_graph_task_keep_graph()) {
      if (!std::count(served_.begin(), served_.end(), reader)) served_.push_back(reader);
      if (served_.size() >= readers) forget();
    }
    return output;
  }

 private:
  void forget() {
    const Tensor last = std::move(output_);  // Freeing it may let another thread run.
    served_.clear();
  }

  Tensor make() const {
    const at::NoGradGuard no_grad;
    Tensors operands;
    for (int id = 0; id < Id::kCount; ++id) {
      if (holders_[id]) operands[id] = holders_[id]->get();
    }
    const Tensor out = repetition_.run(std::move(operands));
    if (out.scalar_type() == dtype) return out;
    const py::gil_scoped_release release;
    return out.to(dtype);
  }

  const Repetition repetition_;
  const Holders holders_;
  Tensor output_;
  std::vector<const Holder*> served_;
};

// Stands for a part of an output that `repeater` makes again.
struct Dropped : Holder {
  const std::shared_ptr<Repeater> repeater;
  const Layout layout;
  const int64_t offset;

  Dropped(const std::shared_ptr<Repeater>& repeater, const Tensor& tensor)
      : repeater(repeater), layout(tensor), offset(tensor.storage_offset()) {
    depth = repeater->depth;
    ++repeater->readers;
  }
  Tensor get() override {
    return laid_out(repeater->output_for(this), layout.sizes, layout.strides, offset);
  }
  const void* memory() const override { return repeater.get(); }
};

}  // namespace fusednorm::recompute
