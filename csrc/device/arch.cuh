// All PTX, warp intrinsics and architecture guards. The CPU emulator of the tests replaces this one
// header and compiles the rest of the device code unchanged.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#define FUSEDNORM_DEVICE __device__ __forceinline__
#define FUSEDNORM_RARE static __device__ __noinline__
#define FUSEDNORM_GLOBAL static __device__
#define FUSEDNORM_KERNEL(threads, blocks) __global__ void __launch_bounds__(threads, blocks)
#define FUSEDNORM_PARAMS(Type) const __grid_constant__ Type

namespace fusednorm::arch {

constexpr unsigned kAllLanes = 0xffffffffu;

FUSEDNORM_DEVICE char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

FUSEDNORM_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T>
FUSEDNORM_DEVICE T* as_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// These hide how a value was computed. Otherwise the compiler saves a register by computing it
// again at every use, which for an address costs more than the arithmetic on the data.
FUSEDNORM_DEVICE int opaque(int value) {
  asm("" : "+r"(value));
  return value;
}

// Stops the compiler from computing ahead of a loop, in a register each, what follows from `value`.
FUSEDNORM_DEVICE unsigned opaque_here(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Stops the compiler from keeping what an earlier pass unpacked, in twice the registers.
FUSEDNORM_DEVICE uint4 opaque_bits(uint4& bits) {
  asm volatile("" : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w));
  return bits;
}

FUSEDNORM_DEVICE char* opaque_global(char* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

FUSEDNORM_DEVICE char* opaque_shared(char* pointer) {
  return static_cast<char*>(
      __cvta_shared_to_generic(static_cast<uint32_t>(opaque(shared_address(pointer)))));
}

// Every thread of the warp, or of the block, must call these.
FUSEDNORM_DEVICE void sync_warp() { __syncwarp(); }
FUSEDNORM_DEVICE void sync_block() { __syncthreads(); }
FUSEDNORM_DEVICE bool any_in_warp(bool value) { return __any_sync(kAllLanes, value); }
FUSEDNORM_DEVICE bool any_in_block(bool value) { return __syncthreads_or(value); }

FUSEDNORM_DEVICE float shuffle_xor(float value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

FUSEDNORM_DEVICE float2 shuffle_xor(float2 value, int mask) {
  return {shuffle_xor(value.x, mask), shuffle_xor(value.y, mask)};
}

// From lane number `lane`, modulo `lanes`, of the caller's aligned run of that many.
FUSEDNORM_DEVICE float shuffle(float value, int lane, int lanes) {
  return __shfl_sync(kAllLanes, value, lane, lanes);
}

// Never contracted into a fused multiply-add, so they round as separate eager operations do.
FUSEDNORM_DEVICE float exact_product(float a, float b) { return __fmul_rn(a, b); }

// These three are good to a few units in fp32's last place, which is far below any 16-bit format's.
FUSEDNORM_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
FUSEDNORM_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
FUSEDNORM_DEVICE float fast_quotient(float a, float b) { return __fdividef(a, b); }

FUSEDNORM_DEVICE void add_relaxed(uint32_t* counter, uint32_t amount) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(__cvta_generic_to_global(counter)),
               "r"(amount));
}

// Adds one to the counter. Whoever waits for that count also sees the calling thread's earlier
// writes, and those of the threads that it has synchronised with.
FUSEDNORM_DEVICE void count_up(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(counter))
               : "memory");
}

// Only blocks of a lower index may be waited for: those have started, and so will finish.
FUSEDNORM_DEVICE void wait_for_count(const uint32_t* counter, uint32_t least) {
  for (uint32_t count;; __nanosleep(100)) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(count)
                 : "l"(__cvta_generic_to_global(counter))
                 : "memory");
    if (count >= least) return;
  }
}

// For data that is not needed again, so that it leaves L2 first.
template <class Word>
FUSEDNORM_DEVICE Word load_last(const Word* source) {
  return __ldcs(source);
}
template <class Word>
FUSEDNORM_DEVICE void store_last(Word* target, Word word) {
  __stcs(target, word);
}

FUSEDNORM_DEVICE void idle(int cycles) {
  const uint32_t began = clock();
  while (static_cast<int>(static_cast<uint32_t>(clock()) - began) < cycles) {
  }
}

// Starts copying one Word from global to shared memory. The calling thread may read it once
// wait_for_copies has covered its batch. Before sm_80 the copy is immediate.
template <class Word, bool kLast = false>
FUSEDNORM_DEVICE void copy_async(void* target, const void* source) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Word) == 16 && kLast) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    // The mask changes no address. It keeps ptxas from folding a uniform register into it, which
    // beside a hint gives an illegal instruction on sm_90.
    asm volatile(
        "{ .reg .b32 slot; and.b32 slot, %0, -16;"
        " cp.async.cg.shared.global.L2::cache_hint [slot], [%1], 16, %2; }" ::"r"(
            shared_address(target)),
        "l"(source), "l"(policy)
        : "memory");
  } else if constexpr (sizeof(Word) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)),
                 "l"(source)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(target)),
                 "l"(source), "n"(sizeof(Word))
                 : "memory");
  }
