// The host half of FP8 output, which takes the place of `out`. quantise.cuh has its formula.
#pragma once

#include "stages/host.h"

namespace fusednorm {

// With the option fp8_group, each span of this many columns has a scale of its own.
constexpr int kScaleSpan = 128;
// This is the least normal fp32 number. Its reciprocal is finite, so a row of zeros stays zeros.
constexpr float kLeastScale = 0x1p-126f;

enum class Scaling : int32_t { kGiven, kPerRow, kPerSpan };

// Where the output goes. The values are contiguous, and the rows are visited in their order.
struct Fp8Output {
  char* values = nullptr;
  float* scales = nullptr;                   // This is null if the scale is given.
  uint32_t row_stride = 0, span_stride = 0;  // These are the strides of the scales.
  bool e5m2 = false;                         // Otherwise the values are e4m3.
};

struct QuantiseHost : HostHooks {
  Fp8Output output;
  Scaling scaling = Scaling::kGiven;
  // These bits of a scale that the kernel finds are rounded away, upwards.
  uint32_t rounded_up = 0;

  static unsigned used_by(const Outline& call) { return call.has_fp8_output ? kQuantise : 0u; }

  static const char* fault(const Outline& call) {
    const int span = call.options.fp8_group, multiple = call.options.fp8_column_multiple;
    if (span && (call.has.fp8_scale || span != kScaleSpan || call.width % kScaleSpan))
      return "scales per group need no given scale, and rows made of groups of 128";
    return multiple < 0 || multiple > 4 ? "scales are padded to at most 4 rows" : nullptr;
  }

  void set_up_forward(const Outline& call, ForwardBase&, Needs& needs) {
    needs.features |= kQuantise;
    needs.add(kE5m2, output.e5m2);
    if (call.has.fp8_scale) return;
    needs.features |= kFoundScale;
    scaling = call.options.fp8_group ? Scaling::kPerSpan : Scaling::kPerRow;
    rounded_up = call.options.fp8_power_of_two ? 0x7fffff : 0;
    needs.adjacent_columns = call.options.fp8_group;
  }
};

}  // namespace fusednorm
