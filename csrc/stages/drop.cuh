// The factors of a residual branch that are not read from memory element by element: dropout, a
// number, and one value to a row.
#pragma once

#include "stages/stage.cuh"

namespace fusednorm {

// Philox4x32-10 (Salmon et al., 2011).
FUSEDNORM_DEVICE uint4 philox(uint4 counter, uint2 key) {
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{counter.x} * 0xD2511F53u, b = uint64_t{counter.z} * 0xCD9E8D57u;
    counter = {static_cast<uint32_t>(b >> 32) ^ counter.y ^ key.x, static_cast<uint32_t>(b),
               static_cast<uint32_t>(a >> 32) ^ counter.w ^ key.y, static_cast<uint32_t>(a)};
    key = {key.x + 0x9E3779B9u, key.y + 0xBB67AE85u};
  }
  return counter;
}

// The mask depends on the seed, the row and the column alone, so backward may use any other tile.
// Two columns share a word, each led by its own half, and so the probability is exact to 2^-32.
template <class Row>
FUSEDNORM_DEVICE auto dropout_factors(const KernelParams& p, const Row& row, const Coordinate& at) {
  const uint32_t column = at.column, number = (row.address(p.seed) - p.seed.data) / sizeof(float);
  const uint2 key = *arch::as_global(reinterpret_cast<const uint2*>(p.seed.data));
  const uint4 drawn = philox({column / 8, number, 0, 0}, key);
  const bool upper = Row::N == 4 && column % 8;
  const uint32_t words[] = {upper ? drawn.z : drawn.x, upper ? drawn.w : drawn.y, drawn.z, drawn.w};
  return tabulate<Row::N>([&](int i) {
    const uint32_t word = words[i / 2];
    return (i % 2 ? word << 16 | word >> 16 : word) < p.drop_below ? 0.f : p.kept_scale;
  });
}

// dropout(values) * branch_gain, with each product rounded to `step`.
template <class Row>
FUSEDNORM_DEVICE auto dropped(typename Row::Vector values, const KernelParams& p, const Row& row,
                              const Coordinate& at, DType step) {
  using P = typename Row::Pack;
  if (p.seed) values = P::round(values * dropout_factors(p, row, at), step);
  const float gain = p.options.branch_gain;
  return gain == 1.f ? values : P::round(values * splat<Row::N>(gain), step);
}

}  // namespace fusednorm
