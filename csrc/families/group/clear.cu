// The kernel that zeroes the two-visit kernels' counters. Unlike a memset, it can overlap the
// launches before and after it.
#include "device/pack.cuh"
#include "families/group/group.h"

namespace fusednorm {
namespace {

FUSEDNORM_KERNEL(kMostGroupThreads, 1) clear(FUSEDNORM_PARAMS(ClearParams) p) {
  arch::wait_for_previous_kernel(), arch::admit_next_kernel();
  const uint32_t index = blockIdx.x * kMostGroupThreads + threadIdx.x;
  if (index < p.count) arch::as_global(p.words)[index] = 0;
}

}  // namespace

const void* clear_kernel() { return reinterpret_cast<const void*>(clear); }

}  // namespace fusednorm
