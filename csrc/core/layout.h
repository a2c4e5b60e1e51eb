// From tensors' sizes and strides to the row addresses that the kernels use.
#pragma once

#include "core/params.h"

namespace fusednorm {

// A tensor's metadata. Strides are in elements; every dimension but `column_dim` indexes rows.
struct View {
  char* data;
  DType dtype;
  int rank;
  const int64_t* sizes;
  const int64_t* strides;
  int column_dim;
};

// Merges the row dimensions of a call's operands, jointly, into at most kRowDims.
class RowLayout {
 public:
  // Rows are visited in the order in which they lie in `output`, which must not be empty.
  explicit RowLayout(const View& output);

  // `view` must broadcast against the output. With `splits_cohorts`, rows that differ along a
  // dimension in which it varies fall into different cohorts. `operand` must outlive collapse().
  void bind(Operand& operand, const View& view, bool splits_cohorts = false);

  // Makes collapse() work out `Shape::number_strides`. Only the view's sizes are looked at.
  void keep_row_numbers(const View& output);

  // Sets the operands' row strides and `shape`, or returns false if too many dimensions remain.
  bool collapse(Shape& shape);

  // After collapse(): each run of this many rows is one cohort.
  uint32_t cohort_rows() const { return cohort_rows_; }

 private:
  static constexpr int kMaxDims = 31;  // Dimensions of size one are dropped, and rows are limited.
  static constexpr int kMaxOperands = 2 * Id::kCount + 4;  // With gradients, as in backward.

  struct Dim {
    int64_t size;
    int from_end;  // Position among the row dimensions, counted from the last.
    bool splits_cohorts;
    int64_t strides[kMaxOperands];
  };

  bool merges(const Dim& outer, const Dim& inner) const;

  Dim dims_[kMaxDims];
  int rank_ = 0;
  Operand* operands_[kMaxOperands];
  int operand_count_ = 0;
  Operand numbers_;  // Its strides count rows.
  int64_t width_;
  uint32_t cohort_rows_ = 1;
};

}  // namespace fusednorm
