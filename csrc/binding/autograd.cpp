// The autograd node of an eager call. It is written in C++ because a Python Function would take
// several times as long on the host as a short call's kernels take on the GPU.
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/custom_function.h>

#include "binding/ops.h"

namespace fusednorm {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// This is what the node remembers besides tensors. It is saved as one string, which is much cheaper
// than an entry of `saved_data` for each field. Each character holds only four bits, because
// compiled autograd reads the string as UTF-8.
struct Record {
  Options options;
  PerOperand<TorchDType> dtypes;  // An absent operand has kNone.
  bool in_place;

  // This skips the padding between the fields, whose bytes are arbitrary. Compiled autograd
  // compares the strings, and would otherwise take two equal nodes for different ones.
  template <class Visit>
  void for_each_byte(Visit visit) {
    const auto field = [&](auto& value) {
      auto* bytes = reinterpret_cast<unsigned char*>(&value);
      for (size_t i = 0; i < sizeof(value); ++i) visit(bytes[i]);
    };
#define FUSEDNORM_VISIT(type, name, fallback) field(options.name);
    FUSEDNORM_CALL(FUSEDNORM_SKIP, FUSEDNORM_VISIT)
    field(dtypes), field(in_place);
  }
  std::string to_text() {
    std::string text(2 * sizeof(Record), '\0');
    char* next = text.data();
    for_each_byte([&](unsigned char byte) { *next++ = byte & 15, *next++ = byte >> 4; });
    return text;
  }
  void read(const std::string& text) {
    const char* next = text.data();
    for_each_byte([&](unsigned char& byte) { byte = next[0] | next[1] << 4, next += 2; });
  }
};

// Returns the saved tensors, with a helpful error if one was modified. Eager 16-bit norms happen to
// save a widened copy of their input, so code that modifies the input may have worked with them.
variable_list saved_tensors(const AutogradContext* context) {
  try {
    return context->get_saved_variables();
  } catch (const c10::Error& error) {
    TORCH_CHECK(error.msg().find("modified by an inplace operation") == std::string::npos,
                "fusednorm: a fused norm's input, or another of its arguments, was modified in "
                "place after the call, and backward needs it. The norm keeps no copy. Write "
                "`h = h + ...` for `h += ...`, give the norm `h.clone()`, or call "
                "fusednorm.unpatch on that module. ",
                error.msg());
    throw;
  }
}

// This and `apply` bypass the dispatcher, so they tell torch.profiler the operators' names.
Tensors run_backward(const Backward& b, bool in_place) {
  RECORD_FUNCTION("fusednorm::norm_backward", c10::ArrayRef<const c10::IValue>());
  return backward(b, in_place);
}

struct FusedNorm : torch::autograd::Function<FusedNorm> {
  // The operands are repeated from `call` because autograd finds its inputs among the arguments.
  template <class... Operands>
  static variable_list forward(AutogradContext* context, const Call* call, bool in_place,
                               const Operands&...) {
    const Tensors& in = call->in;
    Outputs outputs = fusednorm::forward(*call, /*keep_stats=*/true);
    Record record{call->options, /*dtypes=*/{}, in_place};
    // The list has a place for each operand, then the statistics, and then the branch. Python's
    // `derivatives.save` must keep the same list, because a checkpoint matches saved tensors by
    // position, and its two passes may take different routes.
    variable_list kept(Id::kCount + 2);
    for (int id = 0; id < Id::kCount; ++id) {
      record.dtypes[id] = in[id].defined() ? torch_dtype(in[id].scalar_type()) : TorchDType::kNone;
      if (kOperands[id].kept == id) kept[id] = in[id];
    }
    if (call->options.out_activation != Activation::kNone) kept[Id::shift] = in.shift;
    if (outputs.summed.defined()) kept[Id::x] = outputs.summed;
    kept[Id::kCount] = std::move(outputs.stats);
    if (in.branch_scale.defined() && in.branch_scale.requires_grad()) kept.back() = in.x;
    context->save_for_backward(std::move(kept));
    context->saved_data["record"] = record.to_text();
    context->set_materialize_grads(false);
    if (outputs.summed.defined()) return {std::move(outputs.out), std::move(outputs.summed)};
    return {std::move(outputs.out)};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads_in) {
    Record record;
    record.read(context->saved_data["record"].toStringRef());
    Backward b;
    b.call.options = record.options;
    b.grad_out = grads_in[0];
    if (grads_in.size() > 1) b.grad_summed = grads_in[1];
    constexpr int kFirstOperand = 2;  // Forward's arguments begin with `call` and `in_place`.
    variable_list result(kFirstOperand + Id::kCount);
    if (!b.grad_out.defined() && !b.grad_summed.defined()) return result;

    variable_list kept = saved_tensors(context);
    bool uses_kernels = b.grad_out.defined() && !at::GradMode::is_enabled() &&
                        in_plain_eager_mode() && is_plain(b.grad_out) && is_plain(b.grad_summed) &&
                        std::all_of(kept.begin(), kept.end(), is_plain);
    for (int id = 0, edge = 0; id < Id::kCount; ++id) {
      b.call.in[id] = std::move(kept[id]);
      if (record.dtypes[id] == TorchDType::kNone || !context->needs_input_grad(edge++)) continue;
      b.wanted[id] = scalar_type(record.dtypes[id]);
      uses_kernels &= kOperands[id].role < Role::kTable;
    }
    b.stats = std::move(kept[Id::kCount]), b.branch = std::move(kept.back());
    // The gradient of a full-size shift equals the output's, so the kernels need not write it.
    const bool passes_shift = uses_kernels && !record.in_place && !record.options.groups &&
                              b.wanted.shift == b.grad_out.scalar_type() &&
                              b.call.in.scale.sizes() == b.grad_out.sizes();
    if (passes_shift) b.wanted.shift.reset();
    Tensors grads = uses_kernels ? run_backward(b, record.in_place) : backward_fallback(b);
    if (passes_shift) grads.shift = b.grad_out;
    for (int id = 0; id < Id::kCount; ++id) result[kFirstOperand + id] = std::move(grads[id]);
    return result;
  }
};

template <int... kIds>
variable_list record_node(const Call& call, bool in_place, std::integer_sequence<int, kIds...>) {
  const auto maybe = [](const Tensor& t) { return t.defined() ? std::optional(t) : std::nullopt; };
  return FusedNorm::apply(&call, in_place, maybe(call.in[kIds])...);
}

}  // namespace

