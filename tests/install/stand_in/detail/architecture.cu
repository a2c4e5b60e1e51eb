#include "detail/architecture.h"

__global__ void kernel() {}

bool built_for(long capability) {
  const int architectures[] = {__CUDA_ARCH_LIST__};
  for (const int architecture : architectures) {
    if (architecture == 10 * capability) return true;
  }
  return false;
}
