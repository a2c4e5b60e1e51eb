// Follows a tensor's autograd history back to the operation that wrote its memory. This is the
// counterpart of fusednorm/_torch/graph.py, and all of it needs the GIL.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include <cstring>
#include <optional>
#include <string>
#include <typeinfo>
#include <unordered_map>

namespace fusednorm::recompute {

using torch::autograd::Edge;
using torch::autograd::Node;

// These are the values of graph.py's `Kind`.
enum class Kind { kOther, kView, kRelay, kSharing, kCast };

// Python fills this from graph.py's table, so that the nodes are listed in one place.
inline std::unordered_map<std::string, Kind> kinds_by_name;

inline Kind kind_of(const Node* node) {
  if (!node) return Kind::kOther;
  static std::unordered_map<const std::type_info*, Kind> by_type;
  const std::type_info& type = typeid(*node);
  if (const auto known = by_type.find(&type); known != by_type.end()) return known->second;
  std::string name = node->name();
  // The name of a C++ Function's node ends in that of its struct, and a bracket.
  if (!name.empty() && name.back() == '>') name.pop_back();
  name.erase(0, name.rfind(':') + 1);
  const auto found = kinds_by_name.find(name);
  const Kind kind = found == kinds_by_name.end() ? Kind::kOther : found->second;
  // All of Python's Functions share one type, so a type tells the kind only if it has the name.
  const std::string mangled = std::to_string(name.size()) + name;
  if (std::strstr(type.name(), mangled.c_str())) by_type[&type] = kind;
  return kind;
}

// Goes back through views and relays. The edge is invalid if autograd does not know the operation.
inline Edge origin_of(const at::Tensor& tensor) {
  const Edge own(tensor.grad_fn(), tensor.output_nr());
  for (const Edge* edge = &own;;) {
    const Kind kind = kind_of(edge->function.get());
    if (kind == Kind::kOther || kind == Kind::kCast) return *edge;
    edge = &edge->function->next_edges().at(kind == Kind::kRelay ? edge->input_nr : 0);
  }
}

inline const at::TensorBase& base_of(const at::TensorBase& tensor) {
  return tensor.is_view() ? tensor._base() : tensor;
}

struct Layout {
  at::DimVector sizes, strides;
  c10::Device device;

  explicit Layout(const at::TensorBase& tensor)
      : sizes(tensor.sizes()), strides(tensor.strides()), device(tensor.device()) {}
  bool operator==(const Layout& other) const {
    return sizes == other.sizes && strides == other.strides && device == other.device;
  }
};

// One conversion of a tensor to another dtype.
struct Cast {
  Edge source;
  Layout layout;  // This is its result's.
};

// Describes the cast whose result is the tensor or its base, if its origin is one.
inline std::optional<Cast> cast_behind(const at::Tensor& tensor, const Edge& origin) {
  if (kind_of(origin.function.get()) != Kind::kCast) return {};
  const at::TensorBase& result = base_of(tensor);
  const Node* node = result.grad_fn().get();
  if (kind_of(node) == Kind::kSharing) node = node->next_edge(0).function.get();
  if (node != origin.function.get()) return {};
  return Cast{node->next_edge(0), Layout(result)};
}

}  // namespace fusednorm::recompute
