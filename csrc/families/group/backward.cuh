// With g the gradient of the activation's input, three sums for each sample and channel give every
// gradient: those of g * n, of g and of n.
#pragma once

#include "device/activations.cuh"
#include "device/moments.cuh"
#include "families/group/schedule.cuh"

namespace fusednorm {

struct ChannelTerms {
  Moments moments;
  float gain, offset;
  float2 means;  // As Moments::input_gradient takes them.
};

// A tile's x and output gradient, from which both visits rebuild n and g.
template <class P, class Tile, bool kLast>
struct GroupGradient {
  static constexpr int N = P::kSize, K = Tile::kChannels;
  ChannelTerms own[K];

  // `means()` gives those of the served channel.
  template <class Means>
  FUSEDNORM_DEVICE GroupGradient(const GroupParams& p, const Tile& tile, Means means) {
    tile.template fetch<true, kLast>();
    const float2 stats = tile.of_group(p.stats);
    const ChannelAffine affine(p, tile.sample, tile.served, true);
    const Moments moments{stats.x - mean_shift(p, tile.sample, tile.served), stats.y};
    tile.spread(ChannelTerms{moments, affine.gain, affine.offset, means()}, own);
    tile.settle();
  }

  // Calls visit(vector number, n, g), once.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_vector(const GroupParams& p, const Tile& tile, Visit visit) {
    const auto one = [&](int v, const Options& options) {
      const Values<N> values = tile.read(p.x, v);
      const auto n = tabulate<N>([&](int i) { return own[i % K].moments.normalise(values[i]); });
      const auto y =
          tabulate<N>([&](int i) { return fmaf(n[i], own[i % K].gain, own[i % K].offset); });
      visit(v, n, activation_gradient<P>(tile.read(p.grad_out, v), y, options));
    };
    const auto unrolled = [&](const Options& options) {
      tile.for_each_vector([&](int v) { one(v, options); });
    };
    if (with_common_activation(p.options, unrolled)) return;
    tile.template for_each_vector<1>([&](int v) { one(v, p.options); });
  }
};

template <class P, class Tile>
FUSEDNORM_DEVICE void reduce_gradient(const GroupParams& p, const Tile& tile) {
  constexpr int K = Tile::kChannels;
  float2 sums[K] = {}, normed[K] = {};
  GroupGradient<P, Tile, false> gradient(p, tile, [] { return float2{}; });
  gradient.for_each_vector(p, tile, [&](int, auto n, auto g) {
#pragma unroll
    for (int i = 0; i < P::kSize; ++i)
      add_gradient_terms(sums[i % K], g[i], n[i]), normed[i % K].x += n[i];
  });
  tile.sum_over_segment(sums);
  if (p.pre_bias) tile.sum_over_segment(normed);
  tile.template store_partials<float4>(
      [&](int k) { return float4{sums[k].x, sums[k].y, normed[k].x, 0.f}; });
}

// Leaves the group's means, and each channel's sums for finalize.
FUSEDNORM_DEVICE void merge_gradient(const GroupParams& p, const Team& team) {
  const uint32_t lane = team.thread & (p.merge_lanes - 1), lane_bits = __ffs(p.merge_lanes) - 1;
  const auto sum = [&](ColumnSum which, uint32_t channel) -> float& {
    return arch::as_global(p.sums.of_block(which, team.sample))[channel];
  };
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
    const float gain = ChannelAffine(p, team.sample, exists ? channel : 0, true).gain;
    for_each_partial(partials, lane, exists ? p.segments.value : 0, p.merge_lanes,
                     [&](uint32_t, float4 partial) {
                       sums = sums + float2{partial.x, partial.y}, normed.x += partial.z;
                     });
    sums = reduce_lanes(sums, p.merge_lanes, Sum{}),
    normed = reduce_lanes(normed, p.merge_lanes, Sum{});
    if (!exists || lane > 0) return;
    sum(kGradSum, channel) = sums.x;
    sum(kNormedSum, channel) = sums.y;
    normed_sum(channel) = normed.x;
    // Finalize reads whole vectors, padding included.
    for (int c = p.channels; channel + 1 == p.channels && c < p.sums.pitch; ++c) {
      sum(kGradSum, c) = sum(kNormedSum, c) = sum(kPreBiasSum, c) = 0.f;
    }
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
    const double gain = ChannelAffine(p, team.sample, channel, true).gain;
    const double total =
        gain * sum(kGradSum, channel) - of_grad * p.positions - of_product * normed_sum(channel);
    sum(kPreBiasSum, channel) = total * arch::as_global(p.stats)[2 * team.group + 1];
  });
}

template <class P, class Tile, class Wait>
FUSEDNORM_DEVICE void apply_gradient(const GroupParams& p, const Tile& tile, Wait wait) {
  constexpr int K = Tile::kChannels;
  GroupGradient<P, Tile, true> gradient(p, tile, [&] { return wait(), tile.of_group(p.means); });
  gradient.for_each_vector(p, tile, [&](int v, auto n, auto g) {
    const auto grad = tabulate<P::kSize>([&](int i) {
      const ChannelTerms& own = gradient.own[i % K];
      return own.moments.input_gradient(g[i] * own.gain, n[i], own.means);
    });
    tile.store(p.out, v, grad);
  });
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
