// Checks tensors and binds them to kernel operands. Shared by forward and backward.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "host/layout.h"
#include "host/ops.h"

namespace fusednorm {

DType kernel_dtype(at::ScalarType dtype);
Options kernel_options(const Formula& formula, const at::Tensor& cos);

// These throw, naming the argument. Absent tensors pass.
void check_input(const at::Tensor& x, int64_t dim);
void check_full_size(const char* name, const at::Tensor& tensor, const at::Tensor& x);
void check_broadcasts(const char* name, const at::Tensor& tensor, const at::Tensor& x, int64_t dim,
                      bool allow_one_column = false);
void check_rotation(const at::Tensor& cos, const at::Tensor& sin, const at::Tensor& x);
void check_given_scale(const at::Tensor& scale, const at::Tensor& x);

// As at::empty on x's device, which must be the current one, but without the dispatcher's cost.
at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype, const at::Tensor& x);
// Contiguous when `dim` is -1, else in x's memory format.
at::Tensor empty_output(const at::Tensor& x, int64_t dim, at::ScalarType dtype);
// Its rows lie in the order of `out`'s, so keeping statistics changes neither the plan nor a bit.
at::Tensor empty_stats(const at::Tensor& out, const Formula& formula);
c10::SmallVector<int64_t, 6> stats_sizes(const at::Tensor& x, const Formula& formula);

class Binder {
 public:
  // `output` sets the order of the rows. With `conform`, every full-size input whose strides differ
  // from its own is copied: the last resort, when row dimensions will not merge.
  Binder(const at::Tensor& output, int64_t dim, bool conform);

  void input(Operand& operand, const at::Tensor& tensor);
  void output(Operand& operand, const at::Tensor& tensor);
  // Statistics, parameters and their gradients: tensors whose columns are their last dimension.
  void trailing(Operand& operand, const at::Tensor& tensor, bool splits_groups = false);
  // An input that is either full-size or broadcast.
  void either(Operand& operand, const at::Tensor& tensor, bool splits_groups = false);
  // cos or sin, which may broadcast in any pattern.
  void table(Operand& operand, const at::Tensor& tensor);

  RowLayout& layout() { return layout_; }
  bool has_contiguous_rows() const;
  bool copied() const { return !copies_.empty(); }

 private:
  bool runs_across_output(const at::Tensor& tensor) const;

  const at::Tensor& output_;
  int64_t dim_;
  bool conform_;
  RowLayout layout_;
  c10::SmallVector<at::Tensor, 4> copies_;
};

}  // namespace fusednorm
