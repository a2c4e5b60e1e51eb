// The forward group kernels. With n the normalisation over a group, they compute
//   activation((n(x + pre_bias) * weight + bias) * (scale + scale_offset) + shift).
#pragma once

#include "device/activations.cuh"
#include "device/moments.cuh"
#include "families/group/schedule.cuh"
#include "families/group/slab.cuh"

namespace fusednorm {

// All the stages before the activation come to (x - mean) * gain + offset.
struct alignas(16) ChannelMap {
  float mean, gain, offset;
};

FUSEDNORM_DEVICE ChannelMap map_of(const ChannelStages& stages, const Moments& of_group) {
  return {of_group.mean - stages.mean_shift, stages.gain * of_group.rstd, stages.offset};
}

// Computes and stores the output for the thread's vectors, given the maps of its channels.
template <class P, class Tile, int K>
FUSEDNORM_DEVICE void store_output(const GroupParams& p, const Tile& tile,
                                   const ChannelMap (&own)[K]) {
  constexpr int N = P::kSize;
  const Rounding& r = p.rounding;
  const auto affine = [&](int v) {
    const Values<N> values = tile.read(p.x, v);
    return tabulate<N>([&](int i) {
      return fmaf(values[i] - own[i % K].mean, own[i % K].gain, own[i % K].offset);
    });
  };
  const auto finish = [&](int v, const Values<N>& y, const Options& options) {
    const Values<N> result = activate<P>(P::round(y, r.result), options);
    tile.store(p.out, v, P::kStorage == kMixed ? P::round(result, r.result) : result);
  };
  const auto folded = [&](const Options& options) {
    tile.for_each_vector([&](int v) { finish(v, affine(v), options); });
  };
  if (!modulates_apart(p) && with_common_activation<Tile>(p.options, folded)) return;
  tile.template for_each_vector<1>([&](int v) {
    Values<N> y = affine(v);
    if (modulates_apart(p)) {
      const auto factor =
          P::round(tile.values_of(p.scale) + p.options.scale_offset, p.modulate.factor_rounding);
      y = P::round(P::round(y, r.affine) * factor, p.modulate.product_rounding) +
          tile.values_of(p.shift);
    }
    finish(v, y, p.options);
  });
}

// What a slab's serving thread tells its column. The first two members are for the next pass of the
// statistics, and the map is for the output.
struct SlabChannel {
  MomentFinder finder;
  float zoomed_shift;
  ChannelMap map;
};

// The one-visit kernel. It finds a group's statistics as the row kernels find a row's: in one pass
// over shared memory, and in more only where that one would be inaccurate.
template <class P, bool kChannelsLast>
FUSEDNORM_KERNEL(kMostSlabThreads, 2)
group_slab_forward(FUSEDNORM_PARAMS(GroupParams) p) {
  constexpr int N = P::kSize, K = Slab<P, kChannelsLast>::kChannels;
  const Slab<P, kChannelsLast> slab(p);
  slab.template fetch<false>();
  ChannelStages served;
  MomentFinder finder;
  if (slab.serves) {
    served = slab.look_up(!modulates_apart(p));
    slab.template served_entry<SlabChannel>() = {finder, served.mean_shift, {}};
  }
  slab.settle();

  KernelParams as_row;  // MomentFinder reads only these two members.
  as_row.options.eps = p.options.eps, as_row.shape.inverse_width = p.slab.inverse_group_size;
  Moments moments{};
#pragma unroll 1
  for (int pass = 0; pass <= MomentFinder::kMaxRetries; ++pass) {
    SlabChannel own[K];
#pragma unroll
    for (int k = 0; k < K; ++k) own[k] = slab.template column_entry<SlabChannel>(k);
    float2 sums[K] = {};
    slab.for_each_vector([&](int v) {
      const Values<N> x = slab.read(p.x, v);
      const Values<N> deviations =
          slab.masked(v, tabulate<N>([&](int i) {
                        return own[i % K].finder.deviation(x[i]) + own[i % K].zoomed_shift;
                      }));
#pragma unroll
      for (int i = 0; i < N; ++i) MomentFinder::add(sums[i % K], deviations[i]);
    });
    slab.share(0, sums);
    const float2 total = slab.sum_over_group(pass, [](int) { return 1.f; });
    bool retries = false;
    if (slab.serves) {
      retries = finder.refine(total, as_row, true, moments);
      slab.template served_entry<SlabChannel>() = {finder, served.mean_shift * finder.zoom,
                                                   map_of(served, moments)};
    }
    // Every block of the cluster has the same totals, and so comes to the same decision.
    if (!arch::any_in_block(retries)) break;
  }

  const auto output = slab.for_output();
  ChannelMap own[K];
#pragma unroll
  for (int k = 0; k < K; ++k) own[k] = output.template column_entry<SlabChannel>(k).map;
  store_output<P>(p, output, own);
  output.flush();
  const bool leads_group =
      p.group_channels.quotient(slab.served) * p.group_channels.value == slab.served;
  if (slab.serves && leads_group && blockIdx.y == 0)
    store_moments(reinterpret_cast<char*>(p.stats + 2 * slab.group()), moments, true);
}

// The rest of this file is the two-visit kernel.

// The first visit leaves each segment's mean and standard deviation as its partial. One pass over
// shared memory finds the rough mean and magnitude of the values, so that the squares of a second
// pass neither cancel nor leave fp32's range.
template <class P, class Tile>
FUSEDNORM_DEVICE void reduce_moments(const GroupParams& p, const Tile& tile) {
  constexpr int K = Tile::kChannels;
  constexpr float kHeadroom = 1.f / kMostSegmentPositions;
  tile.template fetch<false, false>();
  tile.settle();
  const auto sum_pass = [&](auto& sums, auto add) {
    tile.for_each_vector([&](int v) {
      const auto values = tile.read(p.x, v);
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) add(sums[i % K], values[i], i % K);
    });
    tile.sum_over_segment(sums);
  };
  float2 rough[K] = {}, sums[K] = {};
  sum_pass(rough, [](float2& sum, float value, int) {
    sum = {fmaf(value, kHeadroom, sum.x), fmaf(fabsf(value), kHeadroom, sum.y)};
  });
  const float share = 1.f / positions_in(p, tile.segment);
  MomentFinder finders[K];
#pragma unroll
  for (int k = 0; k < K; ++k) {
    const float zoom = rough[k].y > 0x1p24f ? 0x1p-74f : rough[k].y < 0x1p-24f ? 0x1p64f : 1.f;
    finders[k] = {zoom, rough[k].x * zoom * (share / kHeadroom)};
  }
  sum_pass(sums, [&](float2& sum, float value, int k) {
    MomentFinder::add(sum, finders[k].deviation(value));
  });
  tile.template store_partials<float2>([&](int k) {
    const float offset = sums[k].x * share, variance = fmaf(-offset, offset, sums[k].y * share);
    const float unzoom = 1.f / finders[k].zoom;
    return float2{(finders[k].pivot + offset) * unzoom,
                  sqrtf(variance < 0.f ? 0.f : variance) * unzoom};
  });
}

