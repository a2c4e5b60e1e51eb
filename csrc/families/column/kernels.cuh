// Normalising a dimension that is not the contiguous one, such as the channels of NCHW.
#pragma once

#include "access/strip.cuh"
#include "device/moments.cuh"
#include "device/ring.cuh"
#include "families/column/channel_sums.cuh"
#include "stages/pipeline.cuh"

namespace fusednorm {

template <int N>
FUSEDNORM_DEVICE Values<N> normalise(const Values<N>& x, const Moments (&moments)[N]) {
  return tabulate<N>([&](int i) { return moments[i].normalise(x[i]); });
}

// Also stores them, if they are wanted. Every thread of the block must call this.
template <class Strip>
FUSEDNORM_DEVICE void column_moments(const KernelParams& p, const Strip& strip,
                                     Moments (&moments)[Strip::N]) {
  constexpr int N = Strip::N;
  // One thread settles each row. It tells the others (mean, rstd), or (pivot, -zoom) for a retry.
  float2 verdicts[N];
  MomentFinder finder;
  Moments found;
  bool retry = true;
  const auto pass = [&](bool last, auto deviation) {
    float2 sums[N] = {};
    strip.for_each_channel([&](const Coordinate& at) {
      const Values<N> values = strip.read(p.x, at);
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
  if (p.stats && threadIdx.y < N && strip.has(threadIdx.y)) {
    store_moments(strip.stats(threadIdx.y), found, p.options.centre);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) moments[i] = {verdicts[i].x, verdicts[i].y};
}

template <class Strip, unsigned kStages>
FUSEDNORM_KERNEL(kMaxForwardThreads, 1)
column_forward(FUSEDNORM_PARAMS(ForwardParams) p) {
  using P = typename Strip::Pack;
  constexpr int N = Strip::N;
  const Strip strip(p, blockIdx.x, 0);
  arch::wait_for_previous_kernel(), arch::admit_next_kernel();
  strip.fetch(p.x);
  arch::end_copy_batch();
  arch::wait_for_copies(0);

  Moments moments[N];
  column_moments(p, strip, moments);
  const auto out = strip.cursor(p.out);
  const auto after = typename Pipeline<Strip, kStages>::Stages().composed(
      [&](auto& stage) { return stage.after(p, strip); });
  strip.for_each_channel([&](const Coordinate& at) {
    const Values<N> y = apply_affine<P>(
        normalise(strip.read(p.x, at), moments), p,
        [&] { return strip.load({p.weight, p.weight.data}, at); },
        [&] { return strip.load({p.bias, p.bias.data}, at); });
    strip.write(out, at, round_result<P>(after(y, at), p));
  });
}

// `hand_over` runs between the tile's two barriers, in the threads whose threadIdx.y is below N.
template <unsigned kStages, class Strip, class HandOver>
FUSEDNORM_DEVICE void column_backward_tile(const BackwardParams& p, const Strip& strip,
                                           const Moments (&moments)[Strip::N],
                                           const ChannelSums& channels, HandOver hand_over) {
  constexpr int N = Strip::N;
  // The gradient of n * weight + bias.
  const auto gradient = [&](const Coordinate& at, const Values<N>& normed) {
    const auto affine = [&] {
      const Values<N> weighted = normed * splat<N>(channels.weight(at.column));
      return p.bias ? weighted + strip.load({p.bias, p.bias.data}, at) : weighted;
    };
    Values<N> grad = strip.mask(strip.read(p.grad_out, at));
    typename Pipeline<Strip, kStages>::Stages().each_reversed(
        [&](auto& stage) { grad = stage.through_after({p, strip, at}, grad, affine); });
    return grad;
  };

  float2 sums[N] = {};
  channels.add(strip, [&](const Coordinate& at) {
    const Values<N> normed = normalise(strip.read(p.x, at), moments);
    const Values<N> grad_out = gradient(at, normed);
    const Values<N> grad = grad_out * splat<N>(channels.weight(at.column));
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
  if (!p.grad.x) return;

  const auto grad_x = strip.cursor(p.grad.x);
  strip.for_each_channel([&](const Coordinate& at) {
    const Values<N> normed = normalise(strip.read(p.x, at), moments);
    const Values<N> grad = gradient(at, normed) * splat<N>(channels.weight(at.column));
    strip.write(grad_x, at, tabulate<N>([&](int i) {
                  return moments[i].input_gradient(grad[i], normed[i], sums[i]);
                }));
  });
}

template <class Strip, unsigned kStages>
FUSEDNORM_KERNEL(kMaxBackwardThreads, 1)
column_backward(FUSEDNORM_PARAMS(BackwardParams) p) {
  constexpr int N = Strip::N;
  const uint32_t tiles = (p.shape.rows + blockDim.x * N - 1) / (blockDim.x * N);
  const auto strip_at = [&](int step, int stage) {
    return Strip(p, blockIdx.x + step * gridDim.x, stage);
  };
  // One thread loads a row's statistics, a tile ahead, and hands them over in shared memory.
  auto* shared_moments = reinterpret_cast<Moments*>(arch::shared_memory() + p.shared.extra_offset);
  Moments loaded;
  const auto load = [&](int step) {
    if (threadIdx.y >= N) return;
    loaded = load_moments(arch::as_global(strip_at(step, 0).stats(threadIdx.y)), p.options.centre);
  };
  const auto hand_over = [&] { shared_moments[thread_in_block()] = loaded; };
  const ChannelSums channels(p);

  arch::wait_for_previous_kernel();
  load(0);
  channels.start();
  if (threadIdx.y < N) hand_over();
  arch::sync_block();
  run_ring<false>(
      p, (tiles - blockIdx.x + gridDim.x - 1) / gridDim.x,
      [&](int step, int stage) {
        const Strip strip = strip_at(step, stage);
        strip.fetch(p.x), strip.fetch(p.grad_out);
      },
      [] {},
      [&](int step, int stage) {
        Moments moments[N];
#pragma unroll
        for (int i = 0; i < N; ++i) moments[i] = shared_moments[i * blockDim.x + threadIdx.x];
        load(step + 1);
        column_backward_tile<kStages>(p, strip_at(step, stage), moments, channels, hand_over);
      });
  channels.finish();
}

}  // namespace fusednorm
