// The device half of dropout. No mask is stored: backward draws it again from the same seed.
#pragma once

#include "stages/hooks.cuh"

namespace fusednorm {

// The counter-based generator Philox4x32-10 (Salmon et al., 2011).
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

// Returns the values after dropout, or as they are in a call without it. Dropout has no hooks of
// its own: add.cuh calls this on the branch in forward, and on its gradient in backward.
//
// The mask depends on the seed, the row and the column alone, so backward may use any other tile.
// One call of Philox gives four words to eight columns. Of the two columns that share a word, the
// first compares it with the threshold as it is, and the second with its halves swapped. So each
// depends mainly on 16 bits of its own, and yet the probability is exact to 2^-32. `factors` in
// fusednorm/functional/_dropout.py must give the same mask.
template <class Params, class Row>
FUSEDNORM_DEVICE auto after_dropout(const typename Row::Vector& values, const Params& p,
                                    const Row& row, const Coordinate& at) {
  if (!Row::has(kDropout) || !p.seed) return values;
  const DropoutHost& dropout = p.stages.dropout;
  const uint32_t column = at.column;
  const uint2 key = *arch::as_global(reinterpret_cast<const uint2*>(p.seed.data));
  const uint4 drawn = philox({column / 8, row.number(), 0, 0}, key);
  const bool upper = Row::N == 4 && column % 8;  // A vector of four may be a draw's second half.
  const uint32_t words[] = {upper ? drawn.z : drawn.x, upper ? drawn.w : drawn.y, drawn.z, drawn.w};
  const auto factors = tabulate<Row::N>([&](int i) {
    const uint32_t word = words[i / 2];
    return (i % 2 ? word << 16 | word >> 16 : word) < dropout.threshold ? 0.f : dropout.kept_scale;
  });
  return Row::round(values * factors, dropout.rounding);
}

}  // namespace fusednorm