// Merges a group's partials in double precision, and stores its mean and rstd.
FUSEDNORM_DEVICE void merge_moments(const GroupParams& p, const Team& team) {
  const float2* partials =
      arch::as_global(reinterpret_cast<const float2*>(p.partials)) +
      (int64_t{team.sample} * p.channels + team.first_channel) * p.segments.value;
  const auto mean_shift = [&](uint32_t channel) {
    return p.pre_bias ? ChannelStages(p, team.sample, team.first_channel + channel).mean_shift
                      : 0.f;
  };
  const double pivot = partials[0].x;
  double sum = 0, squares = 0;
  for_each_partial(partials, team.thread, team.channels * p.segments.value, p.merge_threads,
                   [&](uint32_t i, float2 partial) {
                     const uint32_t channel = p.segments.quotient(i);
                     const double count = positions_in(p, i - channel * p.segments.value),
                                  spread = partial.y;
                     const double mean = partial.x - pivot + mean_shift(channel);
                     sum += count * mean, squares += count * (mean * mean + spread * spread);
                   });
  const double count = static_cast<double>(p.group_channels.value) * p.positions;
  const double offset = sum_over_team(p, sum) / count;
  const double variance = sum_over_team(p, squares) / count - offset * offset;
  if (team.thread > 0 || team.channels == 0) return;
  const double rstd = 1 / sqrt((variance < 0 ? 0 : variance) + p.options.eps);
  store_moments(reinterpret_cast<char*>(p.stats + 2 * team.group),
                {static_cast<float>(pivot + offset), static_cast<float>(rstd)}, true);
}

// The second visit normalises the tile and stores it. `wait()` returns once the merge is done.
template <class P, class Tile, class Wait>
FUSEDNORM_DEVICE void apply_moments(const GroupParams& p, const Tile& tile, Wait wait) {
  tile.template fetch<false, true>();
  const ChannelStages served(p, tile.sample, tile.served, !modulates_apart(p));
  wait();
  const float2 moments = tile.of_group(p.stats);
  ChannelMap own[Tile::kChannels];
  tile.spread(map_of(served, {moments.x, moments.y}), own);
  tile.settle();
  store_output<P>(p, tile, own);
}

template <class P, bool kChannelsLast>
FUSEDNORM_KERNEL(kMostGroupThreads, kChannelsLast ? 3 : 5)
group_forward(FUSEDNORM_PARAMS(GroupParams) p) {
  using Tile = GroupTile<P, kChannelsLast>;
  run_schedule<Tile>(
      p, [&](const Tile& tile) { reduce_moments<P>(p, tile); },
      [&](const Team& team) { merge_moments(p, team); },
      [&](const Tile& tile, auto wait) { apply_moments<P>(p, tile, wait); });
}

}  // namespace fusednorm
