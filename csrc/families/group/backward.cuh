// The backward group kernels. Let n be the normalised input, and g the gradient of the activation's
// input. Every gradient follows from three sums over each channel of each sample: those of g * n,
// of g and of n.
#pragma once

#include "device/activations.cuh"
#include "device/moments.cuh"
#include "families/group/schedule.cuh"
#include "families/group/slab.cuh"

namespace fusednorm {

// What backward needs to know about one channel of one sample.
struct ChannelTerms {
  Moments moments;
  float gain, offset;
  float2 means;  // These are its group's, as Moments::input_gradient takes them.
};

FUSEDNORM_DEVICE ChannelTerms terms_of(const ChannelStages& stages, float2 stats, float2 means) {
  return {{stats.x - stages.mean_shift, stats.y}, stages.gain, stages.offset, means};
}

// Rebuilds n and g from x and the output's gradient, and calls visit(vector, n, g) for each of the
// thread's vectors.
template <class P, class Tile, int K, class Visit>
FUSEDNORM_DEVICE void for_each_gradient(const GroupParams& p, const Tile& tile,
                                        const ChannelTerms (&own)[K], Visit visit) {
  constexpr int N = P::kSize;
  const auto one = [&](int v, const Options& options) {
    const Values<N> values = tile.read(p.x, v);
    const auto n = tabulate<N>([&](int i) { return own[i % K].moments.normalise(values[i]); });
    const auto y =
        tabulate<N>([&](int i) { return fmaf(n[i], own[i % K].gain, own[i % K].offset); });
    visit(v, n, activation_gradient<P>(tile.read(p.grad_out, v), y, options));
  };
  const auto with_known = [&](const Options& options) {
    tile.for_each_vector([&](int v) { one(v, options); });
  };
  if (with_common_activation<Tile>(p.options, with_known)) return;
  tile.template for_each_vector<1>([&](int v) { one(v, p.options); });
}

// A thread's part of the three sums, for each of its K channels.
template <int K>
struct GradientSums {
  float2 of_gradient[K] = {};  // These are the sums of g and of g * n.
  float2 of_normed[K] = {};    // The sum of n is a pair only because the reductions take pairs.

  template <int N>
  FUSEDNORM_DEVICE void add(const Values<N>& n, const Values<N>& g) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      add_gradient_terms(of_gradient[i % K], g[i], n[i]), of_normed[i % K].x += n[i];
  }
};

template <class P, class Tile, int K>
FUSEDNORM_DEVICE void store_input_gradient(const GroupParams& p, const Tile& tile,
                                           const ChannelTerms (&own)[K]) {
  for_each_gradient<P>(p, tile, own, [&](int v, auto n, auto g) {
    const auto grad = tabulate<P::kSize>([&](int i) {
      const ChannelTerms& terms = own[i % K];
      return terms.moments.input_gradient(g[i] * terms.gain, n[i], terms.means);
    });
    tile.store(p.out, v, grad);
  });
}

// The gradient of pre_bias is the input's gradient, summed over a channel's `positions`.
template <class Real>
FUSEDNORM_DEVICE float pre_bias_gradient(Real gain, Real rstd, Real mean_of_grad,
                                         Real mean_of_product, Real sum_of_grad, Real sum_of_normed,
                                         Real positions) {
  return (gain * sum_of_grad - mean_of_grad * positions - mean_of_product * sum_of_normed) * rstd;
}

// Stores one of a channel's sums for finalize. That reads whole vectors, so the last channel also
// zeroes the padding after it.
FUSEDNORM_DEVICE void store_channel_sum(const GroupParams& p, ColumnSum which, uint32_t block,
                                        uint32_t channel, float sum) {
  float* sums = arch::as_global(p.sums.of_block(which, block));
  sums[channel] = sum;
#pragma unroll 1
  for (int c = p.channels; channel + 1 == p.channels && c < p.sums.pitch; ++c) sums[c] = 0.f;
}

