// Normalising a dimension that is not the contiguous one, such as the channels of NCHW. Here a
// vector holds one column of N adjacent rows. Blocks are (lanes along the rows, threads per row).
#pragma once

#include "device/channel_sums.cuh"
#include "device/moments.cuh"
#include "device/reduce.cuh"
#include "device/ring.cuh"
#include "device/stages.cuh"

namespace fusednorm {

// One thread's share of a tile: N rows, and every blockDim.y-th channel of them.
template <class P>
class Strip {
 public:
  static constexpr int N = P::kSize;

  FUSEDNORM_DEVICE Strip(const KernelParams& p, uint32_t tile, int stage)
      : p_(p),
        first_row_((tile * blockDim.x + threadIdx.x) * N),
        index_(p.shape.locate(exists() ? first_row_ : 0)),
        slots_(first_slot(p, lane_in_warp()) + stage * p.shared.stage_bytes) {}

  FUSEDNORM_DEVICE bool exists() const { return first_row_ < p_.shape.rows; }
  FUSEDNORM_DEVICE char* stats(int row) const {
    return p_.stats.row(index_) + row * p_.stats.row_strides[kRowDims - 1];
  }

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_channel(Visit visit) const {
    const int width = exists() ? p_.shape.width : 0;
    // Without staging, only unrolling puts several loads in flight.
#pragma unroll(N == 1 ? 8 : 2)
    for (int v = 0, channel = threadIdx.y; channel < width; ++v, channel += blockDim.y) {
      visit(Spot{v, channel, width - channel});
    }
  }

  // To be made before a loop over the channels, not in it.
  FUSEDNORM_DEVICE Cursor cursor(const Operand& operand) const {
    return {operand, arch::keep_global(operand.row(index_))};
  }

  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    if constexpr (N > 1) {
      const Cursor from = cursor(operand);
      for_each_channel([&](const Spot& spot) {
        P::copy_async(slot(operand, spot), address(from, spot), operand.dtype);
      });
    }
  }

  FUSEDNORM_DEVICE Values<N> read(const Cursor& from, const Spot& spot) const {
    const DType dtype = from.operand.dtype;
    // Single elements are too small to copy asynchronously, and are reread through the caches.
    return P::unpack(N > 1 ? *slot(from.operand, spot) : P::load(address(from, spot), dtype),
                     dtype);
  }

  FUSEDNORM_DEVICE void write(const Cursor& to, const Spot& spot, const Values<N>& values) const {
    P::store(address(to, spot), P::pack(values, to.operand.dtype), to.operand.dtype);
  }

  // A function that reads a channel's weight or bias.
  static FUSEDNORM_DEVICE auto parameter(const Operand& operand, const Spot& spot) {
    return [&] { return splat<N>(load_element(operand, operand.data, spot.column)); };
  }

 private:
  static FUSEDNORM_DEVICE char* address(const Cursor& cursor, const Spot& spot) {
    return cursor.start + static_cast<unsigned>(spot.column) * cursor.operand.column_stride;
  }
  FUSEDNORM_DEVICE Bits* slot(const Operand& operand, const Spot& spot) const {
    return reinterpret_cast<Bits*>(slots_ + operand.slot) + spot.vector * kWarpSize;
  }

  const KernelParams& p_;
  uint32_t first_row_;
  RowIndex index_;
  char* slots_;
};

template <int N>
FUSEDNORM_DEVICE Values<N> normalise(const Values<N>& x, const Moments (&moments)[N]) {
  return tabulate<N>([&](int i) { return moments[i].normalise(x[i]); });
}

// Also stores them, if they are wanted. Every thread of the block must call this.
template <class P>
FUSEDNORM_DEVICE void column_moments(const KernelParams& p, const Strip<P>& strip, const Cursor& x,
                                     Moments (&moments)[P::kSize]) {
  constexpr int N = P::kSize;
  // One thread settles each row. It tells the others (mean, rstd), or (pivot, -zoom) for a retry.
  float2 verdicts[N];
  MomentFinder finder;
  Moments found;
  bool retry = true;
  const auto pass = [&](bool last, auto deviation) {
    float2 sums[N] = {};
    strip.for_each_channel([&](const Spot& spot) {
      const Values<N> values = strip.read(x, spot);
#pragma unroll
      for (int i = 0; i < N; ++i) MomentFinder::add(sums[i], deviation(i, values[i]));
    });
    sum_over_channels(sums, [&](float2 total) {
      retry = retry && finder.refine(total, p, found) && !last;
      return retry ? float2{finder.pivot, -finder.zoom} : float2{found.mean, found.rstd};
    });
    bool again = false;
#pragma unroll
    for (int i = 0; i < N; ++i) verdicts[i] = sums[i], again |= sums[i].y < 0.f;
    // Each warp spans all the lanes, so the vote is the same in all of them.
    return arch::any_in_warp(again);
  };
  bool again = pass(false, [](int, float value) { return value; });
#pragma unroll 1
  for (int i = 1; again; ++i) {
    again = pass(i == MomentFinder::kMaxRetries, [&](int row, float value) {
      return MomentFinder{-verdicts[row].y, verdicts[row].x}.deviation(value);
    });
  }
  if (p.stats && strip.exists() && threadIdx.y < N) {
    store_moments(strip.stats(threadIdx.y), found, p.options.centre);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) moments[i] = {verdicts[i].x, verdicts[i].y};
}

