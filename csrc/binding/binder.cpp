// Implements binder.h: first the allocation of results, and then the binding of operands.
#include "binding/binder.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/strides.h>

#include "families/dispatch.h"

namespace fusednorm {
namespace {

using at::Tensor;

// Describes a tensor to the code that includes no torch header. `dim` is negative. The tensor may
// be a meta tensor, which has no data and serves only as a layout.
View view_of(const Tensor& tensor, int64_t dim, DType dtype) {
  const int rank = static_cast<int>(tensor.dim());
  return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())),
          dtype,
          rank,
          tensor.sizes().data(),
          tensor.strides().data(),
          rank + static_cast<int>(dim)};
}

View view_of(const Tensor& tensor, int64_t dim) {
  return view_of(tensor, dim, kernel_dtype(tensor.scalar_type()));
}

}  // namespace

bool is_supported(at::ScalarType dtype) {
  return dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kFloat;
}

c10::DeviceType kernel_device_type() {
  static const c10::DeviceType type = c10::Device(runtime::kDeviceType).type();
  return type;
}

DType kernel_dtype(at::ScalarType dtype) {
  TORCH_CHECK(is_supported(dtype),
              "fusednorm: the kernels take float16, bfloat16 and float32, not ", dtype);
  return dtype == at::kBFloat16 ? DType::kBFloat16
         : dtype == at::kHalf   ? DType::kFloat16
                                : DType::kFloat32;
}

Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype, const Tensor& x) {
  // In deterministic mode at::empty also fills the tensor, which the shortcut below would not do.
  if (!x.is_cuda() || at::globalContext().deterministicAlgorithms()) {
    return at::empty(sizes, x.options().dtype(dtype));
  }
  return at::detail::empty_generic(sizes, at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype,
                                   std::nullopt);
}

Tensor empty_output(const Tensor& x, int64_t dim, at::ScalarType dtype) {
  if (dim == -1) return allocate(x.sizes(), dtype, x);
  if (!x.is_non_overlapping_and_dense()) return at::empty_like(x, x.options().dtype(dtype));
  // This gives what at::empty_like would, without its two passes through the dispatcher.
  Tensor out = allocate(x.sizes(), dtype, x);
  out.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides());
  return out;
}

c10::SmallVector<int64_t, 6> stats_sizes(const Tensor& x, const Options& options) {
  if (options.groups) return {x.size(0), options.groups, 2};
  c10::SmallVector<int64_t, 6> sizes(x.sizes().begin(), x.sizes().end());
  sizes.erase(sizes.end() + options.dim);
  sizes.push_back(!options.normalises ? 0 : options.centre ? 2 : 1);
  return sizes;
}

Tensor empty_stats(const Tensor& out, const Options& options) {
  const auto sizes = stats_sizes(out, options);
  Tensor stats = allocate(sizes, at::kFloat, out);
  if (options.groups || out.is_contiguous()) return stats;
  const int64_t dim = out.dim() + options.dim;
  at::DimVector strides;
  for (int64_t d = 0; d < out.dim(); ++d) {
    const bool outside = out.stride(d) > out.stride(dim);
    if (d != dim) strides.push_back(out.stride(d) / (outside ? out.size(dim) : 1) * sizes.back());
  }
  strides.push_back(1);
  stats.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return stats;
}

// The output may be FP8, which is no `DType`. Any dtype gives the same order of rows.
Binder::Binder(const Tensor& output, int64_t dim, Copies copies)
    : output_(output),
      dim_(dim),
      copying_(copies),
      layout_(view_of(output, dim, DType::kFloat32)) {}

bool Binder::has_contiguous_rows() const {
  return output_.size(dim_) == 1 || output_.stride(dim_) == 1;
}

// Returns whether the tensor is transposed with respect to the output, so that a warp's loads would
// not coalesce.
bool Binder::runs_across_output(const Tensor& tensor) const {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t along_output = 0, least = INT64_MAX;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 1 || strides[d] == 0) continue;
    least = std::min(least, strides[d]);
    if (output_.strides()[d] == 1) along_output = strides[d];
  }
  return along_output > least;
}

void Binder::input(Operand& operand, const Tensor& tensor) {
  if (!tensor.defined()) return;
  const bool transposed = runs_across_output(tensor);
  const bool copy = copying_ == Copies::kAll ? tensor.strides() != output_.strides()
                                             : transposed && copying_ == Copies::kTransposed;
  if (copy) copies_.push_back(copy_into(at::empty_like(output_, tensor.options()), tensor));
  layout_.bind(operand, view_of(copy ? copies_.back() : tensor, dim_));
  operand.placement = transposed && !copy ? Placement::kTransposed : Placement::kFullSize;
}

void Binder::output(Operand& operand, const Tensor& tensor) {
  if (!tensor.defined()) return;
  layout_.bind(operand, view_of(tensor, dim_));
  operand.placement = Placement::kFullSize;
}

