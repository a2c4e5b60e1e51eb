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
template <class... Arguments>
auto run_backward(const Arguments&... arguments) {
  RECORD_FUNCTION("fusednorm::norm_backward", c10::ArrayRef<const c10::IValue>());
  return backward(arguments...);
}

// A node saves a place for each operand, then the statistics, and then the branch. Python's
// `derivatives.save` must keep the same list, because a checkpoint matches saved tensors by
// position, and its two passes may take different routes.
constexpr int kSavedPerCall = Id::kCount + 2;

// Appends what the call's backward needs to `saved`, and returns its record.
std::string remember(const Call& call, const Outputs& outputs, bool in_place,
                     variable_list& saved) {
  const Tensors& in = call.in;
  Record record{call.options, /*dtypes=*/{}, in_place};
  saved.resize(saved.size() + kSavedPerCall);
  Tensor* kept = &saved[saved.size() - kSavedPerCall];
  for (int id = 0; id < Id::kCount; ++id) {
    record.dtypes[id] = in[id].defined() ? torch_dtype(in[id].scalar_type()) : TorchDType::kNone;
    if (kOperands[id].kept == id) kept[id] = in[id];
  }
  if (call.options.out_activation != Activation::kNone) kept[Id::shift] = in.shift;
  if (outputs.summed.defined()) kept[Id::x] = outputs.summed;
  // A rotation alone is linear in x, so only the gradients of its tables would need x.
  const bool only_rotates = !call.options.normalises && in.cos.defined();
  if (only_rotates && !in.cos.requires_grad() && !in.sin.requires_grad()) kept[Id::x] = Tensor();
  kept[Id::kCount] = outputs.stats;
  if (in.branch_scale.defined() && in.branch_scale.requires_grad()) kept[Id::kCount + 1] = in.x;
  return record.to_text();
}

// One call's backward pass, as a node puts it together again.
struct Recalled {
  Backward b;
  bool in_place;
  bool uses_kernels;

  // `kept` points at the call's saved tensors. `edge` counts the node's inputs that are present.
  Recalled(AutogradContext* context, const char* key, Tensor* kept, int& edge, Tensor grad_out,
           Tensor grad_summed) {
    Record record;
    record.read(context->saved_data[key].toStringRef());
    in_place = record.in_place;
    b.call.options = record.options;
    b.grad_out = std::move(grad_out), b.grad_summed = std::move(grad_summed);
    uses_kernels = b.grad_out.defined() && !at::GradMode::is_enabled() && in_plain_eager_mode() &&
                   is_plain(b.grad_out) && is_plain(b.grad_summed) &&
                   std::all_of(kept, kept + kSavedPerCall, is_plain);
    for (int id = 0; id < Id::kCount; ++id) {
      b.call.in[id] = std::move(kept[id]);
      if (record.dtypes[id] == TorchDType::kNone || !context->needs_input_grad(edge++)) continue;
      b.wanted[id] = scalar_type(record.dtypes[id]);
      uses_kernels &= kOperands[id].role < Role::kTable;
    }
    if (!b.call.in.x.defined()) b.call.in.x = b.grad_out;  // It lends only its shape.
    b.stats = std::move(kept[Id::kCount]), b.branch = std::move(kept[Id::kCount + 1]);
  }

  Tensors run() {
    if (!b.grad_out.defined() && !b.grad_summed.defined()) return {};
    if (!uses_kernels) return backward_fallback(b);
    // The gradient of a full-size shift equals the output's, so the kernels need not write it.
    const bool is_full_size = b.wanted.shift == b.grad_out.scalar_type() && !in_place &&
                              !b.call.options.groups &&
                              b.call.in.scale.sizes() == b.grad_out.sizes();
    const bool passes_shift = b.wanted.shift && (is_full_size || !b.call.options.normalises);
    if (passes_shift) b.wanted.shift.reset();
    Tensors grads = run_backward(b, in_place);
    if (passes_shift) grads.shift = b.grad_out;
    return grads;
  }
};

void append(variable_list& result, Tensors grads) {
  for (int id = 0; id < Id::kCount; ++id) result.push_back(std::move(grads[id]));
}

// In both nodes, the operands are repeated from the calls, because autograd finds its inputs among
// the arguments. The arguments before them get no gradient.

struct FusedNorm : torch::autograd::Function<FusedNorm> {
  template <class... Operands>
  static variable_list forward(AutogradContext* context, const Call* call, bool in_place,
                               const Operands&...) {
    Outputs outputs = fusednorm::forward(*call, /*keep_stats=*/true);
    variable_list saved;
    context->saved_data["record"] = remember(*call, outputs, in_place, saved);
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    if (outputs.summed.defined()) return {std::move(outputs.out), std::move(outputs.summed)};
    return {std::move(outputs.out)};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor grad_summed = grads.size() > 1 ? grads[1] : Tensor();
    if (!grads[0].defined() && !grad_summed.defined()) return variable_list(2 + Id::kCount);
    variable_list saved = saved_tensors(context), result(2);
    int edge = 0;
    append(result, Recalled(context, "record", saved.data(), edge, grads[0], grad_summed).run());
    return result;
  }
};

struct FusedNormPair : torch::autograd::Function<FusedNormPair> {
  template <class... Operands>
  static variable_list forward(AutogradContext* context, const Both<Call>* calls,
                               const Operands&...) {
    Both<Outputs> outputs = fusednorm::forward(*calls, /*keep_stats=*/true);
    variable_list saved;
    context->saved_data["first"] = remember((*calls)[0], outputs[0], /*in_place=*/false, saved);
    context->saved_data["second"] = remember((*calls)[1], outputs[1], /*in_place=*/false, saved);
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    return {std::move(outputs[0].out), std::move(outputs[1].out)};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list saved = saved_tensors(context), result(1);
    int edge = 0;
    Recalled first(context, "first", saved.data(), edge, grads[0], {});
    Recalled second(context, "second", saved.data() + kSavedPerCall, edge, grads[1], {});
    Both<Tensors> both = first.uses_kernels && second.uses_kernels
                             ? run_backward(Both<Backward>{first.b, second.b})
                             : Both<Tensors>{first.run(), second.run()};
    for (Tensors& each : both) append(result, std::move(each));
    return result;
  }
};

std::optional<Tensor> if_present(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

template <int... kIds>
variable_list record_node(const Call& call, bool in_place, std::integer_sequence<int, kIds...>) {
  return FusedNorm::apply(&call, in_place, if_present(call.in[kIds])...);
}

template <int... kIds>
variable_list record_node(const Both<Call>& calls, std::integer_sequence<int, kIds...>) {
  return FusedNormPair::apply(&calls, if_present(calls[0].in[kIds])...,
                              if_present(calls[1].in[kIds])...);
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

Both<Outputs> apply(const Both<Call>& calls) {
  // One node would give both outputs a gradient, and has no place for a sum.
  const bool trains = needs_gradient(calls[0]);
  if (trains != needs_gradient(calls[1]) || calls[0].in.residual.defined() ||
      calls[1].in.residual.defined()) {
    return {apply(calls[0], /*in_place=*/false), apply(calls[1], /*in_place=*/false)};
  }
  RECORD_FUNCTION("fusednorm::norm", c10::ArrayRef<const c10::IValue>());
  if (!trains) return forward(calls, /*keep_stats=*/false);
  variable_list outputs = record_node(calls, std::make_integer_sequence<int, Id::kCount>());
  return {Outputs{std::move(outputs[0])}, Outputs{std::move(outputs[1])}};
}

}  // namespace fusednorm