#else
  *static_cast<Word*>(target) = *as_global(static_cast<const Word*>(source));
#endif
}

// Brings a word's sector into L1, as a copy to `target` that nothing reads. The prefetch
// instruction would go to L2 even on a hit, where every block would queue for the same lines.
FUSEDNORM_DEVICE void prefetch_to_l1([[maybe_unused]] void* target,
                                     [[maybe_unused]] const void* source) {
#if __CUDA_ARCH__ >= 800
  copy_async<uint32_t>(target, source);
#endif
}

// Asks L2 for whole aligned vectors. It is a hint, which only sm_90 and newer take.
FUSEDNORM_DEVICE void bring_to_l2([[maybe_unused]] const char* start,
                                  [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
#endif
}

FUSEDNORM_DEVICE void end_copy_batch() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most the `pending` latest batches of this thread are still in flight.
FUSEDNORM_DEVICE void wait_for_copies(int pending) {
#if __CUDA_ARCH__ >= 800
  if (pending >= 3) {
    asm volatile("cp.async.wait_group 3;" ::: "memory");
  } else if (pending == 2) {
    asm volatile("cp.async.wait_group 2;" ::: "memory");
  } else if (pending == 1) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
  } else {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
  }
#endif
}

// On sm_90 and newer a kernel may start before the previous one in its stream has finished, so each
// kernel calls this before it touches global memory. For the same reason no load is marked
// read-only (ld.global.nc): the compiler could move it above this wait.
FUSEDNORM_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start early, once every block has called this or ended. That kernel may
// assume that all calls before ours have finished, so a call's first kernel must call
// `wait_for_previous_kernel` before this.
FUSEDNORM_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Makes the compiler work these addresses and numbers out before `wait_for_previous_kernel`, while
// that kernel still runs. The compiler would move the wait as early as it can, but cannot move it
// past a conditional exit that depends on them. The exit is never taken, because no address is 1
// and the other values are doubled.
template <class Target, class... Values>
FUSEDNORM_DEVICE void have_ready([[maybe_unused]] const Target* address,
                                 [[maybe_unused]] Values... values) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred never; setp.eq.u64 never, %0, 1; @never exit; }" ::"l"(
                   (reinterpret_cast<uintptr_t>(address) | ... | (uintptr_t(values) << 1)))
               : "memory");
#endif
}

// Counts bytes that the blocks of a cluster send into this block's shared memory. Unlike a cluster
// barrier, waiting on it does not also wait for the thread's stores to global memory.
using MBarrier = uint64_t;

#if __CUDA_ARCH__ >= 900
// One thread of a block calls this. The fence shows the mbarriers to the rest of the cluster.
FUSEDNORM_DEVICE void reset_mbarriers(MBarrier* mbarriers, int count) {
  for (int i = 0; i < count; ++i) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(mbarriers + i))
                 : "memory");
  }
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
#endif

// Every thread of the cluster must call this; `opens` is true in one thread of each block.
FUSEDNORM_DEVICE void init_mbarriers(MBarrier* mbarriers, int count, bool opens) {
#if __CUDA_ARCH__ >= 900
  if (opens) reset_mbarriers(mbarriers, count);
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
#endif
}

// These two are init_mbarriers in halves, so that a block can do other work while the rest of its
// cluster starts. The block must also synchronise before it uses its own mbarriers.
FUSEDNORM_DEVICE void open_mbarriers(MBarrier* mbarriers, int count, bool opens) {
#if __CUDA_ARCH__ >= 900
  if (opens) reset_mbarriers(mbarriers, count);
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
}

FUSEDNORM_DEVICE void wait_for_open_mbarriers() {
#if __CUDA_ARCH__ >= 900
  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// One thread of the block calls this, once per round.
FUSEDNORM_DEVICE void expect_bytes(MBarrier* mbarrier, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)),
      "r"(bytes)
      : "memory");
#endif
}

// Writes `value` to block `rank`, at the address that `slot` has in the calling block.
FUSEDNORM_DEVICE void store_to_block(float2* slot, MBarrier* mbarrier, int rank, float2 value) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{\n"
      ".reg .b32 slot, mbarrier;\n"
      "mapa.shared::cluster.u32 slot, %0, %2;\n"
      "mapa.shared::cluster.u32 mbarrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [slot], {%3, %4}, "
      "[mbarrier];\n"
      "}" ::"r"(shared_address(slot)),
      "r"(shared_address(mbarrier)), "r"(rank), "f"(value.x), "f"(value.y)
      : "memory");
#endif
}

// `parity` alternates, from 0, with each round of this mbarrier.
FUSEDNORM_DEVICE void wait_for_phase(MBarrier* mbarrier, int parity) {
#if __CUDA_ARCH__ >= 900
  uint32_t arrived;
  do {
    asm volatile(
        "{\n"
        ".reg .pred arrived;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 arrived, [%1], %2;\n"
        "selp.u32 %0, 1, 0, arrived;\n"
        "}"
        : "=r"(arrived)
        : "r"(shared_address(mbarrier)), "r"(parity)
        : "memory");
  } while (!arrived);
#endif
}

}  // namespace fusednorm::arch