// The one-visit kernel. The blocks of a cluster exchange only their groups' sums. Each leaves its
// own sums for each channel, and finalize adds those up.
//
// No block has 640 threads. That bound holds the channels-last kernel to 96 registers, and the
// further blocks that then fit on a multiprocessor gain more in large batches than its spills cost.
template <class P, bool kChannelsLast>
FUSEDNORM_KERNEL(kChannelsLast ? 640 : kMostSlabThreads, kChannelsLast ? 1 : 2)
group_slab_backward(FUSEDNORM_PARAMS(GroupParams) p) {
  constexpr int K = Slab<P, kChannelsLast>::kChannels;
  const Slab<P, kChannelsLast> slab(p);
  const auto served = [&]() -> ChannelTerms& { return slab.template served_entry<ChannelTerms>(); };
  slab.template fetch<true>();
  if (slab.serves) {
    const float2 stats = arch::as_global(reinterpret_cast<const float2*>(p.stats))[slab.group()];
    served() = terms_of(slab.look_up(true), stats, {});
  }
  slab.settle();

  ChannelTerms own[K];
#pragma unroll
  for (int k = 0; k < K; ++k) own[k] = slab.template column_entry<ChannelTerms>(k);
  GradientSums<K> sums;
  for_each_gradient<P>(
      p, slab, own, [&](int v, auto n, auto g) { sums.add(slab.masked(v, n), slab.masked(v, g)); });
  slab.share(0, sums.of_gradient);
  if (p.pre_bias) slab.share(1, sums.of_normed);
  const float2 total = slab.sum_over_group(
      0, [&](int channel) { return slab.template entry<ChannelTerms>(channel).gain; });
  const float2 means{total.x * p.slab.inverse_group_size, total.y * p.slab.inverse_group_size};
  if (slab.serves) served().means = means;
  arch::sync_block();

  if (slab.serves) {
    const uint32_t block = slab.sample * gridDim.y + blockIdx.y;
    const float2 of_channel = slab.sum_over_channel(0);
    store_channel_sum(p, kGradSum, block, slab.served, of_channel.x);
    store_channel_sum(p, kNormedSum, block, slab.served, of_channel.y);
    if (p.pre_bias) {
      const ChannelTerms& terms = served();
      store_channel_sum(
          p, kPreBiasSum, block, slab.served,
          pre_bias_gradient<float>(terms.gain, terms.moments.rstd, means.x, means.y, of_channel.x,
                                   slab.sum_over_channel(1).x, slab.positions));
    }
  }
  if (!p.out) return;
  const auto output = slab.for_output();
#pragma unroll
  for (int k = 0; k < K; ++k) own[k] = output.template column_entry<ChannelTerms>(k);
  store_input_gradient<P>(p, output, own);
  output.flush();
}

// The rest of this file is the two-visit kernel.

// Loads a tile, and finds the terms of the thread's channels. `kLast` says that this is the last
// time that the tile is read, and `means()` returns those of the served channel's group.
template <bool kLast, class Tile, class Means>
FUSEDNORM_DEVICE void load_tile(const GroupParams& p, const Tile& tile, Means means,
                                ChannelTerms (&own)[Tile::kChannels]) {
  tile.template fetch<true, kLast>();
  const float2 stats = tile.of_group(p.stats);
  const ChannelStages served(p, tile.sample, tile.served);
  tile.spread(terms_of(served, stats, means()), own);
  tile.settle();
}

// The first visit leaves each segment's three sums as its partial.
template <class P, class Tile>
FUSEDNORM_DEVICE void reduce_gradient(const GroupParams& p, const Tile& tile) {
  ChannelTerms own[Tile::kChannels];
  load_tile<false>(p, tile, [] { return float2{}; }, own);
  GradientSums<Tile::kChannels> sums;
  for_each_gradient<P>(p, tile, own, [&](int, auto n, auto g) { sums.add(n, g); });
  tile.sum_over_segment(sums.of_gradient);
  if (p.pre_bias) tile.sum_over_segment(sums.of_normed);
  tile.template store_partials<float4>([&](int k) {
    return float4{sums.of_gradient[k].x, sums.of_gradient[k].y, sums.of_normed[k].x, 0.f};
  });
}

