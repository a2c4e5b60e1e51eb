// A weight or bias, on its way to the threads of a row while the row itself is in flight.
#pragma once

#include "device/row.cuh"

namespace fusednorm {

template <class P, class Row, int kVectors>
class Parameter {
  static constexpr int N = P::kSize;

 public:
  // `number` is kWeightSink or kBiasSink. In a ragged row, the warp must synchronise before it
  // reads.
  FUSEDNORM_DEVICE Parameter(const KernelParams& p, const Row& row, const Cursor& from, Sink number)
      : p_(p), row_(row), from_(from), number_(number) {
    if constexpr (Row::kIsSmall) {
      // What changes no bit of a product or a sum, in case there is no such parameter.
      const Bits neutral = P::pack(splat<N>(number == kWeightSink ? 1.f : -0.f), dtype());
#pragma unroll
      for (Bits& bits : held_) bits = neutral;
    }
    if (!from.operand) return;
    if constexpr (Row::kIsSmall) {
      row.for_each_vector(
          [&](const Spot& spot) { held_[spot.vector] = row.load_packed(from, spot); });
    } else if constexpr (Row::kIsRagged && Row::kHasPlainParameters) {
      stage_end();
    }
  }

  FUSEDNORM_DEVICE void warm() const { row_.warm(from_, number_); }

  FUSEDNORM_DEVICE Values<N> read(const Spot& spot) const {
    if constexpr (!Row::kHasPlainParameters) return row_.load(from_, spot);
    if constexpr (Row::kIsSmall) return P::unpack(held_[spot.vector], dtype());
    const bool whole = !Row::kIsRagged || spot.remaining >= N;
    return P::unpack(whole ? row_.load_packed(from_, spot) : *end_slot(), dtype());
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
  Sink number_;
  Bits held_[Row::kIsSmall ? kVectors : 1];
};

}  // namespace fusednorm
