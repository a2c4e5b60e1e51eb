// Lets one launch run two calls of a kernel, each with its own arguments and its own blocks.
#pragma once

#include "device/traits.cuh"

namespace fusednorm {

// A paired kernel branches on its block's number, and has a copy of its code for each call. With
// one copy, every argument would be addressed through a register, and it would need a tenth more of
// them.
template <class A, class Params>
using OneOrPair = std::conditional_t<A::kIsPaired, Pair<Params>, Params>;

}  // namespace fusednorm
