// Runs the kernels of families/elementwise/ on torch's tensors. They serve only dense, aligned
// tensors. For any others these functions return an undefined tensor, and the caller uses torch.
#pragma once

#include <ATen/core/Tensor.h>

#include "families/elementwise/elementwise.h"

namespace fusednorm {

at::Tensor sum_widely(c10::ArrayRef<at::Tensor> terms);

// `x` is a batched convolution's result without its bias, and `residual` may be undefined.
at::Tensor finish_convolution(const at::Tensor& x, const at::Tensor& bias,
                              const at::Tensor& residual, GatingHalf gating,
                              const Options& options);

}  // namespace fusednorm
