// act((n(x + pre_bias) * weight + bias) * (scale + scale_offset) + shift), over groups.
#pragma once

#include "device/activations.cuh"
#include "device/moments.cuh"
#include "families/group/schedule.cuh"

namespace fusednorm {

// A partial is a segment's mean and standard deviation. A first pass finds the mean and the size of
// the values, so that the squares of the second neither cancel nor leave fp32's range.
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

FUSEDNORM_DEVICE void merge_moments(const GroupParams& p, const Team& team) {
  const float2* partials =
      arch::as_global(reinterpret_cast<const float2*>(p.partials)) +
      (int64_t{team.sample} * p.channels + team.first_channel) * p.segments.value;
  const double pivot = double{partials[0].x} + mean_shift(p, team.sample, team.first_channel);
  double sum = 0, squares = 0;
  for_each_partial(partials, team.thread, team.channels * p.segments.value, p.merge_threads,
                   [&](uint32_t i, float2 partial) {
                     const uint32_t channel = p.segments.quotient(i);
                     const double count = positions_in(p, i - channel * p.segments.value),
                                  spread = partial.y;
                     const double mean = partial.x - pivot +
                                         mean_shift(p, team.sample, team.first_channel + channel);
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

struct alignas(16) ChannelMap {
  float mean, gain, offset;
};

template <class P, class Tile, class Wait>
FUSEDNORM_DEVICE void apply_moments(const GroupParams& p, const Tile& tile, Wait wait) {
  constexpr int N = P::kSize, K = Tile::kChannels;
  tile.template fetch<false, true>();
  const Rounding& r = p.rounding;
  const bool modulates_apart = p.scale && r.affine != DType::kFloat32;
  const ChannelAffine served(p, tile.sample, tile.served, !modulates_apart);
  const float shift = mean_shift(p, tile.sample, tile.served);
  wait();
  const float2 moments = tile.of_group(p.stats);
  ChannelMap own[K];
  tile.spread(ChannelMap{moments.x - shift, served.gain * moments.y, served.offset}, own);
  tile.settle();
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
  if (!modulates_apart && with_common_activation(p.options, [&](const Options& options) {
        tile.for_each_vector([&](int v) { finish(v, affine(v), options); });
      })) {
    return;
  }
  tile.template for_each_vector<1>([&](int v) {
    Values<N> y = affine(v);
    if (modulates_apart) {
      const auto factor =
          P::round(tile.values_of(p.scale) + p.options.scale_offset, p.modulate.factor_rounding);
      y = P::round(P::round(y, r.affine) * factor, p.modulate.product_rounding) +
          tile.values_of(p.shift);
    }
    finish(v, y, p.options);
  });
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
