// Two autograd nodes of `fuse` that pass tensors on untouched. They are written in C++ for the host
// time, and because each changes the graph in a way that Python cannot.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/edge.h>

#include <vector>

namespace fusednorm {

// Sends a rewrite's outputs through one node, whose gradients can later be sent elsewhere.
// fusednorm/_fuse/capture/switches.py says why.
class Switch {
 public:
  // Returns aliases of the tensors, all of which must need a gradient. Call this once.
  std::vector<at::Tensor> relay(at::TensorList tensors);
  // From now on, each alias's gradient goes to the tensor in its place here.
  void reroute(at::TensorList targets);

 private:
  torch::autograd::Edge node_;
};

// Returns `count` aliases of a 16-bit result that needs a gradient, and that nothing else reads.
// Their gradients are added in fp32, and the node that made the result is given that sum unrounded.
std::vector<at::Tensor> share(const at::Tensor& result, int count);

}  // namespace fusednorm