template <class P>
FUSEDNORM_KERNEL(kMaxForwardThreads, 1)
column_forward(FUSEDNORM_PARAMS(ForwardParams) p) {
  constexpr int N = P::kSize;
  const Strip<P> strip(p, blockIdx.x, 0);
  arch::wait_for_previous_kernel(), arch::admit_next_kernel();
  strip.fetch(p.x);
  arch::end_copy_batch();
  arch::wait_for_copies(0);

  const Cursor x = strip.cursor(p.x);
  Moments moments[N];
  column_moments(p, strip, x, moments);
  const Cursor out = strip.cursor(p.out);
  strip.for_each_channel([&](const Spot& spot) {
    const Values<N> y =
        apply_affine<P>(normalise(strip.read(x, spot), moments), p, strip.parameter(p.weight, spot),
                        strip.parameter(p.bias, spot));
    strip.write(out, spot, round_result<P>(y, p));
  });
}

// `hand_over` runs between the tile's two barriers, in the threads whose threadIdx.y is below N.
template <class P, class HandOver>
FUSEDNORM_DEVICE void column_backward_tile(const BackwardParams& p, const Strip<P>& strip,
                                           const Moments (&moments)[P::kSize],
                                           const ChannelSums<P::kSize>& channels, bool first_tile,
                                           HandOver hand_over) {
  constexpr int N = P::kSize;
  const Cursor x = strip.cursor(p.x), upstream = strip.cursor(p.grad_out);
  const auto grad_normed = [&](const Spot& spot) {
    return strip.read(upstream, spot) * splat<N>(channels.weight(spot.column));
  };

  float2 sums[N] = {};
  channels.add(strip, first_tile, [&](const Spot& spot) {
    const Values<N> normed = normalise(strip.read(x, spot), moments);
    const Values<N> grad_out = strip.read(upstream, spot), grad = grad_normed(spot);
    float2 channel{0.f, 0.f};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      add_gradient_terms(sums[i], grad[i], normed[i]);
      add_gradient_terms(channel, grad_out[i], normed[i]);
    }
    return channel;
  });
  sum_over_channels(sums, [&](float2 total) {
    hand_over();
    return gradient_means(total, p, p.options.centre);
  });
  if (!p.grad_x) return;

  const Cursor grad_x = strip.cursor(p.grad_x);
  strip.for_each_channel([&](const Spot& spot) {
    const Values<N> normed = normalise(strip.read(x, spot), moments), grad = grad_normed(spot);
    strip.write(grad_x, spot, tabulate<N>([&](int i) {
                  return moments[i].input_gradient(grad[i], normed[i], sums[i]);
                }));
  });
}

template <class P>
FUSEDNORM_KERNEL(kMaxBackwardThreads, 1)
column_backward(FUSEDNORM_PARAMS(BackwardParams) p) {
  constexpr int N = P::kSize;
  const uint32_t tiles = (p.shape.rows + blockDim.x * N - 1) / (blockDim.x * N);
  const auto strip_at = [&](int step, int stage) {
    return Strip<P>(p, blockIdx.x + step * gridDim.x, stage);
  };
  // One thread loads a row's statistics, a tile ahead, and hands them over in shared memory.
  auto* shared_moments = reinterpret_cast<Moments*>(arch::shared_memory() + p.shared.extra_offset);
  Moments loaded;
  const auto load = [&](int step) {
    if (threadIdx.y >= N) return;
    loaded = load_moments(arch::as_global(strip_at(step, 0).stats(threadIdx.y)), p.options.centre);
  };
  const auto hand_over = [&] { shared_moments[thread_in_block()] = loaded; };
  const ChannelSums<N> channels(p);

  arch::wait_for_previous_kernel();
  load(0);
  channels.start();
  if (threadIdx.y < N) hand_over();
  arch::sync_block();
  run_ring<false>(
      p, (tiles - blockIdx.x + gridDim.x - 1) / gridDim.x,
      [&](int step, int stage) {
        const Strip<P> strip = strip_at(step, stage);
        strip.fetch(p.x), strip.fetch(p.grad_out);
      },
      [] {},
      [&](int step, int stage) {
        Moments moments[N];
#pragma unroll
        for (int i = 0; i < N; ++i) moments[i] = shared_moments[i * blockDim.x + threadIdx.x];
        load(step + 1);
        column_backward_tile(p, strip_at(step, stage), moments, channels, step == 0, hand_over);
      });
  channels.finish();
}

}  // namespace fusednorm
