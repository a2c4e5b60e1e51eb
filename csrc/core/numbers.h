// The sizes, dtypes and integer arithmetic that host and device code share.
#pragma once

#include "core/call.h"

#ifdef __CUDACC__
#define FUSEDNORM_INLINE __host__ __device__ __forceinline__
#else
#define FUSEDNORM_INLINE inline
#endif

namespace fusednorm {

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;  // The widest access that one thread can make.
constexpr int kSectorBytes = 32;  // The unit in which the caches move memory.
constexpr int64_t kMaxRows = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxWidth = int64_t{1} << 30;

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };

FUSEDNORM_INLINE constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// The dtype of a kernel's full-size operands. The fp32 kernels also serve every mix of dtypes: they
// move four elements in a vector, and read each operand's dtype at run time.
using Format = DType;
constexpr Format kMixed = DType::kFloat32;

// How many elements a vector holds.
FUSEDNORM_INLINE constexpr int vector_size(Format format) { return kVectorBytes / size_of(format); }

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int multiple) { return (a + multiple - 1) / multiple * multiple; }
// The smallest power of two that is no less than `at_least`.
constexpr int power_of_two_above(int64_t at_least) {
  int power = 1;
  while (power < at_least) power *= 2;
  return power;
}

// Divides by a run-time constant with a multiply and a shift, exactly for numerators below 2^31.
struct Divisor {
  uint32_t value = 1;
  uint32_t multiplier = 1u << 31;
  uint32_t shift = 31;

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : value(divisor) {
    while ((uint64_t{1} << (shift - 31)) < divisor) ++shift;
    multiplier = static_cast<uint32_t>(((uint64_t{1} << shift) + divisor - 1) / divisor);
  }
  FUSEDNORM_INLINE uint32_t quotient(uint32_t numerator) const {
    return static_cast<uint32_t>((uint64_t{numerator} * multiplier) >> shift);
  }
};

}  // namespace fusednorm
