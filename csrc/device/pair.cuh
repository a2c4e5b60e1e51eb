// Lets one launch run two calls of a kernel, each with its own arguments and its own blocks.
#pragma once

#include "device/traits.cuh"

namespace fusednorm {

template <class A, class Params>
using OneOrPair = std::conditional_t<A::kIsPaired, Pair<Params>, Params>;

// Calls run(the arguments of this block's call, the block's number within that call).
template <class Params, class Run>
FUSEDNORM_DEVICE void for_own_call(const Params& p, Run run) {
  run(p, blockIdx.x);
}

// Each call has its own copy of the code. With one copy, every argument would be addressed through
// a register, and the kernel would need a tenth more registers.
template <class Params, class Run>
FUSEDNORM_DEVICE void for_own_call(const Pair<Params>& pair, Run run) {
  if (blockIdx.x < pair.second_block) {
    run(pair.first, blockIdx.x);
  } else {
    run(pair.second, blockIdx.x - pair.second_block);
  }
}

}  // namespace fusednorm
