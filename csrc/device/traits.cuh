// What one kernel is compiled for. The types that reach memory derive from this, so a stage can ask
// its `Row` about any of it.
#pragma once

#include "core/variants.h"
#include "device/pack.cuh"

namespace fusednorm {

template <Format kFormat, unsigned kFeatureBits, unsigned kAccess, int kVectorCount>
struct Traits {
  using Pack = fusednorm::Pack<kFormat>;
  using Vector = typename Pack::Vector;
  static constexpr int N = Pack::kSize;
  static constexpr int kVectors = kVectorCount;  // 0 if the tile gives the number at run time.
  static constexpr unsigned kFeatures = kFeatureBits;

  static constexpr bool kIsUnaligned = kAccess & kUnaligned;
  static constexpr bool kIsStreaming = kAccess & kStreaming;
  static constexpr bool kHasRowParameters = kAccess & kRowParameters;
  static constexpr bool kHasPlainParameters = kAccess & kPlainParameters;
  static constexpr bool kIsUniform = kAccess & kUniform || kFormat == kMixed;
  static constexpr bool kIsPacked = kAccess & kPacked;
  static constexpr bool kIsOffset = kAccess & kOffset;
  static constexpr bool kIsShort = kAccess & kShort;
  static constexpr bool kIsSpread = kIsShort && kVectors == kSpreadVectors;
  static constexpr bool kIsPaired = kAccess & kPaired;
  static constexpr bool kHasWholeWarps = kAccess & kWholeWarps;
  static constexpr bool kIsHeld = kAccess & (kHeld | kShort);
  static constexpr bool kLooksAhead = looks_ahead(kFeatureBits, kAccess);
  static constexpr bool kMayHalve = may_halve(kFeatureBits, kAccess);
  static constexpr bool kIsSegmented = kAccess & kSegmented;
  static constexpr bool kIsTransposed = kAccess & kTransposed;
  // In backward, the planner gives the other kernels only rows that share all their parameters.
  static constexpr bool kMayHaveCohorts = !(kAccess & (kOffset | kShort | kTransposed));

  static FUSEDNORM_INLINE constexpr bool has(unsigned feature) { return kFeatures & feature; }

  // Rounds an intermediate result at one of the points of stepwise rounding.
  static FUSEDNORM_DEVICE Vector round(const Vector& values, DType dtype) {
    return has(kStepwise) ? Pack::round(values, dtype) : values;
  }
  static FUSEDNORM_DEVICE Packed<kFormat> round(Packed<kFormat> values, DType) { return values; }
};

}  // namespace fusednorm