// Merges a group's partials. It stores the group's two means for the second visit, and each
// channel's sums for finalize.
FUSEDNORM_DEVICE void merge_gradient(const GroupParams& p, const Team& team) {
  const uint32_t lane = team.thread & (p.merge_lanes - 1), lane_bits = __ffs(p.merge_lanes) - 1;
  const auto normed_sum = [&](uint32_t channel) -> float& {
    return arch::as_global(p.normed_sums)[int64_t{team.sample} * p.channels + channel];
  };
  const auto for_each_channel = [&](auto visit) {
#pragma unroll 1
    for (uint32_t first = 0; first < team.channels; first += p.merge_threads >> lane_bits) {
      const uint32_t own = first + (team.thread >> lane_bits);
      visit(team.first_channel + own, own < team.channels);
    }
  };
  double of_grad = 0, of_product = 0;
  for_each_channel([&](uint32_t channel, bool exists) {
    const float4* partials = arch::as_global(reinterpret_cast<const float4*>(p.partials)) +
                             (int64_t{team.sample} * p.channels + channel) * p.segments.value;
    float2 sums{0.f, 0.f}, normed{0.f, 0.f};
    const float gain = ChannelStages(p, team.sample, exists ? channel : 0).gain;
    for_each_partial(partials, lane, exists ? p.segments.value : 0, p.merge_lanes,
                     [&](uint32_t, float4 partial) {
                       sums = sums + float2{partial.x, partial.y}, normed.x += partial.z;
                     });
    sums = reduce_lanes(sums, p.merge_lanes, Sum{}),
    normed = reduce_lanes(normed, p.merge_lanes, Sum{});
    if (!exists || lane > 0) return;
    store_channel_sum(p, kGradSum, team.sample, channel, sums.x);
    store_channel_sum(p, kNormedSum, team.sample, channel, sums.y);
    normed_sum(channel) = normed.x;
    of_grad += double{gain} * sums.x, of_product += double{gain} * sums.y;
  });
  const double count = static_cast<double>(p.group_channels.value) * p.positions;
  of_grad = sum_over_team(p, of_grad) / count, of_product = sum_over_team(p, of_product) / count;
  if (team.thread == 0 && team.channels > 0) {
    arch::as_global(reinterpret_cast<float2*>(p.means))[team.group] = {
        static_cast<float>(of_grad), static_cast<float>(of_product)};
  }
  if (!p.pre_bias) return;
  for_each_channel([&](uint32_t channel, bool exists) {
    if (!exists || lane > 0) return;
    const float gradient = pre_bias_gradient<double>(
        ChannelStages(p, team.sample, channel).gain, arch::as_global(p.stats)[2 * team.group + 1],
        of_grad, of_product, arch::as_global(p.sums.of_block(kGradSum, team.sample))[channel],
        normed_sum(channel), p.positions);
    store_channel_sum(p, kPreBiasSum, team.sample, channel, gradient);
  });
}

// The second visit stores the input's gradient. `wait()` returns once the merge is done.
template <class P, class Tile, class Wait>
FUSEDNORM_DEVICE void apply_gradient(const GroupParams& p, const Tile& tile, Wait wait) {
  ChannelTerms own[Tile::kChannels];
  load_tile<true>(p, tile, [&] { return wait(), tile.of_group(p.means); }, own);
  store_input_gradient<P>(p, tile, own);
}

template <class P, bool kChannelsLast>
FUSEDNORM_KERNEL(kMostGroupThreads, kChannelsLast ? 2 : 4)
group_backward(FUSEDNORM_PARAMS(GroupParams) p) {
  using Tile = GroupTile<P, kChannelsLast>;
  run_schedule<Tile>(
      p, [&](const Tile& tile) { reduce_gradient<P>(p, tile); },
      [&](const Team& team) { merge_gradient(p, team); },
      [&](const Tile& tile, auto wait) { apply_gradient<P>(p, tile, wait); });
}

}  // namespace fusednorm
