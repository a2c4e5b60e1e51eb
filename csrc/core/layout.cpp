// Sorts a call's row dimensions by the output's strides, and merges neighbours where every
// operand's strides allow it.
#include "core/layout.h"

#include <algorithm>

namespace fusednorm {
namespace {

// The view's dimension at a position among its row dimensions; negative if it has too few.
int row_dim(const View& view, int from_end) {
  const int dim = view.rank - 2 - from_end;
  return dim >= view.column_dim ? dim + 1 : dim;
}

}  // namespace

RowLayout::RowLayout(const View& output) : width_(output.sizes[output.column_dim]) {
  const auto stride = [&](int from_end) { return output.strides[row_dim(output, from_end)]; };
  for (int from_end = output.rank - 2; from_end >= 0; --from_end) {
    const int64_t size = output.sizes[row_dim(output, from_end)];
    if (size == 1) continue;
    int at = rank_++;
    for (; at > 0 && stride(dims_[at - 1].from_end) < stride(from_end); --at) {
      dims_[at].size = dims_[at - 1].size;
      dims_[at].from_end = dims_[at - 1].from_end;
    }
    dims_[at].size = size;
    dims_[at].from_end = from_end;
    dims_[rank_ - 1].splits_cohorts = false;
  }
}

void RowLayout::bind(Operand& operand, const View& view, bool splits_cohorts) {
  const int size = size_of(view.dtype);
  const int64_t columns = view.sizes[view.column_dim];
  operand.data = view.data;
  operand.dtype = view.dtype;
  operand.column_stride = columns > 1  ? view.strides[view.column_dim] * size
                          : width_ > 1 ? 0
                                       : size;
  const auto first_row = reinterpret_cast<uintptr_t>(view.data);
  uintptr_t last_row = first_row;
  for (int i = 0; i < rank_; ++i) {
    const int dim = row_dim(view, dims_[i].from_end);
    const bool varies = dim >= 0 && view.sizes[dim] > 1;
    const int64_t stride = varies ? view.strides[dim] * size : 0;
    dims_[i].strides[operand_count_] = stride;
    dims_[i].splits_cohorts |= varies && splits_cohorts;
    last_row += (dims_[i].size - 1) * stride;
  }
  if (operand.column_stride == size) {
    operand.covered_to = last_row + 1 - (last_row + columns * size) % kVectorBytes;
  }
  operands_[operand_count_++] = &operand;
}

void RowLayout::keep_row_numbers(const View& output) {
  for (int i = 0; i < rank_; ++i) {
    int64_t& stride = dims_[i].strides[operand_count_] = 1;
    for (int inner = 0; inner < dims_[i].from_end; ++inner)
      stride *= output.sizes[row_dim(output, inner)];
  }
  operands_[operand_count_++] = &numbers_;
}

bool RowLayout::merges(const Dim& outer, const Dim& inner) const {
  for (int k = 0; k < operand_count_; ++k) {
    if (outer.strides[k] != inner.strides[k] * inner.size) return false;
  }
  return outer.splits_cohorts == inner.splits_cohorts;
}

bool RowLayout::collapse(Shape& shape) {
  // From the innermost dimension out; those that split cohorts go outside the others.
  int64_t sizes[kRowDims] = {1, 1, 1};
  int at = kRowDims;
  const Dim* inner = nullptr;
  for (const bool splits_cohorts : {false, true}) {
    for (int i = rank_ - 1; i >= 0; --i) {
      const Dim& dim = dims_[i];
      if (dim.splits_cohorts != splits_cohorts) continue;
      if (!inner || !merges(dim, *inner)) {
        if (--at < 0) return false;
        for (int k = 0; k < operand_count_; ++k) operands_[k]->row_strides[at] = dim.strides[k];
      }
      sizes[at] *= dim.size;
      if (!splits_cohorts) cohort_rows_ *= static_cast<uint32_t>(dim.size);
      inner = &dim;
    }
  }
  std::copy_n(numbers_.row_strides, kRowDims, shape.number_strides);
  shape.rows = static_cast<uint32_t>(sizes[0] * sizes[1] * sizes[2]);
  shape.width = static_cast<int>(width_);
  shape.inverse_width = static_cast<float>(1.0 / static_cast<double>(width_));
  shape.middle = Divisor(static_cast<uint32_t>(sizes[1]));
  shape.inner = Divisor(static_cast<uint32_t>(sizes[2]));
  return true;
}

}  // namespace fusednorm
