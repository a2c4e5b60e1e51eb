// All that the host code needs from CUDA. The tests' emulator has its own implementation.
#pragma once

#include <string>

namespace fusednorm {

constexpr int kMaxCluster = 8;  // The largest size that every GPU with clusters supports.

struct DeviceFacts {
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one block may have.
  int l2_bytes = 0;
  // Both need the kernels to have been compiled for sm_90 or newer, not only to run there.
  bool clusters = false;
  bool has_dependent_launch = false;
  bool paces = false;             // Only on the architecture that the pace was measured on.
  float bytes_per_cycle = 0.f;    // Memory's peak, for each multiprocessor.
  int spare_multiprocessors = 0;  // Those that other streams' kernels may take from backward.
  // By cluster size: how many clusters fit at once with one block on each multiprocessor.
  int resident_clusters[kMaxCluster + 1] = {};
  int resident_threads = 2048;  // The most that one multiprocessor can hold.
};

struct Launch {
  const void* kernel;
  unsigned grid[2];
  unsigned block[2];
  int shared_bytes = 0;
  bool clustered = false;  // Each column of the grid is one cluster.
  // With programmatic dependent launch, the kernel may start before the previous one ends.
  bool is_dependent = false;
};

namespace runtime {

extern const char* const kDeviceType;

// Why the kernels cannot run on a device; empty if they can.
std::string probe(int device);

// For these two, `device` must be the current device.
DeviceFacts query_device(int device);
void launch(int device, const Launch& launch, const void* params);

}  // namespace runtime
}  // namespace fusednorm
