#include "host/autograd.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <string>

namespace fusednorm {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using MaybeTensor = std::optional<Tensor>;

// Never destroyed: it may hold a Python object, and the interpreter goes first.
BackwardFunction& backward_fallback() {
  static auto* fallback = new BackwardFunction;
  return *fallback;
}

struct Call {
  const Tensors& operands;
  const Formula& formula;
  const ForwardDtypes& dtypes;
  bool in_place;
};

// What the node remembers besides tensors. It is stored as one string, which costs a
// fraction of a map entry per field.
struct Record {
  Formula formula;
  at::ScalarType dtypes[kOperandCount];  // Undefined where the operand is absent.
  bool in_place;
};

// Four bits to a character, because compiled autograd hands the string to Python as UTF-8.
std::string to_text(const Record& record) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(&record);
  std::string text(2 * sizeof(record), '\0');
  for (size_t i = 0; i < sizeof(record); ++i) {
    text[2 * i] = static_cast<char>(bytes[i] >> 4);
    text[2 * i + 1] = static_cast<char>(bytes[i] & 15);
  }
  return text;
}

Record from_text(const std::string& text) {
  Record record;
  auto* bytes = reinterpret_cast<unsigned char*>(&record);
  for (size_t i = 0; i < sizeof(record); ++i) bytes[i] = text[2 * i] << 4 | text[2 * i + 1];
  return record;
}

// Eager 16-bit norms happen to keep a widened copy of their input, so code may rely on one.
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

struct FusedNorm : torch::autograd::Function<FusedNorm> {
  // The tensors are repeated from `call` because autograd finds its inputs among the arguments.
  static variable_list forward(AutogradContext* context, const Tensor&, const MaybeTensor&,
                               const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
                               const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
                               const MaybeTensor&, const MaybeTensor&, const Call* call) {
    const Tensors& in = call->operands;
    ForwardResult result = fusednorm::forward(in, call->formula, call->dtypes, true);

    Record record{};
    record.formula = call->formula;
    record.in_place = call->in_place;
    for (int i = 0; i < kOperandCount; ++i) {
      record.dtypes[i] = in[i].defined() ? in[i].scalar_type() : at::ScalarType::Undefined;
    }
    context->saved_data["record"] = to_text(record);
    context->set_materialize_grads(false);

    const bool adds = result.summed.defined();
    const bool keeps_branch = in[kBranchScale].defined() && in[kBranchScale].requires_grad();
    context->save_for_backward({adds ? result.summed : in[kX], std::move(result.stats), in[kWeight],
                                in[kBias], keeps_branch ? in[kX] : Tensor(), in[kBranchScale],
                                in[kGateInput], in[kScale], in[kCos], in[kSin]});
    if (adds) return {std::move(result.out), std::move(result.summed)};
    return {std::move(result.out)};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const Record record = from_text(context->saved_data["record"].toStringRef());
    const Tensor& grad_out = grad_outputs[0];
    const Tensor grad_summed = grad_outputs.size() > 1 ? grad_outputs[1] : Tensor();
    variable_list result(kOperandCount + 1);
    if (!grad_out.defined() && !grad_summed.defined()) return result;

    GradientDtypes wanted;
    for (int i = 0, edge = 0; i < kOperandCount; ++i) {
      if (record.dtypes[i] != at::ScalarType::Undefined && context->needs_input_grad(edge++)) {
        wanted[i] = record.dtypes[i];
      }
    }
    const variable_list kept = saved_tensors(context);
    const Saved saved{kept[0], kept[1], kept[2], kept[3], kept[4],
                      kept[5], kept[6], kept[7], kept[8], kept[9]};
    const bool direct = grad_out.defined() && !wanted[kCos] && !wanted[kSin] &&
                        !at::GradMode::is_enabled() && in_plain_eager_mode() &&
                        is_plain(grad_out) && is_plain(grad_summed) &&
                        std::all_of(kept.begin(), kept.end(), is_plain);
    TORCH_CHECK(direct || backward_fallback(), "fusednorm: no backward fallback is registered");
    // A shift with a value for every element has the output's own gradient.
    const bool passes_shift = direct && !record.in_place &&
                              wanted[kShift] == grad_out.scalar_type() &&
                              saved.scale.sizes() == grad_out.sizes();
    if (passes_shift) wanted[kShift].reset();
    const ProfilerEvent event("fusednorm::norm_backward", direct);
    Tensors grads = direct ? fusednorm::backward(grad_out, grad_summed, saved, record.formula,
                                                 wanted, record.in_place)
                           : backward_fallback()(grad_out, grad_summed, saved, record.formula,
                                                 wanted, record.in_place);
    if (passes_shift) grads[kShift] = grad_out;
    std::move(grads.begin(), grads.end(), result.begin());
    return result;
  }
};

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

std::pair<Tensor, Tensor> apply(const Tensors& in, const Formula& formula,
                                const ForwardDtypes& dtypes, bool in_place) {
  const ProfilerEvent event("fusednorm::norm");
  const auto requires_grad = [](const Tensor& t) { return t.defined() && t.requires_grad(); };
  if (!at::GradMode::is_enabled() || std::none_of(in.begin(), in.end(), requires_grad)) {
    ForwardResult result = forward(in, formula, dtypes, false);
    return {std::move(result.out), std::move(result.summed)};
  }
  const auto maybe = [&](int i) { return in[i].defined() ? MaybeTensor(in[i]) : std::nullopt; };
  const Call call{in, formula, dtypes, in_place};
  variable_list outputs = FusedNorm::apply(in[kX], maybe(1), maybe(2), maybe(3), maybe(4), maybe(5),
                                           maybe(6), maybe(7), maybe(8), maybe(9), &call);
  return {std::move(outputs[0]), outputs.size() > 1 ? std::move(outputs[1]) : Tensor()};
}

void set_backward_fallback(BackwardFunction fallback) { backward_fallback() = std::move(fallback); }

}  // namespace fusednorm
