#include "host/binder.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "host/runtime.h"

namespace fusednorm {
namespace {

using at::Tensor;

// A meta tensor has no data, and serves only as a layout.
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

bool rows_broadcast(const Tensor& tensor, const Tensor& x) {
  bool fits = tensor.dim() >= 1 && tensor.dim() <= x.dim();
  for (int64_t d = -2; fits && d >= -tensor.dim(); --d) {
    fits = tensor.size(d) == 1 || tensor.size(d) == x.size(d);
  }
  return fits;
}

void check_usable(const char* name, const Tensor& tensor, const Tensor& x) {
  TORCH_CHECK(tensor.device() == x.device(), "fusednorm: ", name, " is on ", tensor.device(),
              ", but the input is on ", x.device());
  TORCH_CHECK(is_supported(tensor.scalar_type()), "fusednorm: ", name, " has dtype ",
              tensor.scalar_type(), ", but the kernels take float16, bfloat16 and float32");
  // Sharded training frees a parameter's storage and keeps its shape.
  TORCH_CHECK(tensor.numel() == 0 || (tensor.has_storage() && tensor.storage().nbytes() > 0),
              "fusednorm: ", name, " has no storage");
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

Options kernel_options(const Formula& formula, const Tensor& cos) {
  return {
      static_cast<float>(formula.eps),
      // Adding minus zero changes no bit, so kernels that skip the addition agree with the rest.
      formula.weight_offset == 0 ? -0.f : static_cast<float>(formula.weight_offset),
      static_cast<float>(formula.scale_offset), formula.activation, formula.centre,
      formula.gate_first, formula.interleaved, cos.defined() ? static_cast<int>(cos.size(-1)) : 0};
}

void check_input(const Tensor& x, int64_t dim) {
  TORCH_CHECK(x.defined() && x.device().type() == kernel_device_type(),
              "fusednorm: the input must be a ", runtime::kDeviceType, " tensor");
  check_usable("the input", x, x);
  TORCH_CHECK(dim < 0 && dim >= -x.dim(), "fusednorm: dim is ", dim, ", but the input has shape ",
              x.sizes());
  if (x.numel() == 0) return;
  const int64_t width = x.size(dim);
  TORCH_CHECK(width <= kMaxWidth, "fusednorm: the width is ", width, ", but the limit is ",
              kMaxWidth);
  TORCH_CHECK(x.numel() / width <= kMaxRows, "fusednorm: there are ", x.numel() / width,
              " rows, but the limit is ", kMaxRows);
}

void check_full_size(const char* name, const Tensor& tensor, const Tensor& x) {
  if (!tensor.defined()) return;
  check_usable(name, tensor, x);
  TORCH_CHECK(tensor.sizes() == x.sizes(), "fusednorm: ", name, " has shape ", tensor.sizes(),
              ", but the input has shape ", x.sizes());
}

void check_broadcasts(const char* name, const Tensor& tensor, const Tensor& x, int64_t dim,
                      bool allow_one_column) {
  if (!tensor.defined()) return;
  check_usable(name, tensor, x);
  const bool fits = rows_broadcast(tensor, x) &&
                    (tensor.size(-1) == x.size(dim) || (allow_one_column && tensor.size(-1) == 1));
  TORCH_CHECK(fits, "fusednorm: ", name, " has shape ", tensor.sizes(),
              ", which does not broadcast over the rows of an input of shape ", x.sizes());
}

void check_rotation(const Tensor& cos, const Tensor& sin, const Tensor& x) {
  TORCH_CHECK(cos.defined() && sin.defined(), "fusednorm: a rotation needs both cos and sin");
  check_usable("cos", cos, x);
  check_usable("sin", sin, x);
  const int64_t width = cos.dim() ? cos.size(-1) : 0;
  TORCH_CHECK(rows_broadcast(cos, x) && rows_broadcast(sin, x) && sin.size(-1) == width &&
                  width > 0 && width % 2 == 0 && width <= x.size(-1),
              "fusednorm: cos and sin have shapes ", cos.sizes(), " and ", sin.sizes(),
              ", which cannot rotate an input of shape ", x.sizes());
}

void check_given_scale(const Tensor& scale, const Tensor& x) {
  if (!scale.defined()) return;
  check_usable("scale", scale, x);
  TORCH_CHECK(scale.numel() == 1 && scale.scalar_type() == at::kFloat,
              "fusednorm: scale must be one float32 element, not ", scale.scalar_type(),
              " of shape ", scale.sizes());
}

Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype, const Tensor& x) {
  // In deterministic mode at::empty also fills the tensor.
  if (!x.is_cuda() || at::globalContext().deterministicAlgorithms()) {
    return at::empty(sizes, x.options().dtype(dtype));
  }
  return at::detail::empty_generic(sizes, at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype,
                                   std::nullopt);
}

Tensor empty_output(const Tensor& x, int64_t dim, at::ScalarType dtype) {
  return dim == -1 ? allocate(x.sizes(), dtype, x) : at::empty_like(x, x.options().dtype(dtype));
}

c10::SmallVector<int64_t, 6> stats_sizes(const Tensor& x, const Formula& formula) {
  c10::SmallVector<int64_t, 6> sizes(x.sizes().begin(), x.sizes().end());
  sizes.erase(sizes.end() + formula.dim);
  sizes.push_back(formula.centre ? 2 : 1);
  return sizes;
}

Tensor empty_stats(const Tensor& out, const Formula& formula) {
  const auto sizes = stats_sizes(out, formula);
  Tensor stats = allocate(sizes, at::kFloat, out);
  if (out.is_contiguous()) return stats;
  const int64_t dim = out.dim() + formula.dim;
  at::DimVector strides;
  for (int64_t d = 0; d < out.dim(); ++d) {
    const bool outside = out.stride(d) > out.stride(dim);
    if (d != dim) strides.push_back(out.stride(d) / (outside ? out.size(dim) : 1) * sizes.back());
  }
  strides.push_back(1);
  stats.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return stats;
}

// The output's dtype, which may be FP8, has no bearing on the order of its rows.
Binder::Binder(const Tensor& output, int64_t dim, bool conform)
    : output_(output),
      dim_(dim),
      conform_(conform),
      layout_(view_of(output, dim, DType::kFloat32)) {}

bool Binder::has_contiguous_rows() const {
  return output_.size(dim_) == 1 || output_.stride(dim_) == 1;
}

// Whether the tensor is transposed with respect to the output, so that a warp's loads would not
// coalesce. A copy is then faster than reading it in place.
bool Binder::runs_across_output(const Tensor& tensor) const {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t along = 0, least = INT64_MAX;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 1 || strides[d] == 0) continue;
    least = std::min(least, strides[d]);
    if (output_.strides()[d] == 1) along = strides[d];
  }
  return along > least;
}

