// The loop of a persistent block: a ring of copies in flight, at the pace of the other blocks.
#pragma once

#include "device/slots.cuh"

namespace fusednorm {

// Steps that this format's paced blocks have ever taken (x, which wraps), and how many of them are
// running (y). It affects timing alone, so concurrent kernels can share it and nothing resets it.
FUSEDNORM_GLOBAL uint4 progress;

// When memory is saturated, some multiprocessors get half as much again as others. Blocks then
// drift apart, their accesses stop sharing DRAM pages, and a tenth of the bandwidth is lost.
// Handing tiles out on demand would cure that but make the sums' order vary, so instead a block
// that is ahead of the average idles in proportion to its lead. No block ever waits for another.
class Pacer {
 public:
  FUSEDNORM_DEVICE Pacer(const KernelParams& p, bool paced)
      : p_(p), paced_(paced), leads_(paced && thread_in_block() == 0) {}

  FUSEDNORM_DEVICE void join() const {
    if (leads_) arch::add_relaxed(&progress.y, 1u);
  }
  FUSEDNORM_DEVICE void leave() const {
    if (leads_) arch::add_relaxed(&progress.y, ~0u);
  }

  // Counts a step, and asks for a *reading*, which is a copy of `progress`. That travels with the
  // buffer's other copies, so nothing waits for it.
  FUSEDNORM_DEVICE void report(int step, int buffer) const {
    if (!leads_) return;
    arch::copy_async<uint4>(&scratch().readings[buffer], &progress);
    if (step > 0) arch::add_relaxed(&progress.x, 1u);
  }

  // Uses the reading that was asked for at step `asked`. Every thread of the block must call this.
  FUSEDNORM_DEVICE void hold_back(int asked, int buffer, bool first) const {
    // A larger lead means that the others are running another kernel.
    constexpr float kMostLead = 8.f;
    if (leads_) {
      const uint4 reading = scratch().readings[buffer];
      if (first) scratch().first_reading = reading.x;
      const float average = arch::fast_quotient(reading.x - scratch().first_reading, reading.y);
      const float lead = asked - average - p_.pace.slack;
      if (lead > 0.f && lead < kMostLead) arch::idle(lead * p_.pace.cycles);
    }
    if (paced_ && p_.pace.synchronises) arch::sync_block();
  }

 private:
  static FUSEDNORM_DEVICE BlockScratch& scratch() { return block_scratch(); }

  const KernelParams& p_;
  bool paced_;
  bool leads_;
};

// Runs process(step, buffer) for steps 0 to `steps` - 1, each after the copies that
// fetch(step, buffer) started for it have landed, while those of the next steps are in flight.
// start() runs once, behind the first copies.
template <bool kPaced, class Fetch, class Start, class Process>
FUSEDNORM_DEVICE void run_ring(const KernelParams& p, int steps, Fetch fetch, Start start,
                               Process process) {
  const int ahead = p.tile.buffers > 0 ? p.tile.buffers - 1 : 0;
  const Pacer pacer(p, kPaced && blockIdx.x < p.pace.blocks);
  pacer.join();
  int buffer = 0;
#pragma unroll 1
  for (int step = -ahead; step < steps; ++step) {
    const bool fetches = step < steps - ahead;
    if (fetches) pacer.report(step, buffer), fetch(step + ahead, buffer);
    arch::end_copy_batch();
    buffer = buffer == ahead ? 0 : buffer + 1;
    if (step < 0) continue;
    if (step == 0) start();
    arch::wait_for_copies(ahead);
    if (step + 1 < steps - ahead) pacer.hold_back(step - ahead, buffer, step == 0);
    process(step, buffer);
  }
  pacer.leave();
  // Admitting the next kernel earlier, beside the first copies, costs about 2 microseconds.
  arch::admit_next_kernel();
}

}  // namespace fusednorm
