// Stands in for csrc/device/arch.cuh, which documents each function, when g++ compiles the kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>

#include "scheduler.h"

#define FUSEDNORM_DEVICE inline
#define FUSEDNORM_RARE inline
#define FUSEDNORM_GLOBAL static thread_local
#define FUSEDNORM_KERNEL(threads, blocks) void
#define FUSEDNORM_PARAMS(Type) const Type&

#define threadIdx emulator::place.thread
#define blockIdx emulator::place.block
#define blockDim emulator::place.block_dim
#define gridDim emulator::place.grid_dim

namespace fusednorm {

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float rsqrtf(float x) { return static_cast<float>(1.0 / std::sqrt(double{x})); }

namespace arch {

using emulator::bring_to_l2;
using emulator::end_copy_batch;
using emulator::sync_block;
using emulator::wait_for_copies;
using emulator::wait_for_previous_kernel;

inline char* shared_memory() { return emulator::place.shared; }

template <class T>
T* as_global(T* pointer) {
  emulator::touch_global_memory();
  return pointer;
}

inline int opaque(int value) { return value; }
inline unsigned opaque_here(unsigned value) { return value; }
inline uint4 opaque_bits(uint4& bits) { return bits; }
inline char* opaque_global(char* pointer) { return pointer; }
inline char* opaque_shared(char* pointer) { return pointer; }

inline void sync_warp() { emulator::exchange({}); }

inline bool any_in_warp(bool value) {
  const uint4* votes = emulator::exchange({value, 0, 0, 0});
  for (int lane = 0; lane < 32; ++lane) value |= votes[lane].x;
  return value;
}

inline bool any_in_block(bool value) {
  static bool votes[8];  // One for each block of a cluster.
  bool& vote = votes[blockIdx.y % 8];
  sync_block(), vote = false;
  sync_block(), vote |= value;
  return sync_block(), vote;
}

inline float2 from_lane(float2 value, int lane) {
  uint4 bits{};
  std::memcpy(&bits, &value, sizeof(value));
  std::memcpy(&value, emulator::exchange(bits) + lane, sizeof(value));
  return value;
}

inline float shuffle(float value, int lane, int lanes) {
  return from_lane({value, 0.f}, (emulator::lane() & -lanes) | (lane & (lanes - 1))).x;
}

inline float2 shuffle_xor(float2 value, int mask) {
  return from_lane(value, emulator::lane() ^ mask);
}
inline float shuffle_xor(float value, int mask) { return shuffle_xor(float2{value, 0.f}, mask).x; }

inline float exact_product(float a, float b) { return a * b; }
inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_reciprocal(float x) { return 1.f / x; }
inline float fast_quotient(float a, float b) { return a / b; }
inline void add_relaxed(uint32_t* counter, uint32_t amount) { *counter += amount; }
inline void count_up(uint32_t* counter) { ++*as_global(counter); }
// Blocks run in order, so one that would wait for a later block deadlocks.
inline void wait_for_count(const uint32_t* counter, uint32_t least) {
  while (*as_global(counter) < least) emulator::wait_while(*counter, ~0u, *counter);
}
template <class Word>
Word load_last(const Word* source) {
  return *source;
}
template <class Word>
void store_last(Word* target, Word word) {
  *target = word;
}
inline void idle(int) {}

template <class Word, bool kLast = false>
void copy_async(void* target, const void* source) {
  emulator::touch_global_memory();
  emulator::copy_later(target, source, sizeof(Word));
}

inline void prefetch_to_l1(void* target, const void* source) {
  copy_async<uint32_t>(target, source);
}

inline void admit_next_kernel() {}
template <class... Values>
void have_ready(Values...) {}

struct MBarrier {
  static constexpr uint32_t kParity = 1, kExpecting = 2;
  uint32_t state;
  int32_t missing_bytes;

  void count(int bytes) {
    missing_bytes += bytes;
    if ((state & kExpecting) && missing_bytes == 0) state ^= kParity | kExpecting;
  }
};

inline void init_mbarriers(MBarrier* mbarriers, int count, bool opens) {
  if (opens) std::memset(mbarriers, 0, count * sizeof(MBarrier));
  emulator::sync_cluster();
}

inline void open_mbarriers(MBarrier* mbarriers, int count, bool opens) {
  if (opens) std::memset(mbarriers, 0, count * sizeof(MBarrier));
}
inline void wait_for_open_mbarriers() { emulator::sync_cluster(); }

inline void expect_bytes(MBarrier* mbarrier, int bytes) {
  mbarrier->state |= MBarrier::kExpecting;
  mbarrier->count(bytes);
}

inline void store_to_block(float2* slot, MBarrier* mbarrier, int rank, float2 value) {
  *static_cast<float2*>(emulator::in_block(slot, rank)) = value;
  static_cast<MBarrier*>(emulator::in_block(mbarrier, rank))->count(-int{sizeof(value)});
}

inline void wait_for_phase(MBarrier* mbarrier, int parity) {
  emulator::wait_while(mbarrier->state, MBarrier::kParity, parity);
}

}  // namespace arch
}  // namespace fusednorm
