// The nodes of relays.h. fusednorm/_torch/graph.py knows them by the names of their structs.
#include "binding/relays.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include "binding/binder.h"
#include "binding/elementwise.h"

namespace fusednorm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::InputMetadata;
using torch::autograd::Node;
using torch::autograd::variable_list;

struct SwitchRelay : torch::autograd::Function<SwitchRelay> {
  static variable_list forward(AutogradContext*, at::TensorList tensors) {
    variable_list aliases;
    for (const at::Tensor& tensor : tensors) aliases.push_back(tensor.detach());
    return aliases;
  }

  // Only compiled autograd calls this. It adds up gradients without looking for absent ones, and
  // so needs the zeros that torch puts in their place.
  static variable_list backward(AutogradContext*, const variable_list& grads) { return grads; }
};

}  // namespace
}  // namespace fusednorm

// The engine calls this instead, so that an absent gradient stays absent and costs nothing.
template <>
torch::autograd::variable_list torch::autograd::CppNode<fusednorm::SwitchRelay>::apply(
    variable_list&& grads) {
  return std::move(grads);
}

namespace fusednorm {
namespace {

struct SharingRelay : torch::autograd::Function<SharingRelay> {
  static variable_list forward(AutogradContext* context, const at::Tensor& result, int count) {
    context->set_materialize_grads(false);
    variable_list aliases;
    for (int i = 0; i < count; ++i) aliases.push_back(result.detach());
    return aliases;
  }

  static variable_list backward(AutogradContext*, variable_list grads) {
    const auto is_absent = [](const at::Tensor& grad) { return !grad.defined(); };
    grads.erase(std::remove_if(grads.begin(), grads.end(), is_absent), grads.end());
    if (grads.empty()) return variable_list(2);
    const bool uses_kernel = !at::GradMode::is_enabled() && in_plain_eager_mode() &&
                             grads[0].device().type() == kernel_device_type() &&
                             std::all_of(grads.begin(), grads.end(), is_plain);
    at::Tensor total = uses_kernel ? sum_widely(grads) : at::Tensor();
    if (!total.defined()) {
      total = grads[0].to(at::kFloat);
      for (size_t i = 1; i < grads.size(); ++i) total = total.add(grads[i]);
    }
    return {total, at::Tensor()};
  }
};

// Autograd numbers each node above all that it leads to, and `torch.autograd.grad` relies on that
// to skip parts of the graph. So a switch leaves room below itself for the nodes that `reroute`
// may put there, which is far more than a bundle's steps can make.
constexpr uint64_t kRoomForSteps = 1 << 16;

// Only a class that derives from `Node` may name the member.
struct Numbering : Node {
  static uint64_t& of(Node& node) { return node.*&Numbering::topological_nr_; }
};

}  // namespace

std::vector<at::Tensor> Switch::relay(at::TensorList tensors) {
  if (tensors.empty()) return {};
  variable_list aliases = SwitchRelay::apply(tensors);
  node_ = torch::autograd::impl::gradient_edge(aliases.at(0));
  TORCH_CHECK(node_.is_valid(), "fusednorm: a switch needs tensors that have gradients");
  Numbering::of(*node_.function) += kRoomForSteps;
  return aliases;
}

void Switch::reroute(at::TensorList targets) {
  for (size_t i = 0; i < targets.size(); ++i) {
    Node& node = *node_.function;
    const torch::autograd::Edge edge = torch::autograd::impl::gradient_edge(targets[i]);
    TORCH_CHECK(!edge.is_valid() || edge.function->topological_nr() < node.topological_nr(),
                "fusednorm: a switch has no room for the steps that it stands for");
    node.next_edges().at(i) = edge;
  }
}

std::vector<at::Tensor> share(const at::Tensor& result, int count) {
  TORCH_CHECK(result.grad_fn(), "fusednorm: only a result that has a gradient can be shared");
  // Autograd would round a gradient to the dtype that the node has on record for its result.
  const at::Tensor wide = at::empty({}, result.options().dtype(at::kFloat)).expand(result.sizes());
  InputMetadata widened(wide);
  InputMetadata* recorded = &result.grad_fn()->mutable_input_metadata(result.output_nr());
  std::destroy_at(recorded);  // It has constant members, and so cannot be assigned to.
  new (recorded) InputMetadata(std::move(widened));
  return SharingRelay::apply(result, count);
}

}  // namespace fusednorm
