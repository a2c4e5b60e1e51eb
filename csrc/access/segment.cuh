// Backward of aligned rows that are too wide for the chip. A block takes one segment of its rows,
// as a block of a cluster would. The first launch leaves each segment's sums in global memory, and
// the second adds them up.
#pragma once

#include "access/aligned.cuh"

namespace fusednorm {

template <class A>
class SegmentedRow : public AlignedRow<A> {
 public:
  using AlignedRow<A>::AlignedRow;

  // Only the second launch gets the row's sums. A block has one row at a time, which exists.
  FUSEDNORM_DEVICE float2 total(const BackwardBase& p, RowReducer& reducer, float2 own) const {
    const RowIndex& at = this->index_;
    const uint32_t row =
        (at.outer * p.shape.middle.value + at.middle) * p.shape.inner.value + at.inner;
    float2* sums = arch::as_global(reinterpret_cast<float2*>(p.segment_sums)) + row * gridDim.y;
    if (p.has_segment_sums) {
      own = {0.f, 0.f};
#pragma unroll 1
      for (unsigned i = threadIdx.x; i < gridDim.y; i += blockDim.x) own = own + sums[i];
    }
    own = reducer.sum(own);
    if (!p.has_segment_sums && threadIdx.x == 0) sums[blockIdx.y] = own;
    return own;
  }
};

}  // namespace fusednorm
