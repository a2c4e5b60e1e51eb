// Allocates tensors, and turns tensors into the kernels' operands, which are pointers and strides.
// Forward and backward both use it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "binding/ops.h"
#include "core/layout.h"

namespace fusednorm {

bool is_supported(at::ScalarType dtype);
c10::DeviceType kernel_device_type();
DType kernel_dtype(at::ScalarType dtype);

// Works like at::empty on x's device, without the dispatcher's cost. That device must be current.
at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype, const at::Tensor& x);
// Allocates a tensor of x's shape. It is contiguous if `dim` is -1, and otherwise has x's layout.
at::Tensor empty_output(const at::Tensor& x, int64_t dim, at::ScalarType dtype);
// Allocates the statistics with their rows in the same order in memory as those of `out`. So they
// never stop dimensions from merging, and a call has the same plan and bits with and without them.
at::Tensor empty_stats(const at::Tensor& out, const Options& options);
c10::SmallVector<int64_t, 6> stats_sizes(const at::Tensor& x, const Options& options);

// Works like target.copy_(source), for tensors of one shape and dtype on the current device.
at::Tensor copy_into(const at::Tensor& target, const at::Tensor& source);

// This says which inputs are first copied to the output's layout.
enum class Copies {
  kNone,
  kTransposed,  // Those are copied whose innermost dimension is not the output's.
  kAll,  // All that differ are copied. This is the last resort, when dimensions will not merge.
};

// Fills in the operands of one launch. It owns the copies that it makes, so it must live until the
// kernel has been launched.
class Binder {
 public:
  // The kernels will visit the rows in the order in which they lie in `output`.
  Binder(const at::Tensor& output, int64_t dim, Copies copies);

  // These bind a tensor that has x's shape. Like `trailing`, they ignore an undefined one.
  void input(Operand& operand, const at::Tensor& tensor);
  void output(Operand& operand, const at::Tensor& tensor);
  // Binds a tensor whose columns are its last dimension, whichever dimension of x is normalised, as
  // statistics, parameters and their gradients are. A cohort is a run of rows that backward sums
  // together. With `splits_cohorts`, rows that see different values of the tensor are kept apart.
  void trailing(Operand& operand, const at::Tensor& tensor, bool splits_cohorts = false);
  // Binds every operand of a call by its role. `grads` has backward's gradients, and is null in
  // forward.
  void operands(KernelParams& p, const Call& call, const Tensors* grads);
  // Binds every gradient that is wanted. This must be called after `operands`.
  void gradients(BackwardBase& p, const Tensors& grads);

  RowLayout& layout() { return layout_; }
  bool has_contiguous_rows() const;
  bool copied() const { return !copies_.empty(); }

 private:
  void factor(Operand& operand, const at::Tensor& tensor, bool splits_cohorts);
  bool is_full_size(const at::Tensor& tensor, const Call& call, bool is_forward) const;
  void table(Operand& operand, const at::Tensor& tensor);
  void first_row(Operand& operand, const at::Tensor& table);
  void positions(Operand& operand, const at::Tensor& tensor);
  bool runs_across_output(const at::Tensor& tensor) const;

  const at::Tensor& output_;
  int64_t dim_;
  Copies copying_;
  RowLayout layout_;
  c10::SmallVector<at::Tensor, 4> copies_;
};

}  // namespace fusednorm