bool in_plain_eager_mode() {
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return (included - c10::default_included_set).highestFunctionalityKey() ==
         c10::DispatchKey::Undefined;
}

bool is_plain(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet ordinary({Key::Dense, Key::AutogradFunctionality,
                                          Key::ADInplaceOrView, Key::AutocastCPU,
                                          Key::AutocastCUDA});
  return !tensor.defined() ||
         ((tensor.key_set() - ordinary).highestFunctionalityKey() == Key::Undefined &&
          !tensor._fw_grad(0).defined());
}

bool needs_gradient(const Call& call) {
  bool trains = false;
  for (int id = 0; id < Id::kCount; ++id)
    trains |= call.in[id].defined() && call.in[id].requires_grad();
  return trains && at::GradMode::is_enabled();
}

Outputs apply(const Call& call, bool in_place) {
  RECORD_FUNCTION("fusednorm::norm", c10::ArrayRef<const c10::IValue>());
  if (!needs_gradient(call)) return forward(call, /*keep_stats=*/false);
  variable_list outputs =
      record_node(call, in_place, std::make_integer_sequence<int, Id::kCount>());
  return {std::move(outputs[0]), /*stats=*/{},
          outputs.size() > 1 ? std::move(outputs[1]) : Tensor()};
}

}  // namespace fusednorm
