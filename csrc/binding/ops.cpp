// Runs the operation forward and backward: it allocates the results, binds every tensor to the
// kernels' parameters, asks the planner for a plan, and launches that.
#include "binding/ops.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>

#include "binding/binder.h"
#include "families/dispatch.h"

namespace fusednorm {
namespace {

using at::Tensor;

// Calls `attempt(out, copies)` until it returns true, which means that the kernels could address
// every operand. The first attempt copies nothing, and later ones copy more and more inputs to the
// layout of `out`. The last replaces `out` by a stand-in with contiguous rows, which is copied back
// if `is_written`.
template <class Attempt>
void with_addressable_rows(const Tensor& out, int64_t dim, bool is_written, Attempt attempt) {
  for (const Copies copies : {Copies::kNone, Copies::kTransposed, Copies::kAll}) {
    if (attempt(out, copies)) return;
  }
  const Tensor stand_in = at::empty(out.movedim(dim, -1).sizes(), out.options()).movedim(-1, dim);
  TORCH_CHECK(attempt(stand_in, Copies::kAll),
              "fusednorm: the operands broadcast in too many patterns");
  if (is_written) out.copy_(stand_in);
}

// Tells the kernels where an FP8 output goes. Unless the call has a static scale, this also
// allocates the scales, as `outputs.stats`. A span is a run of columns that share one scale.
Fp8Output fp8_output(const Call& call, Outputs& outputs) {
  const Tensor& x = call.in.x;
  const int span = call.options.fp8_group;
  Fp8Output q{static_cast<char*>(outputs.out.mutable_data_ptr())};
  q.e5m2 = outputs.out.scalar_type() == at::kFloat8_e5m2;
  if (call.in.fp8_scale.defined()) return q;

  at::DimVector sizes(x.sizes());
  const int64_t spans = sizes.back() = span ? sizes.back() / span : 1;
  if (const int multiple = call.options.fp8_column_multiple) {
    const int64_t rows = c10::multiply_integers(sizes.begin(), sizes.end() - 1);
    const int64_t padded = ceil_div(rows, multiple) * multiple;
    sizes.back() = 1;
    at::DimVector strides = c10::contiguous_strides(sizes);
    sizes.back() = spans, strides.back() = padded;
    outputs.stats = allocate({spans * padded}, at::kFloat, x);
    outputs.stats.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    q.row_stride = 1, q.span_stride = padded;
  } else {
    outputs.stats = allocate(sizes, at::kFloat, x);
    q.row_stride = spans, q.span_stride = 1;
  }
  if (x.numel() == 0) outputs.stats.fill_(kLeastScale);
  q.scales = outputs.stats.mutable_data_ptr<float>();
  return q;
}

// Finds the memory for each gradient that is wanted.
Tensors empty_gradients(const Backward& b, bool in_place) {
  const Tensor &x = b.call.in.x, &grad_out = b.grad_out;
  const int dim = b.call.options.dim;
  Tensors grads;
  if (b.wanted.x) {
    // A rotation cannot overwrite grad_out, because its threads read each other's columns.
    const bool reuse =
        in_place && !b.call.options.groups && !b.call.in.cos.defined() &&
        grad_out.scalar_type() == b.wanted.x &&
        (dim == -1 ? grad_out.is_contiguous()
                   : grad_out.is_non_overlapping_and_dense() && grad_out.strides() == x.strides());
    if (reuse) grad_out.mutable_data_ptr();  // This gives a copy-on-write tensor its own memory.
    grads.x = reuse ? grad_out : empty_output(x, dim, *b.wanted.x);
  }
  // x and the residual have the same gradient, unless some stage acts on x before the add.
  if (b.wanted.residual == b.wanted.x && !b.call.scales_branch() &&
      b.call.has_only({Id::x, Id::weight, Id::bias, Id::scale})) {
    grads.residual = grads.x;
  }
  for (int id = 0; id < Id::kCount; ++id) {
    if (!b.wanted[id] || grads[id].defined()) continue;
    grads[id] = allocate(b.call.in[kOperands[id].kept].sizes(), *b.wanted[id], x);
  }
  return grads;
}

// Allocates the outputs that were not given, and returns where an FP8 one goes.
Fp8Output complete_outputs(const Call& call, const Outline& outline, bool keep_stats,
                           Outputs& outputs) {
  const Tensor& x = call.in.x;
  const Options& options = call.options;
  if (!outputs.out.defined())
    outputs.out = empty_output(x, options.dim, scalar_type(options.out_dtype));
  if (call.in.residual.defined() && !outputs.summed.defined()) {
    outputs.summed = empty_output(x, options.dim, scalar_type(options.summed_dtype));
  }
  if (outline.has_fp8_output) return fp8_output(call, outputs);
  if (keep_stats || options.groups) outputs.stats = empty_stats(outputs.out, options);
  return {};
}

// These two fill in `planned`, or return false if the kernels cannot address the operands as they
// are laid out.

bool plan(Planned<ForwardParams>& planned, Binder& binder, const Call& call, const Outline& outline,
          const Outputs& outputs) {
  ForwardParams& p = planned.params;
  binder.operands(p, call, /*grads=*/nullptr);
  if (!outline.has_fp8_output) {
    binder.output(p.out, outputs.out);
    binder.trailing(p.stats, outputs.stats);
  }
  binder.output(p.stages.add.summed, outputs.summed);
  if (!binder.layout().collapse(p.shape)) return false;
  // Only the row kernels add or rotate, and they can write outputs of any layout.
  const bool by_rows = binder.has_contiguous_rows() || outline.has.residual || outline.has.cos;
  const auto found =
      plan_forward(outline, p, by_rows, call.follows_add, device_facts(call.in.x.get_device()));
  if (found) planned.plan = *found;
  return found.has_value();
}

bool plan(Planned<BackwardParams>& planned, Binder& binder, const Backward& b,
          const Outline& outline, const Tensors& grads) {
  BackwardParams& p = planned.params;
  binder.operands(p, b.call, &grads);
  binder.input(p.grad_out, b.grad_out);
  binder.input(p.stages.add.grad_summed, b.grad_summed);
  if (b.wanted.branch_scale) binder.input(p.stages.add.branch, b.branch);
  binder.trailing(p.stats, b.stats);
  binder.gradients(p, grads);
  if (!binder.layout().collapse(p.shape)) return false;
  const auto found =
      plan_backward(outline, p, binder.layout().cohort_rows(), binder.has_contiguous_rows(),
                    device_facts(b.call.in.x.get_device()));
  if (found) planned.plan = *found;
  return found.has_value();
}

// Returns all that decides the order in which a forward call adds up a row, or nothing if the
// kernels cannot address the operands as they are laid out.
std::optional<std::array<int, 5>> order_of_sums(const Call& call, const Outputs& outputs) {
  Outline outline = check_forward(call, outputs);
  // This rules out the short kernels, which have the usual one's bits but not always its tile.
  outline.rows_beside = kMaxRows;
  Planned<ForwardParams> planned;
  Binder binder(outputs.out, call.options.dim, Copies::kNone);
  if (!plan(planned, binder, call, outline, outputs)) return {};
  const Kernel& kernel = planned.plan.kernel;
  const Tile& tile = planned.plan.tile;
  const int access = kernel.traits().access & (kUnaligned | kStreaming);
  return {{static_cast<int>(kernel.format), access, tile.vectors, tile.threads, tile.cluster}};
}

// A rotation reads other threads' columns of x. Unless a row lies aligned in one warp, it reads
// them from global memory, where their results may already be.
bool would_overwrite_partners(const Planned<ForwardParams>& planned) {
  const auto& [p, plan] = planned;
  const bool stays_on_chip =
      plan.tile.threads <= kWarpSize && !(plan.kernel.traits().access & kUnaligned);
  return p.cos && p.out.data == p.x.data && !stays_on_chip;
}

// The kernels read a row's two statistics in one access, so those must be adjacent and aligned.
bool has_readable_stats(const Backward& b) {
  return b.stats.is_non_overlapping_and_dense() && b.stats.stride(-1) == 1 &&
         b.stats.storage_offset() % 2 == 0;
}

// Calls `launch(scratch)`, with that many floats of scratch memory.
template <class Launch>
void with_scratch(int64_t floats, const Tensor& x, Launch launch) {
  const Tensor scratch = floats ? allocate({floats}, at::kFloat, x) : Tensor();
  launch(floats ? scratch.mutable_data_ptr<float>() : nullptr);
}

bool may_pair(const Call& first, const Call& second) {
  const auto rotates_rows = [](const Call& c) { return c.in.cos.defined() && c.in.x.numel() > 0; };
  return rotates_rows(first) && rotates_rows(second) && first.in.x.device() == second.in.x.device();
}

}  // namespace

bool Call::has_only(std::initializer_list<int> ids) const {
  for (int id = 0; id < Id::kCount; ++id) {
    if (in[id].defined() && std::find(ids.begin(), ids.end(), id) == ids.end()) return false;
  }
  return true;
}

Outputs forward(const Call& call, bool keep_stats, std::string* explanation, Outputs outputs) {
  const Outline outline = check_forward(call, outputs);
  const Tensor& x = call.in.x;
  const Options& options = call.options;
  const c10::DeviceGuard guard(x.device());
  const Fp8Output fp8 = complete_outputs(call, outline, keep_stats, outputs);
  if (x.numel() == 0) {
    if (keep_stats && !outline.has_fp8_output) outputs.stats.zero_();
    return outputs;
  }
  if (options.groups) {
    run_groups(call, outputs.stats, /*grad_out=*/{}, outputs.out, /*grads=*/{}, explanation);
    return outputs;
  }

  const auto attempt = [&](const Tensor& out, Copies copies) {
    Planned<ForwardParams> planned;
    planned.params.stages.quantise.output = fp8;
    Binder binder(out, options.dim, copies);
    if (!plan(planned, binder, call, outline, {out, outputs.stats, outputs.summed})) return false;
    if (explanation) {
      *explanation =
          describe(planned.plan) + (binder.copied() ? ", after a copy of the input" : "");
    } else if (would_overwrite_partners(planned)) {
      out.copy_(forward(call, /*keep_stats=*/false).out);
    } else {
      launch_forward(planned, x.get_device());
    }
    return true;
  };
  with_addressable_rows(outputs.out, options.dim, /*is_written=*/true, attempt);
  return outputs;
}

Call from_the_sum(Call call, const Tensor& summed) {
  if (!summed.defined()) return call;
  call.in.x = summed;
  call.in.residual = call.in.branch_scale = call.in.seed = Tensor();
  call.options.branch_gain = 1;
  call.options.dropout_p = 0;
  call.follows_add = true;
  return call;
}

bool can_repeat_from_sum(const Call& call, const Outputs& outputs) {
  if (call.options.exact_sum || call.in.x.numel() == 0) return false;
  const Call rest = from_the_sum(call, outputs.summed);
  const c10::DeviceGuard guard(call.in.x.device());
  const auto order = order_of_sums(call, outputs);
  return order && order == order_of_sums(rest, {outputs.out});
}

Tensors backward(const Backward& given, bool in_place) {
  const Outline outline = check_backward(given);
  const Tensor& x = given.call.in.x;
  const int dim = given.call.options.dim;
  const c10::DeviceGuard guard(x.device());
  Tensors grads = empty_gradients(given, in_place), targets = grads;
  if (x.numel() == 0) {
    for (int id = 0; id < Id::kCount; ++id) {
      if (grads[id].defined()) grads[id].zero_();
    }
    return grads;
  }

  Backward b = given;
  if (!has_readable_stats(b)) b.stats = b.stats.clone(at::MemoryFormat::Contiguous);
  if (b.call.options.groups) {
    run_groups(b.call, b.stats.contiguous(), b.grad_out, grads.x, grads, /*explanation=*/nullptr);
    return grads;
  }
  // A branch_scale with one column needs a sum over both rows and columns, and the kernels sum over
  // only one of them. So they leave a value for each column or for each row, whichever takes less
  // memory, and torch adds those up afterwards.
  Tensor& branch_scale = b.call.in.branch_scale;
  const int64_t width = x.size(-1);
  const bool sums_twice = b.wanted.branch_scale && branch_scale.size(-1) != width;
  if (sums_twice) {
    constexpr int kFloatsPerColumn = 4;  // Each value also has up to three partial sums.
    const bool by_column = kFloatsPerColumn * branch_scale.numel() * width <= x.numel() / width;
    at::DimVector sizes(by_column ? branch_scale.sizes() : x.sizes());
    sizes.back() = by_column ? width : 1;
    if (by_column) branch_scale = branch_scale.expand(sizes);
    targets.branch_scale = allocate(sizes, at::kFloat, x);
  }

  // x's gradient sets the order of the rows. If it is not wanted, a meta tensor gives its layout.
  const Tensor order =
      b.wanted.x
          ? grads.x
          : empty_output(at::empty_strided(x.sizes(), x.strides(), x.options().device(at::kMeta)),
                         dim, x.scalar_type());
  with_addressable_rows(order, dim, b.wanted.x.has_value(), [&](const Tensor& out, Copies copies) {
    Planned<BackwardParams> planned;
    Binder binder(out, dim, copies);
    if (b.wanted.x && !out.is_same(order)) targets.x = out;
    if (!plan(planned, binder, b, outline, targets)) return false;
    with_scratch(scratch_floats(planned.params, planned.plan), x,
                 [&](float* scratch) { launch_backward(planned, scratch, x.get_device()); });
    return true;
  });
  if (sums_twice)
    grads.branch_scale.copy_(targets.branch_scale.sum_to_size(grads.branch_scale.sizes()));
  if (grads.x.is_same(b.grad_out) && !b.grad_out.is_inference()) {
    b.grad_out.unsafeGetTensorImpl()->bump_version();
  }
  return grads;
}

Both<Outputs> forward(const Both<Call>& calls, bool keep_stats, Both<Outputs> outputs) {
  Both<Outline> outlines{check_forward(calls[0], outputs[0]), check_forward(calls[1], outputs[1])};
  const c10::DeviceGuard guard(calls[0].in.x.device());
  Both<Planned<ForwardParams>> planned;
  const auto is_ready = [&](int i) {
    const Tensor& other = calls[1 - i].in.x;
    outlines[i].rows_beside = other.numel() / other.size(-1);
    complete_outputs(calls[i], outlines[i], keep_stats, outputs[i]);
    Binder binder(outputs[i].out, /*dim=*/-1, Copies::kNone);
    return plan(planned[i], binder, calls[i], outlines[i], outputs[i]) &&
           !would_overwrite_partners(planned[i]);
  };
  if (may_pair(calls[0], calls[1]) && is_ready(0) && is_ready(1) &&
      can_share_launch(planned[0].plan, planned[1].plan)) {
    launch_forward(planned[0], planned[1], calls[0].in.x.get_device());
    return outputs;
  }
  for (const int i : {0, 1})
    outputs[i] = forward(calls[i], keep_stats, /*explanation=*/nullptr, outputs[i]);
  return outputs;
}

Both<Tensors> backward(const Both<Backward>& backwards) {
  const Both<Outline> outlines{check_backward(backwards[0]), check_backward(backwards[1])};
  const Tensor& x = backwards[0].call.in.x;
  const c10::DeviceGuard guard(x.device());
  Both<Tensors> grads;
  Both<Planned<BackwardParams>> planned;
  const auto is_ready = [&](int i) {
    const Backward& b = backwards[i];
    if (!b.wanted.x || !has_readable_stats(b)) return false;
    grads[i] = empty_gradients(b, /*in_place=*/false);
    Binder binder(grads[i].x, /*dim=*/-1, Copies::kNone);
    return plan(planned[i], binder, b, outlines[i], grads[i]);
  };
  if (may_pair(backwards[0].call, backwards[1].call) && is_ready(0) && is_ready(1) &&
      can_share_launch(planned[0].plan, planned[1].plan)) {
    int64_t floats = 0;
    for (const auto& each : planned) floats += scratch_floats(each.params, each.plan);
    with_scratch(floats, x, [&](float* scratch) {
      launch_backward(planned[0], planned[1], scratch, x.get_device());
    });
    return grads;
  }
  grads = {};
  return {backward(backwards[0], /*in_place=*/false), backward(backwards[1], /*in_place=*/false)};
}

}  // namespace fusednorm
