// A weight or bias, on its way to the threads of a row while the row itself is in flight.
#pragma once

#include "access/row.cuh"

namespace fusednorm {

template <class Row>
class Parameter {
  using P = typename Row::Pack;
  static constexpr int N = P::kSize;

 public:
  // `number` is kWeightPrefetch or kBiasPrefetch. In an unaligned row, the warp must synchronise
  // before it reads.
  FUSEDNORM_DEVICE Parameter(const KernelParams& p, const Row& row, const Operand& operand,
                             Prefetch number)
      : p_(p),
        row_(row),
        from_(Row::kHasRowParameters ? row.cursor(operand) : Cursor{operand, operand.data}),
        number_(number) {
    if constexpr (Row::kIsSmall) {
      // What changes no bit of a product or a sum, in case there is no such parameter.
      const Bits neutral = P::pack(splat<N>(number == kWeightPrefetch ? 1.f : -0.f), dtype());
#pragma unroll
      for (Bits& bits : held_) bits = neutral;
    }
    if (!operand) return;
    if constexpr (Row::kIsSmall) {
      row.for_each_vector(
          [&](const Coordinate& at) { held_[at.vector] = row.load_packed(from_, at); });
    } else if constexpr (Row::kIsUnaligned && Row::kHasPlainParameters) {
      stage_end();
    }
  }

  FUSEDNORM_DEVICE void prefetch() const { row_.prefetch(from_, number_); }

  FUSEDNORM_DEVICE Values<N> read(const Coordinate& at) const {
    if constexpr (!Row::kHasPlainParameters) return row_.load(from_, at);
    if constexpr (Row::kIsSmall) return P::unpack(held_[at.vector], dtype());
    const bool whole = !Row::kIsUnaligned || at.remaining >= N;
    return P::unpack(whole ? row_.load_packed(from_, at) : *end_slot(), dtype());
  }

 private:
  FUSEDNORM_DEVICE DType dtype() const { return P::resolve(from_.operand.dtype); }

  // The part of a vector that the parameter ends in.
  FUSEDNORM_DEVICE void stage_end() const {
    const int halves = P::element_bytes(from_.operand.dtype) / 2;
    const auto* source = arch::as_global(reinterpret_cast<const uint16_t*>(from_.start)) +
                         static_cast<unsigned>(p_.shape.width & -N) * halves;
    auto* target = reinterpret_cast<uint16_t*>(end_slot());
#pragma unroll 1
    for (int i = lane_in_run(); i < (p_.shape.width & (N - 1)) * halves; i += run_lanes()) {
      target[i] = source[i];
    }
  }

  // Each run has one for the weight and one for the bias.
  FUSEDNORM_DEVICE Bits* end_slot() const {
    const int run = thread_in_block() >> (__ffs(run_lanes()) - 1);
    return reinterpret_cast<Bits*>(arch::shared_memory() + p_.shared.extra_offset) + 2 * run +
           number_;
  }

  const KernelParams& p_;
  const Row& row_;
  Cursor from_;
  Prefetch number_;
  Bits held_[Row::kIsSmall ? Row::kVectors : 1];
};

}  // namespace fusednorm
