#include "scheduler.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

Place place;

namespace {

constexpr size_t kStackBytes = 64 * 1024;
constexpr unsigned kWarpSize = 32;

[[noreturn]] void fail(const char* why) {
  std::fprintf(stderr, "fusednorm emulator: %s\n", why);
  std::abort();
}

#ifdef __x86_64__
// swapcontext makes a system call each time, which would dominate the tests.
extern "C" void fusednorm_switch_stack(void** save, void* resume);
asm(R"(
  .text
  .type fusednorm_switch_stack, @function
fusednorm_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rcx
  jmp *%rcx
)");

struct Context {
  void* top;

  void start(char* stack, void (*entry)()) {
    void** frame = reinterpret_cast<void**>(stack + kStackBytes) - 8;
    frame[6] = reinterpret_cast<void*>(entry);  // Above the six saved registers.
    top = frame;
  }
  void switch_to(Context& other) { fusednorm_switch_stack(&top, other.top); }
};
#else
struct Context {
  ucontext_t context;

  void start(char* stack, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, entry, 0);
  }
  void switch_to(Context& other) { swapcontext(&context, &other.context); }
};
#endif

struct Barrier {
  uint32_t arrived = 0;
  uint32_t generation = 0;
};

struct Warp {
  Barrier barrier;
  uint4 contributions[2][kWarpSize];
};

struct Block {
  Barrier barrier;
  std::unique_ptr<char[]> shared;  // Of the exact size, so that ASan sees an overrun.
};

struct Copy {
  void* target;
  const void* source;
  int bytes;
  int batch;
};

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Place place;
  unsigned index, rank;  // Within the cluster.
  bool done, has_waited;
  const uint32_t* awaited;
  uint32_t mask, value;
  std::vector<Copy> copies;
  int batch;

  bool can_run() const { return !done && !(awaited && (*awaited & mask) == value); }
};

std::vector<Fiber> fibers;
std::vector<Warp> warps;
std::vector<Block> cluster;
Barrier cluster_barrier;
Context scheduler;
Fiber* running;
const std::function<void()>* current_kernel;
bool reversed = false;

unsigned block_threads() { return place.block_dim.x * place.block_dim.y; }

void arrive_and_wait(Barrier& barrier, unsigned count) {
  const uint32_t generation = barrier.generation;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  wait_while(barrier.generation, ~0u, generation);
}

void fiber_main() {
  (*current_kernel)();
  if (!running->copies.empty()) fail("a thread ended with copies in flight");
  running->done = true;
  running->context.switch_to(scheduler);
}

// Returns whether any lane ran.
bool run_warp(unsigned warp) {
  bool ran = false;
  for (bool again = true; again; ran |= again) {
    again = false;
    for (unsigned i = 0; i < kWarpSize; ++i) {
      running = &fibers[warp * kWarpSize + (reversed ? kWarpSize - 1 - i : i)];
      if (!running->can_run()) continue;
      place = running->place;
      scheduler.switch_to(running->context);
      again = true;
    }
  }
  return ran;
}

}  // namespace

void run_cluster(const std::function<void()>& kernel, uint3 grid_dim, uint3 block_dim,
                 unsigned block_x, unsigned first_y, unsigned blocks, int shared_bytes) {
  const unsigned threads = block_dim.x * block_dim.y;
  const unsigned total = threads * blocks;
  if (fibers.size() < total) fibers.resize(total);
  warps.resize(total / kWarpSize);
  cluster.clear();
  cluster.resize(blocks);
  for (Block& block : cluster) {
    block.shared.reset(new char[shared_bytes]);
    std::memset(block.shared.get(), 0xff, shared_bytes);  // NaN in every dtype.
  }
  current_kernel = &kernel;
  for (unsigned i = 0; i < total; ++i) {
    Fiber& fiber = fibers[i];
    fiber.index = i;
    fiber.rank = i / threads;
    fiber.place = {{i % block_dim.x, i % threads / block_dim.x, 0},
                   {block_x, first_y + fiber.rank, 0},
                   block_dim,
                   grid_dim,
                   cluster[fiber.rank].shared.get()};
    fiber.done = fiber.has_waited = false;
    fiber.awaited = nullptr;
    fiber.batch = 0;
    fiber.context.start(fiber.stack.get(), fiber_main);
  }

  for (bool ran = true; ran;) {
    ran = false;
    for (unsigned i = 0; i < warps.size(); ++i)
      ran |= run_warp(reversed ? warps.size() - 1 - i : i);
  }
  for (unsigned i = 0; i < total; ++i) {
    if (!fibers[i].done) fail("deadlock: some threads wait for others that will never come");
  }
}

void reverse_threads(bool on) { reversed = on; }

int lane() { return running->index % kWarpSize; }
void sync_block() { arrive_and_wait(cluster[running->rank].barrier, block_threads()); }
void sync_cluster() { arrive_and_wait(cluster_barrier, block_threads() * cluster.size()); }

const uint4* exchange(uint4 contribution) {
  Warp& warp = warps[running->index / kWarpSize];
  uint4* contributions = warp.contributions[warp.barrier.generation % 2];
  contributions[lane()] = contribution;
  arrive_and_wait(warp.barrier, kWarpSize);
  return contributions;
}

void wait_for_previous_kernel() { running->has_waited = true; }

void touch_global_memory() {
  if (!running->has_waited) fail("global memory touched before wait_for_previous_kernel");
}

static Span hinted;

void bring_to_l2(const char* start, uint32_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  if ((address | bytes) % 16 != 0) fail("misaligned hint");
  hinted = {std::min(hinted.start, address), std::max(hinted.end, address + bytes)};
}

Span take_hinted() { return std::exchange(hinted, {}); }

void copy_later(void* target, const void* source, int bytes) {
  if ((reinterpret_cast<uintptr_t>(target) | reinterpret_cast<uintptr_t>(source)) % bytes != 0) {
    fail("misaligned asynchronous copy");
  }
  std::memset(target, 0xff, bytes);  // On a GPU the old contents may be gone at once.
  running->copies.push_back({target, source, bytes, running->batch});
}

void end_copy_batch() { ++running->batch; }

void wait_for_copies(int pending) {
  std::vector<Copy>& copies = running->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->batch < running->batch - pending; ++copy) {
    std::memcpy(copy->target, copy->source, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

void* in_block(void* address, int rank) {
  return cluster.at(rank).shared.get() + (static_cast<char*>(address) - place.shared);
}

// Yields even when it need not wait, so that lanes always leave a barrier in the chosen order.
void wait_while(const uint32_t& word, uint32_t mask, uint32_t value) {
  running->awaited = &word;
  running->mask = mask;
  running->value = value;
  running->context.switch_to(scheduler);
  running->awaited = nullptr;
}

}  // namespace emulator
