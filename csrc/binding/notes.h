// The note that a call leaves on its autograd node, and how a saved tensor is matched with it.
// fusednorm/_recompute/notes.py gives the rules. All of this needs the GIL.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/python_anomaly_mode.h>

#include <forward_list>

#include "binding/holders.h"

namespace fusednorm::recompute {

// Gives Python a C++ object to own. Each type has its own name, by which `Owned::in` checks it.
template <class T>
struct Owned {
  static py::object wrap(T value) {
    auto owned = std::make_unique<T>(std::move(value));
    PyObject* capsule =
        PyCapsule_New(owned.get(), typeid(T).name(), [](PyObject* self) { delete &in(self); });
    if (!capsule) throw py::error_already_set();
    owned.release();
    return py::reinterpret_steal<py::object>(capsule);
  }
  static T& in(py::handle capsule) {
    void* value = PyCapsule_GetPointer(capsule.ptr(), typeid(T).name());
    if (!value) throw py::error_already_set();
    return *static_cast<T*>(value);
  }
};

// Says how to make one output again. It keeps no tensor's memory alive.
class Note {
 public:
  static void leave_on(const Tensor& out, Repetition repetition, const Holders& holders) {
    const Edge origin = origin_of(out);
    if (!origin.is_valid()) return;
    const py::handle metadata = metadata_of(origin);
    if (!metadata.contains(key())) metadata[key()] = Owned<Notes>::wrap({});
    Owned<Notes>::in(metadata[key()])
        .push_front(Note(out, origin.input_nr, std::move(repetition), holders));
  }

  // Returns the note for that output of a node, or null.
  static Note* at(const Edge& edge) {
    if (!edge.is_valid() || edge.function->next_edges().empty()) return nullptr;
    PyObject* notes = PyDict_GetItem(metadata_of(edge).ptr(), key().ptr());
    if (!notes) return nullptr;
    for (Note& note : Owned<Notes>::in(notes)) {
      if (note.index_ == edge.input_nr) return &note;
    }
    return nullptr;
  }

  // These two return null if the tensor must be kept after all.
  HolderPtr drop_view(const Tensor& tensor) {
    const bool is_its_memory = storage_of(tensor) == storage_ && tensor.scalar_type() == dtype_;
    return is_its_memory ? drop(tensor) : nullptr;
  }
  HolderPtr drop_cast(const Tensor& tensor, const Cast& cast) {
    return cast.layout == layout_ ? drop(tensor) : nullptr;
  }

 private:
  using Notes = std::forward_list<Note>;

  Note(const Tensor& out, uint32_t index, Repetition repetition, const Holders& holders)
      : repetition_(std::move(repetition)),
        index_(index),
        storage_(storage_of(out)),
        dtype_(out.scalar_type()),
        layout_(out),
        stream_(stream_of(out)),
        version_(out.unsafeGetTensorImpl()->version_counter()) {
    for (int id = 0; id < Id::kCount; ++id) {
      if (holders[id]) holders_.emplace_back(id, holders[id]);
    }
  }

  HolderPtr drop(const Tensor& tensor) {
    // A reader's backward runs on the stream of its forward. If all have the call's own stream,
    // they can share one output, and free the call's operands, without any event.
    if (version_.current_version() || stream_of(tensor) != stream_) return nullptr;
    for (const std::weak_ptr<Repeater>& known : repeaters_) {
      const auto repeater = known.lock();
      if (repeater && repeater->dtype == tensor.scalar_type())
        return std::make_shared<Dropped>(repeater, tensor);
    }
    Holders living;
    for (const auto& [id, holder] : holders_) {
      living[id] = holder.lock();
      if (!living[id]) return nullptr;  // The call's own backward has freed its input.
    }
    const auto repeater =
        std::make_shared<Repeater>(repetition_, std::move(living), tensor.scalar_type());
    repeaters_.erase(std::remove_if(repeaters_.begin(), repeaters_.end(),
                                    [](const auto& known) { return known.expired(); }),
                     repeaters_.end());
    repeaters_.push_back(repeater);
    return std::make_shared<Dropped>(repeater, tensor);
  }

  static c10::StreamId stream_of(const Tensor& tensor) {
    if (!tensor.is_cuda()) return 0;
    return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(tensor.device()).id();
  }

  // Returns the dict that Python knows as `node.metadata`.
  static py::handle metadata_of(const Edge& edge) {
    return static_cast<torch::autograd::PyAnomalyMetadata*>(edge.function->metadata())->dict();
  }
  static py::handle key() {
    static PyObject* const key = PyUnicode_InternFromString("fusednorm_native_notes");
    return key;
  }

  Repetition repetition_;
  uint32_t index_;
  const void* storage_;
  at::ScalarType dtype_;
  Layout layout_;
  c10::StreamId stream_;
  c10::VariableVersion version_;  // This is the output's own counter, which a cast does not share.
  c10::SmallVector<std::pair<int, std::weak_ptr<Holder>>, 4> holders_;
  c10::SmallVector<std::weak_ptr<Repeater>, 2> repeaters_;
};

}  // namespace fusednorm::recompute
