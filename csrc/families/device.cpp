// Caches each device's facts, reads the environment, and holds the state of the tests' probes.
#include "families/device.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string_view>
#include <utility>

namespace fusednorm {
namespace {

std::atomic<bool> recording = false;
std::mutex launches_mutex;
std::vector<std::string> launches;
std::optional<Tile> tile_for_tuning;

struct Pretence {
  int multiprocessors = 0, shared_bytes = 0;
  bool clusters = true;
  float bytes_per_cycle = 0.f;
  int resident_threads = 0;
} pretence;

// What `read_environment` found last: a number of multiprocessors to spare, or one of these.
constexpr int kSingleProcess = -1, kDistributedJob = -2;
std::atomic<int> room_asked_for = kSingleProcess;

}  // namespace

DeviceFacts device_facts(int device) {
  thread_local std::vector<DeviceFacts> known;
  const size_t index = std::max(device, 0);
  if (known.size() <= index) known.resize(index + 1);
  if (known[index].multiprocessors == 0) known[index] = runtime::query_device(device);

  DeviceFacts facts = known[index];
  facts.clusters &= pretence.clusters;
  if (pretence.bytes_per_cycle) facts.bytes_per_cycle = pretence.bytes_per_cycle;
  if (pretence.resident_threads) facts.resident_threads = pretence.resident_threads;
  if (pretence.shared_bytes) {
    facts.shared_bytes = std::min(facts.shared_bytes, pretence.shared_bytes);
  }
  if (pretence.multiprocessors) {
    facts.multiprocessors = pretence.multiprocessors;
    for (int size = 1; size <= kMaxCluster; ++size) {
      facts.resident_clusters[size] = std::max(1, facts.multiprocessors / size);
    }
  }
  return facts;
}

void read_environment() {
  const auto variable = [](const char* name) {
    const char* text = std::getenv(name);
    return std::string_view(text ? text : "");
  };
  int room = kSingleProcess;
  if (const std::string_view given = variable("FUSEDNORM_SPARE_SMS"); !given.empty()) {
    room = std::max(0, std::atoi(given.data()));
  } else if (!variable("MASTER_ADDR").empty() && variable("WORLD_SIZE") != "1") {
    room = kDistributedJob;  // torch.distributed finds its peers by these variables.
  }
  room_asked_for.store(room, std::memory_order_relaxed);
}

// Leaving room on many multiprocessors costs a little time. So by default only the processes of a
// distributed job do it, because NCCL's kernels run beside theirs.
int spare_multiprocessors(const DeviceFacts& device) {
  const int room = room_asked_for.load(std::memory_order_relaxed);
  if (room == kSingleProcess) return device.multiprocessors >= 32 ? 1 : 0;
  if (room == kDistributedJob) return device.multiprocessors / 4;
  return std::min(room, device.multiprocessors / 2);
}

namespace probes {

void record_launches(bool on) { recording = on; }

bool is_recording() { return recording; }

void record(std::string kernel_name) {
  const std::lock_guard lock(launches_mutex);
  launches.push_back(std::move(kernel_name));
}

std::vector<std::string> take_launches() {
  const std::lock_guard lock(launches_mutex);
  return std::exchange(launches, {});
}

void pretend_device(int multiprocessors, int shared_bytes, bool clusters, float bytes_per_cycle,
                    int resident_threads) {
  pretence = {multiprocessors, shared_bytes, clusters, bytes_per_cycle, resident_threads};
}

void force_tile(const std::optional<Tile>& tile) { tile_for_tuning = tile; }

const std::optional<Tile>& forced_tile() { return tile_for_tuning; }

}  // namespace probes
}  // namespace fusednorm
