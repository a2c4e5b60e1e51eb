// Stands in for csrc/binding/runtime.cpp: an H100 with few multiprocessors, so that small tensors
// already take several turns of the persistent loops.
#include "core/runtime.h"

#include <mutex>
#include <stdexcept>

#include "scheduler.h"

namespace fusednorm::runtime {

const char* const kDeviceType = "cpu";

std::string probe(int) { return ""; }

DeviceFacts query_device(int) {
  return {4, 227 * 1024, 1 << 20, true, false, true, 13.f, 0, {0, 4, 2, 2, 2, 2, 2, 2, 2}};
}

void launch(int device, const Launch& launch, const void* params) {
  const unsigned threads = launch.block[0] * launch.block[1];
  if (threads == 0 || threads > 1024 || threads % 32 != 0 || launch.grid[0] == 0 ||
      launch.grid[0] >= 1u << 31 || launch.grid[1] == 0 ||
      launch.grid[1] > (launch.clustered ? kMaxCluster : 65535) ||
      launch.shared_bytes > query_device(device).shared_bytes) {
    throw std::runtime_error("fusednorm emulator: a GPU would refuse this launch");
  }
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  // Every kernel takes one reference, which is passed as a pointer is.
  const auto kernel = reinterpret_cast<void (*)(const void*)>(const_cast<void*>(launch.kernel));
  const std::function<void()> thread = [&] { kernel(params); };
  const unsigned cluster = launch.clustered ? launch.grid[1] : 1;
  for (unsigned y = 0; y < launch.grid[1]; y += cluster) {
    for (unsigned x = 0; x < launch.grid[0]; ++x) {
      emulator::run_cluster(thread, {launch.grid[0], launch.grid[1], 1},
                            {launch.block[0], launch.block[1], 1}, x, y, cluster,
                            launch.shared_bytes);
    }
  }
}

}  // namespace fusednorm::runtime

extern "C" __attribute__((visibility("default"))) void fusednorm_reverse_threads(bool on) {
  emulator::reverse_threads(on);
}

extern "C" __attribute__((visibility("default"))) void fusednorm_take_hinted(emulator::Span* span) {
  *span = emulator::take_hinted();
}
