// The facts about a device that the planners go by, and the probes with which tests and tuning
// change those facts and watch the launches.
#pragma once

#include "families/plan.h"

namespace fusednorm {

// `device` must be the current device.
DeviceFacts device_facts(int device);

// Notes the environment variables that `spare_multiprocessors` depends on. The caller must hold
// Python's GIL, because `getenv` is not safe beside another thread's change to `os.environ`.
void read_environment();

// How many multiprocessors backward should expect other streams' kernels to take.
int spare_multiprocessors(const DeviceFacts& device);

// The setters must not run beside a call in another thread.
namespace probes {

void record_launches(bool on);
bool is_recording();
void record(std::string kernel_name);
std::vector<std::string> take_launches();

// Plans for another device, which is no larger than the real one. Zero keeps the real figure.
void pretend_device(int multiprocessors, int shared_bytes, bool clusters, float bytes_per_cycle,
                    int resident_threads);

void force_tile(const std::optional<Tile>& tile);
const std::optional<Tile>& forced_tile();

}  // namespace probes
}  // namespace fusednorm
