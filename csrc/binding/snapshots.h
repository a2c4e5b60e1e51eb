// Copies the small operands of a call that may be repeated. A snapshot has its original's strides
// and alignment, so that the repetition has the same plan.
#pragma once

#include <ATen/ops/cat.h>
#include <c10/core/DeviceGuard.h>

#include "binding/binder.h"
#include "binding/holders.h"

namespace fusednorm::recompute {

// This is in bytes. An operand's address may choose the kernel, but only modulo this.
constexpr size_t kAlignment = 16;

inline size_t misalignment_of(const Tensor& tensor) {
  return reinterpret_cast<size_t>(tensor.const_data_ptr()) % kAlignment;
}

// Counts the elements of memory from the tensor's first to its last.
inline int64_t span_of(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.numel();
  int64_t span = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    span += (tensor.size(dim) - 1) * tensor.stride(dim);
  return span;
}

inline Tensor memory_of(const Tensor& tensor) {
  return laid_out(tensor, span_of(tensor), {1}, tensor.storage_offset());
}

inline Tensor snapshot_of(const Tensor& tensor) {
  const int64_t lead = misalignment_of(tensor) / tensor.itemsize(), span = span_of(tensor);
  const c10::DeviceGuard guard(tensor.device());
  const Tensor copy = allocate({lead + span}, tensor.scalar_type(), tensor);
  copy.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(span), {1}, lead);
  copy.copy_(memory_of(tensor));
  copy.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), lead);
  return copy;
}

// Those that can lie end to end, as a weight and a bias usually can, are copied in one launch.
inline void replace_by_snapshots(Tensors& tensors) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  c10::SmallVector<Tensor*, 4> together;
  for (int id = 0; id < Id::kCount; ++id) {
    Tensor& tensor = tensors[id];
    if (!tensor.defined()) continue;
    const Tensor& first = together.empty() ? tensor : *together[0];
    const bool fits = !misalignment_of(tensor) && tensor.dtype() == first.dtype() &&
                      tensor.device() == first.device() &&
                      span_of(tensor) * tensor.itemsize() % kAlignment == 0;
    fits ? together.push_back(&tensor) : void(tensor = snapshot_of(tensor));
  }
  if (together.size() == 1) *together[0] = snapshot_of(*together[0]);
  if (together.size() <= 1) return;
  c10::SmallVector<Tensor, 4> parts;
  for (const Tensor* tensor : together) parts.push_back(memory_of(*tensor));
  const Tensor all = at::cat(at::TensorList(parts));
  int64_t offset = 0;
  for (Tensor* tensor : together) {
    *tensor = laid_out(all, tensor->sizes(), tensor->strides(), offset);
    offset += span_of(*tensor);
  }
}

}  // namespace fusednorm::recompute
