// The column kernels, which normalise a dimension that is not the contiguous one, such as the
// channels of NCHW. access/strip.cuh has their thread layout.
#pragma once

#include "access/unaligned_strip.cuh"
#include "device/assignment.cuh"
#include "device/moments.cuh"
#include "device/ring.cuh"
#include "families/column/channel_sums.cuh"
#include "stages/pipeline.cuh"

namespace fusednorm {

template <int N>
FUSEDNORM_DEVICE Values<N> normalise(const Values<N>& x, const Moments (&moments)[N]) {
  return tabulate<N>([&](int i) { return moments[i].normalise(x[i]); });
}

// The weight or the bias, as apply_affine takes them.
template <class Strip>
struct ChannelParameter {
  const Operand& operand;

  FUSEDNORM_DEVICE explicit operator bool() const { return bool(operand); }
  FUSEDNORM_DEVICE auto operator()(const Coordinate& at) const {
    return Strip::load({operand, operand.data}, at);
  }
};

// Finds the moments of the thread's rows, and stores them if they are wanted. Every thread of the
// cluster must call this.
template <class Strip, class Input>
FUSEDNORM_DEVICE void column_moments(const ForwardParams& p, const Strip& strip,
                                     ForwardStages<Strip>& stages, ColumnReducer& reducer,
                                     Input input, Moments (&moments)[Strip::N]) {
  constexpr int N = Strip::N;
  // One thread settles each row. It tells the others (mean, rstd), or (pivot, -zoom) for a retry.
  float2 verdicts[N];
  MomentFinder finder;
  Moments found;
  bool retry = true;
  const auto pass = [&](bool last, auto deviation) {
    float2 sums[N] = {};
    strip.for_each_channel([&](const Coordinate& at) {
      const Values<N> values = input(at);
#pragma unroll
      for (int i = 0; i < N; ++i) MomentFinder::add(sums[i], deviation(i, values[i]));
    });
    reducer.sum(sums, [&](float2 total) {
      retry = retry && finder.refine(total, p, p.options.centre, found) && !last;
      const Moments applied = applied_moments(stages, found);
      return retry ? float2{finder.pivot, -finder.zoom} : float2{applied.mean, applied.rstd};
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
  if (p.stats && blockIdx.y == 0 && threadIdx.y < N && strip.has_row(threadIdx.y)) {
    store_moments(strip.stats(threadIdx.y), found, p.options.centre);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) moments[i] = {verdicts[i].x, verdicts[i].y};
}

template <class Strip>
FUSEDNORM_KERNEL(kMaxForwardThreads, 1)
column_forward(FUSEDNORM_PARAMS(ForwardParams) p) {
  constexpr int N = Strip::N;
  const Strip strip(p, blockIdx.x, 0);
  const Cursor out = strip.cursor(p.out);
  arch::wait_for_previous_kernel(), arch::admit_next_kernel();
  strip.template fetch<24>(p.x);
  arch::end_copy_batch();
  ColumnReducer reducer(p);
  arch::wait_for_copies(0);
  strip.settle();

  refuse_row_hooks(p, strip);
  ForwardStages<Strip> stages(p, strip);
  const auto before = stages.composed([](auto& stage) { return stage.before(); });
  const auto input = [&](const Coordinate& at) { return before(strip.read(p.x, at), at); };
  Moments moments[N];
  column_moments(p, strip, stages, reducer, input, moments);
  const auto after = stages.composed([](auto& stage) { return stage.after(); });
  const ChannelParameter<Strip> weight{p.weight}, bias{p.bias};
  strip.for_each_channel([&](const Coordinate& at) {
    const Values<N> normed = scaled(stages, normalise(input(at), moments));
    const Values<N> y = apply_affine<Strip>(normed, p, weight, bias, at);
    strip.write(out, at, round_result<Strip>(after(y, at), p));
  });
  strip.finish_result(out);
}

// Collects one channel's terms of a stage's column sum. These kernels have room for only one such
// sum, which is kPreBiasSum.
struct ChannelTerm {
  float total = 0.f;

  template <int N>
  FUSEDNORM_DEVICE void add_to_columns(ColumnSum, const Values<N>& terms) {
#pragma unroll
    for (int i = 0; i < N; ++i) total += terms[i];
  }
};

// `conclude` turns a row's sums into its means. It runs between the tile's two barriers, in the
// threads whose threadIdx.y is below N.
template <class Strip, class Conclude>
FUSEDNORM_DEVICE void column_backward_tile(const BackwardParams& p, const Strip& strip,
                                           const Moments (&moments)[Strip::N],
                                           const ChannelSums<Strip>& channels,
                                           ColumnReducer& reducer, Conclude conclude) {
  constexpr int N = Strip::N;
  constexpr unsigned kFeatures = Strip::kFeatures;
  using Stages = BackwardStages<Strip>;
  refuse_row_hooks(p, strip);
  // Returns a function of a coordinate. It rebuilds n, the gradient of n * weight + bias and the
  // gradient of n, and hands them to `visit`.
  const auto pass = [&](auto visit) {
    return [&, visit](const Coordinate& at) {
      const BackwardVector<Strip> here{p, strip, at};
      Stages stages;
      Values<N> x = here.read(p.x), grad = here.read(p.grad_out);
      stages.each([&](auto& stage) { x = stage.recompute(here, x); });
      const Values<N> normed = normalise(x, moments), weight = splat<N>(channels.weight(at.column));
      const auto affine = [&] {
        const Values<N> bias = p.bias ? strip.load({p.bias, p.bias.data}, at) : splat<N>(0.f);
        return multiply_add(normed, weight, bias);
      };
      stages.each_reversed([&](auto& stage) { grad = stage.through_after(here, grad, affine); });
      return visit(normed, grad, grad * weight, here, stages, affine);
    };
  };

  strip.settle();
  float2 sums[N] = {};
  channels.add(strip, kNormedSum,
               pass([&](Values<N> normed, Values<N> grad_out, Values<N> grad, auto&, auto&, auto&) {
                 float2 channel{0.f, 0.f};
#pragma unroll
                 for (int i = 0; i < N; ++i) {
                   add_gradient_terms(sums[i], grad[i], normed[i]);
                   add_gradient_terms(channel, grad_out[i], normed[i]);
                 }
                 return float2{gathers(kFeatures, kGradSum) ? channel.x : 0.f, channel.y};
               }));
#pragma unroll
  for (int i = 0; i < N && !(kFeatures & kCentre); ++i) sums[i].x = 0.f;
  reducer.sum(sums, conclude);
  if (!p.grad.x && !channels.gathers_pre_bias()) return;

  const Cursor grad_x = strip.cursor(p.grad.x);
  channels.add(strip, kPreBiasSum,
               pass([&](Values<N> normed, Values<N>, Values<N> grad,
                        const BackwardVector<Strip>& here, Stages& stages, auto affine) {
                 grad = tabulate<N>([&](int i) {
                   const float2 means{kFeatures & kCentre ? sums[i].x : 0.f, sums[i].y};
                   return moments[i].input_gradient(grad[i], normed[i], means);
                 });
                 ChannelTerm channel;
                 stages.each_reversed([&](auto& stage) {
                   grad = stage.through_before(here, grad, affine, channel);
                 });
                 if (!gathers(kFeatures, kPreBiasSum) || p.grad.x)
                   strip.write(grad_x, here.at, grad);
                 return float2{channel.total, 0.f};
               }));
  if (p.grad.x) strip.finish_result(grad_x);
}

template <class Strip>
FUSEDNORM_KERNEL(kMaxBackwardThreads, 1)
column_backward(FUSEDNORM_PARAMS(BackwardParams) p) {
  constexpr int N = Strip::N;
  const Assignment own(p);
  const auto strip_at = [&](int step, int buffer) {
    return Strip(p, own.crew.first_row + own.slice + step * own.crew.step_rows.value, buffer);
  };
  // One thread loads a row's statistics, a tile ahead, and hands them over in shared memory.
  auto* shared_moments = reinterpret_cast<Moments*>(arch::shared_memory() + p.shared.extra_offset);
  Moments loaded{};
  const auto load = [&](int step) {
    if (threadIdx.y >= N) return;
    const Strip strip = strip_at(step, 0);
    loaded = load_moments(arch::as_global(strip.stats(threadIdx.y)), p.options.centre);
    if (Strip::kIsUnaligned && !strip.has_row(threadIdx.y)) loaded = {};  // Then it adds to no sum.
  };
  const auto hand_over = [&] {
    shared_moments[thread_in_block()] = applied_moments<Strip>(p, loaded);
  };
  const ChannelSums<Strip> channels(p);

  arch::wait_for_previous_kernel();
  load(0);
  channels.start();
  if (threadIdx.y < N) hand_over();
  ColumnReducer reducer(p);
  arch::sync_block();
  run_ring<false>(
      p, own.steps_from(own.slice),
      [&](int step, int buffer) {
        const Strip strip = strip_at(step, buffer);
        strip.template fetch<48>(p.x), strip.template fetch<48>(p.grad_out);
      },
      [] {},
      [&](int step, int buffer) {
        Moments moments[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          moments[i] = shared_moments[i * blockDim.x + threadIdx.x];
          if (!Strip::has(kCentre)) moments[i].mean = 0.f;
        }
        const Moments saved = loaded;
        load(step + 1);
        column_backward_tile(
            p, strip_at(step, buffer), moments, channels, reducer, [&](float2 total) {
              hand_over();
              return through_moments<Strip>(p, saved, gradient_means(total, p, p.options.centre));
            });
      });
  channels.finish();
}

}  // namespace fusednorm
