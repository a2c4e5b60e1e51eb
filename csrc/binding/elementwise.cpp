// Decides whether the elementwise kernels can serve a call, and launches them.
#include "binding/elementwise.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>

#include "binding/binder.h"
#include "families/dispatch.h"

namespace fusednorm {
namespace {

const char* address_of(const at::Tensor& tensor) {
  return static_cast<const char*>(tensor.const_data_ptr());
}

// Returns whether the tensor can be read as a run of aligned vectors, beside those of `like`.
bool is_run_of_vectors(const at::Tensor& tensor, const at::Tensor& like) {
  return tensor.is_non_overlapping_and_dense() && tensor.dtype() == like.dtype() &&
         tensor.device() == like.device() && tensor.numel() > 0 && tensor.numel() <= kMaxRows &&
         reinterpret_cast<uintptr_t>(address_of(tensor)) % kVectorBytes == 0;
}

// Returns whether equal indices lie at equal offsets. The stride of a size of 1 plays no part.
bool lies_as(const at::Tensor& tensor, const at::Tensor& like) {
  if (tensor.sizes() != like.sizes()) return false;
  for (int64_t dim = 0; dim < like.dim(); ++dim) {
    if (like.size(dim) > 1 && tensor.stride(dim) != like.stride(dim)) return false;
  }
  return is_run_of_vectors(tensor, like);
}

}  // namespace

at::Tensor sum_widely(c10::ArrayRef<at::Tensor> terms) {
  const at::Tensor& first = terms.at(0);
  constexpr int kSize = vector_size(kMixed);
  if (terms.size() > kMostTerms || first.element_size() != 2 || first.numel() % kSize) return {};
  WideSumParams p{};
  for (const at::Tensor& term : terms) {
    if (!lies_as(term, first)) return {};
    p.terms[p.count++] = address_of(term);
  }
  const c10::DeviceGuard guard(first.device());
  at::Tensor out = at::empty_like(first, at::kFloat);
  p.dtype = kernel_dtype(first.scalar_type());
  p.out = static_cast<char*>(out.data_ptr());
  p.vectors = static_cast<uint32_t>(out.numel() / kSize);
  launch_wide_sum(p, out.get_device());
  return out;
}

at::Tensor finish_convolution(const at::Tensor& x, const at::Tensor& bias,
                              const at::Tensor& residual, GatingHalf gating,
                              const Options& options) {
  const int halves = gating == GatingHalf::kNone ? 1 : 2;
  if (x.dim() < 3 || !is_run_of_vectors(x, x) || !is_run_of_vectors(bias, x) ||
      bias.numel() != x.size(1) || x.size(1) % halves ||
      (residual.defined() && (halves > 1 || !lies_as(residual, x)))) {
    return {};
  }
  const Format format = kernel_dtype(x.scalar_type());
  const int64_t size = vector_size(format), channels = x.size(1) / halves, step = x.stride(1);
  // Each vector must lie within one channel, or else within one position.
  if (channels < 2 || (step == 1 ? channels : step) % size) return {};

  const c10::DeviceGuard guard(x.device());
  // A half keeps the order of x's dimensions, and so does a tensor that is made like it.
  at::Tensor out = at::empty_like(halves > 1 ? x.narrow(1, 0, channels) : x);
  EpilogueParams p{address_of(x), address_of(bias)};
  p.residual = residual.defined() ? address_of(residual) : nullptr;
  p.out = static_cast<char*>(out.data_ptr());
  p.vectors = static_cast<uint32_t>(out.numel() / size);
  p.span = Divisor(static_cast<uint32_t>(channels * step / size));
  p.has_channels_last = step == 1;
  if (!p.has_channels_last) p.channel = Divisor(static_cast<uint32_t>(step / size));
  p.gating = gating;
  p.options = options;
  launch_epilogue(p, format, out.get_device());
  return out;
}

}  // namespace fusednorm
