// Two kernels that `fuse` runs on dense tensors, with no rows and no statistics. A thread has
// kElementwiseVectors vectors, so that enough loads are in flight.
#pragma once

#include "core/params.h"

namespace fusednorm {

constexpr int kElementwiseThreads = 256;
constexpr int kElementwiseVectors = 2;
constexpr int kMostTerms = 8;

// Adds 16-bit tensors in fp32, in their order. They are the gradients from the products that read
// one norm under autocast.
struct WideSumParams {
  const char* terms[kMostTerms];
  int count;
  DType dtype;
  char* out;
  uint32_t vectors;
};
const void* wide_sum_kernel();

// Which half of the channels gates the other.
enum class GatingHalf { kNone, kFirst, kSecond };

// Finishes a convolution: adds its bias, and then applies an activation, a gate or a residual add.
// All tensors have one dtype. A *span* is the run of memory in which the output passes through its
// channels once, which is a sample, or a single position if the channels are last.
struct EpilogueParams {
  const char *x, *bias, *residual;
  char* out;
  uint32_t vectors;  // Of the output.
  Divisor span;      // In vectors.
  Divisor channel;   // The vectors of one channel within a span, unless the channels are last.
  bool has_channels_last;
  GatingHalf gating;
  Options options;  // Only `out_activation`, which is the gate's too, and its slope are read.
};
const void* epilogue_kernel(Format format);

}  // namespace fusednorm
