// Allocates tensors and binds them to kernel operands. Shared by forward and backward.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "binding/ops.h"
#include "core/layout.h"

namespace fusednorm {

bool is_supported(at::ScalarType dtype);
c10::DeviceType kernel_device_type();
DType kernel_dtype(at::ScalarType dtype);

// As at::empty on x's device, which must be the current one, but without the dispatcher's cost.
at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype, const at::Tensor& x);
// Contiguous when `dim` is -1, else in x's memory format.
at::Tensor empty_output(const at::Tensor& x, int64_t dim, at::ScalarType dtype);
// Its rows lie in the order of `out`'s, so keeping statistics changes neither the plan nor a bit.
at::Tensor empty_stats(const at::Tensor& out, const Options& options);
c10::SmallVector<int64_t, 6> stats_sizes(const at::Tensor& x, const Options& options);

// As target.copy_(source), for tensors of one shape and dtype on the current device.
at::Tensor copy_into(const at::Tensor& target, const at::Tensor& source);

// Which full-size inputs are copied to the output's layout. All that differ from it is the last
// resort, when row dimensions will not merge.
enum class Copies { kNone, kTransposed, kAll };

class Binder {
 public:
  // `output` sets the order of the rows.
  Binder(const at::Tensor& output, int64_t dim, Copies copies);

  void input(Operand& operand, const at::Tensor& tensor);
  void output(Operand& operand, const at::Tensor& tensor);
  // Statistics, parameters and their gradients: tensors whose columns are their last dimension.
  void trailing(Operand& operand, const at::Tensor& tensor, bool splits_cohorts = false);
  // Every operand of a call, by its role. In backward, `grads` says which are to get a gradient.
  void operands(KernelParams& p, const Call& call, const Tensors* grads);
  // Every gradient that is wanted. This must follow `operands`.
  void gradients(BackwardBase& p, const Tensors& grads);

  RowLayout& layout() { return layout_; }
  bool has_contiguous_rows() const;
  bool copied() const { return !copies_.empty(); }

 private:
  void factor(Operand& operand, const at::Tensor& tensor, bool splits_cohorts);
  bool is_full_size(const at::Tensor& tensor, const Call& call, bool is_forward) const;
  void table(Operand& operand, const at::Tensor& tensor);
  bool runs_across_output(const at::Tensor& tensor) const;

  const at::Tensor& output_;
  int64_t dim_;
  Copies copying_;
  RowLayout layout_;
  c10::SmallVector<at::Tensor, 4> copies_;
};

}  // namespace fusednorm
