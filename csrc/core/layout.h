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

  // `view` must broadcast against the output. With `splits_groups`, rows that differ along a
  // dimension in which it varies fall into different groups. `operand` must outlive collapse().
  void bind(Operand& operand, const View& view, bool splits_groups = false);

  // Sets the operands' row strides and `shape`, or returns false if too many dimensions remain.
  bool collapse(Shape& shape);

  // After collapse(): each run of this many rows is one group.
  uint32_t group_rows() const { return group_rows_; }

 private:
  static constexpr int kMaxDims = 31;  // Dimensions of size one are dropped, and rows are limited.
  static constexpr int kMaxOperands = 2 * Id::kCount + 4;  // With gradients, as in backward.

  struct Dim {
    int64_t size;
    int from_end;  // Position among the row dimensions, counted from the last.
    bool splits_groups;
    int64_t strides[kMaxOperands];
  };

  bool merges(const Dim& outer, const Dim& inner) const;

  Dim dims_[kMaxDims];
  int rank_ = 0;
  Operand* operands_[kMaxOperands];
  int operand_count_ = 0;
  int64_t width_;
  uint32_t group_rows_ = 1;
};

}  // namespace fusednorm