void Binder::input(Operand& operand, const Tensor& tensor) {
  if (!tensor.defined()) return;
  const bool copy = conform_ ? tensor.strides() != output_.strides() : runs_across_output(tensor);
  if (copy) copies_.push_back(at::empty_like(output_, tensor.options()).copy_(tensor));
  layout_.bind(operand, view_of(copy ? copies_.back() : tensor, dim_));
  operand.slot = 0;
}

void Binder::output(Operand& operand, const Tensor& tensor) {
  if (tensor.defined()) layout_.bind(operand, view_of(tensor, dim_));
}

void Binder::trailing(Operand& operand, const Tensor& tensor, bool splits_groups) {
  if (!tensor.defined()) return;
  const bool copy = conform_ && !tensor.is_contiguous();
  if (copy) copies_.push_back(tensor.contiguous());
  layout_.bind(operand, view_of(copy ? copies_.back() : tensor, -1), splits_groups);
}

void Binder::table(Operand& operand, const Tensor& tensor) {
  if (!tensor.defined() || !conform_) return trailing(operand, tensor);
  at::DimVector sizes(output_.sizes());
  sizes.back() = tensor.size(-1);
  copies_.push_back(tensor.expand(sizes).contiguous());
  layout_.bind(operand, view_of(copies_.back(), -1));
}

void Binder::either(Operand& operand, const Tensor& tensor, bool splits_groups) {
  if (tensor.defined() && tensor.sizes() == output_.sizes()) {
    input(operand, tensor);
  } else {
    trailing(operand, tensor, splits_groups);
  }
}

}  // namespace fusednorm
