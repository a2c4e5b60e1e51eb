// The rows that fall to a persistent block of backward, and where it leaves their column sums.
#pragma once

#include "device/slots.cuh"

namespace fusednorm {

struct Assignment {
  Crew crew;
  uint32_t cohort, slice;

  // With `is_simple`, the launch has one cohort and one crew.
  FUSEDNORM_DEVICE explicit Assignment(const BackwardBase& p, bool is_simple = false)
      : crew(is_simple || blockIdx.x < p.crews[1].first_block ? p.crews[0] : p.crews[1]),
        cohort(is_simple ? 0 : crew.slices.quotient(blockIdx.x - crew.first_block)),
        slice(is_simple ? blockIdx.x : blockIdx.x - crew.first_block - cohort * crew.slices.value) {
  }

  // How many steps a block takes if it starts this far into the crew's rows.
  FUSEDNORM_DEVICE int steps_from(uint32_t row) const {
    return crew.step_rows.quotient(crew.rows - 1 - row) + 1;
  }

  // The index of the block's partial among those of the call.
  FUSEDNORM_DEVICE uint32_t partial(const BackwardBase& p) const {
    return cohort * p.partials.slices.value + crew.first_slice + slice;
  }
};

}  // namespace fusednorm