void Binder::trailing(Operand& operand, const Tensor& tensor, bool splits_cohorts) {
  if (!tensor.defined() || tensor.numel() == 0) return;
  const bool copy = copying_ == Copies::kAll && !tensor.is_contiguous();
  if (copy) copies_.push_back(tensor.contiguous());
  layout_.bind(operand, view_of(copy ? copies_.back() : tensor, -1), splits_cohorts);
  operand.placement = Placement::kShared;
}

// Binds RoPE's cos or sin, whose last dimension may be narrower than x's.
void Binder::table(Operand& operand, const Tensor& tensor) {
  if (copying_ != Copies::kAll) return trailing(operand, tensor);
  at::DimVector sizes(output_.sizes());
  sizes.back() = tensor.size(-1);
  copies_.push_back(tensor.expand(sizes).contiguous());
  layout_.bind(operand, view_of(copies_.back(), -1));
  operand.placement = Placement::kShared;
}

// Binds a table that is indexed by position. Its stage adds the distance between its rows.
void Binder::first_row(Operand& operand, const Tensor& table) {
  View view = view_of(table, -1);
  view.rank = 1, view.column_dim = 0, ++view.sizes, ++view.strides;
  layout_.bind(operand, view);
  operand.placement = Placement::kShared;
}

// An operand has no dtype for integers. So they are bound as words of four bytes, and the column
// stride says how wide they are.
void Binder::positions(Operand& operand, const Tensor& given) {
  if (copying_ == Copies::kAll) {
    at::DimVector sizes(output_.sizes());
    sizes.back() = 1;
    copies_.push_back(given.expand(sizes).contiguous());
  }
  const Tensor& tensor = copying_ == Copies::kAll ? copies_.back() : given;
  at::DimVector strides(tensor.strides());
  for (int64_t& stride : strides) stride *= tensor.element_size() / sizeof(float);
  View view = view_of(tensor, -1, DType::kFloat32);
  view.strides = strides.data();
  layout_.bind(operand, view);
  operand.column_stride = tensor.element_size();
}

// Binds a scale that may have just one value for each row.
void Binder::factor(Operand& operand, const Tensor& tensor, bool splits_cohorts) {
  trailing(operand, tensor, splits_cohorts);
  if (operand.column_stride == 0) operand.placement = Placement::kOnePerRow;
}

// Returns whether a scale or shift is to be read like x, with a value for each element. A
// per-sample one also has x's shape when each sample has one token. Forward must not take that as
// full-size if its dtype differs from x's: the call would need the kernels for mixed dtypes, and
// the token would get other bits than it does in a sequence.
bool Binder::is_full_size(const Tensor& tensor, const Call& call, bool is_forward) const {
  const bool may_be_one_token = is_forward && tensor.scalar_type() != call.in.x.scalar_type() &&
                                (tensor.dim() < 2 || tensor.size(-2) == 1);
  return tensor.sizes() == output_.sizes() && !may_be_one_token;
}

void Binder::operands(KernelParams& p, const Call& call, const Tensors* grads) {
  const bool is_forward = grads == nullptr;
  for (int id = 0; id < Id::kCount; ++id) {
    const Tensor& tensor = call.in[id];
    const Role role = kOperands[id].role;
    if (!tensor.defined()) continue;
    if (role == Role::kScalar || role == Role::kSeed) {
      p[id].data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
      if (role == Role::kSeed) layout_.keep_row_numbers(view_of(output_, dim_, DType::kFloat32));
    } else if (role == Role::kTable) {
      call.in.positions.defined() ? first_row(p[id], tensor) : table(p[id], tensor);
    } else if (role == Role::kIndex) {
      positions(p[id], tensor);
    } else if (role == Role::kFullSize ||
               (role != Role::kParameter && is_full_size(tensor, call, is_forward))) {
      input(p[id], tensor);
    } else if (role == Role::kFactor) {
      // A factor splits the cohorts only if its gradient is made of column sums.
      const bool has_sums =
          grads && (*grads)[id].defined() && (*grads)[id].size(-1) == output_.size(dim_);
      factor(p[id], tensor, has_sums);
    } else {
      trailing(p[id], tensor, /*splits_cohorts=*/!is_forward);
    }
  }
  p.options = call.options;
}

void Binder::gradients(BackwardBase& p, const Tensors& grads) {
  for (int id = 0; id < Id::kCount; ++id) {
    const bool is_shared_with_x = id != Id::x && grads[id].is_same(grads.x);
    if (!grads[id].defined() || is_shared_with_x) continue;
    if (p[kOperands[id].kept].is_full_size()) {
      output(p.grad[id], grads[id]);
    } else if (kOperands[id].role == Role::kFactor) {
      factor(p.grad[id], grads[id], /*splits_cohorts=*/false);
    } else {
      trailing(p.grad[id], grads[id]);
    }
  }
}

}  // namespace fusednorm
