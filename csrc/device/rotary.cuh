// The rotary position embedding: y * cos + turn(y) * sin over a row's first `rotary_width` columns.
// Each of those has a partner: its neighbour if interleaved, else the column half that width away.
// turn(y) holds the partner's value, negated in the first column of each pair.
#pragma once

#include "device/moments.cuh"
#include "device/row.cuh"
#include "device/stages.cuh"

namespace fusednorm {

// Unless the row is ragged, a vector lies within one half of the rotated columns or outside them.
template <class P, class Row>
class Rotary {
  static constexpr int N = P::kSize;
  using Vector = Values<N>;

 public:
  FUSEDNORM_DEVICE Rotary(const KernelParams& p, const Row& row)
      : p_(p), row_(row), cos_(row.cursor(p.cos)), sin_(row.cursor(p.sin)) {}

  // Heads share the tables, so they are not staged, and would otherwise be asked for only once the
  // row has arrived. A warp's rows are usually heads of one token, so each lane asks for one piece.
  FUSEDNORM_DEVICE void warm(int stage) const {
    const int column = lane_in_warp() * 8;
    if (Row::kIsRagged || !row_.exists() || column >= width()) return;
    row_.toucher(cos_, kCosSink)(column, stage), row_.toucher(sin_, kSinSink)(column, stage);
  }

  // Normalises, weights, rotates and stores the row. Every lane of the warp must call this.
  FUSEDNORM_DEVICE void forward(const ForwardParams& p, float rstd) const {
    const Cursor out = row_.cursor(p.out), weight{p.weight, p.weight.data};
    const auto weighted = [&](const Vector& x, auto read_weight) {
      return apply_weight<P>(Moments{0.f, rstd}.normalise(x), p, read_weight);
    };
    const auto rotate = [&](const Vector& y, const Vector& turned, const Spot& spot) {
      const Vector sum = P::round(y * table(cos_, spot), p.rounding.cosine) +
                         P::round(turned * table(sin_, spot), p.rounding.sine);
      return where_rotated(sum, y, spot);
    };
    // One thread takes both vectors of a pair, so that neither is normalised twice.
    const bool in_pairs = !Row::kIsRagged && !p.options.interleaved;
    arch::sync_warp();
    if constexpr (P::kStorage != kMixed && !Row::kIsRagged) {
      if (stays_packed(p)) return forward_packed(p, rstd, weight, out);
    }
    row_.for_each_vector([&](const Spot& spot) {
      const bool rotated = spot.column < width();
      if (in_pairs && rotated && spot.column >= half()) return;
      Vector y = weighted(row_.read(p.x, spot), [&] { return row_.load(weight, spot); });
      if (rotated && p.options.interleaved) {
        y = rotate(y, turn_neighbours(y), spot);
      } else if (rotated) {
        const Vector partner =
            weighted(staged_partners(p.x, spot), [&] { return partners(weight, spot); });
        if constexpr (Row::kIsRagged) {
          y = rotate(y, turn_halves(partner, spot), spot);
        } else {
          const Spot second{0, spot.column + half(), N};
          const Vector other = rotate(partner, y, second);
          y = rotate(y, -partner, spot);
          row_.write(out, second, round_result<P>(other, p));
        }
      }
      row_.write_result(out, spot, round_result<P>(y, p));
    });
    row_.finish_result(out);
  }

  // The gradient of y: grad * cos - turn(grad * sin). It reads other lanes' slots.
  FUSEDNORM_DEVICE Vector backward(const Operand& grad_out, const Spot& spot) const {
    const Vector grad = row_.read(grad_out, spot);
    if (spot.column >= width()) return grad;
    const Vector turned =
        p_.options.interleaved
            ? turn_neighbours(grad * table(sin_, spot))
            : turn_halves(staged_partners(grad_out, spot) * partners(sin_, spot), spot);
    return where_rotated(unrotate(grad, turned, spot), grad, spot);
  }

  // Whether backward_both applies, as it does to the usual heads of 64, 128 and 256.
  FUSEDNORM_DEVICE bool owns_partners() const { return row_.halves_at(half()); }

  // backward() of both of the thread's vectors, which between them hold every partner.
  FUSEDNORM_DEVICE void backward_both(const Operand& grad_out, Vector& first,
                                      Vector& second) const {
    if (!row_.exists()) return;
    const Spot low = row_.spot(0), high = row_.spot(1);
    const Vector grad_low = row_.read(grad_out, low), grad_high = row_.read(grad_out, high);
    const Vector sine_low = grad_low * table(sin_, low), sine_high = grad_high * table(sin_, high);
    const bool interleaved = p_.options.interleaved;
    first = unrotate(grad_low, interleaved ? turn_neighbours(sine_low) : -sine_high, low);
    second = unrotate(grad_high, interleaved ? turn_neighbours(sine_high) : sine_low, high);
  }

 private:
  FUSEDNORM_DEVICE Vector unrotate(const Vector& grad, const Vector& turned,
                                   const Spot& spot) const {
    return multiply_add(grad, table(cos_, spot), -turned);
  }

  // Qwen3's case: whole heads in halves, with every operand and rounding in one 16-bit dtype.
  FUSEDNORM_DEVICE bool stays_packed(const ForwardParams& p) const {
    return p.rounding.result == P::kStorage && p.weight && p.options.weight_offset == 0.f &&
           !p.options.interleaved && width() == p.shape.width;
  }

  // The same bits as forward gives then, in a third of the instructions.
  FUSEDNORM_DEVICE void forward_packed(const ForwardParams& p, float rstd, const Cursor& weight,
                                       const Cursor& out) const {
    const auto times = [&](Bits bits, const Cursor& factor, const Spot& spot) {
      return P::pairwise([](auto a, auto b) { return __hmul2_rn(a, b); }, bits,
                         row_.load_packed(factor, spot));
    };
    const auto weighted = [&](const Vector& x, const Spot& spot) {
      return times(P::pack(Moments{0.f, rstd}.normalise(x), P::kStorage), weight, spot);
    };
    row_.for_each_vector([&](const Spot& first) {
      if (first.column >= half()) return;
      const Spot second{0, first.column + half(), N};
      const Bits y = weighted(row_.read(p.x, first), first);
      const Bits partner = weighted(row_.read_across(p.x, second.column), second);
      const Bits low = P::pairwise([](auto a, auto b) { return __hsub2_rn(a, b); },
                                   times(y, cos_, first), times(partner, sin_, first));
      const Bits high = P::pairwise([](auto a, auto b) { return __hadd2_rn(a, b); },
                                    times(partner, cos_, second), times(y, sin_, second));
      P::store(out.start + first.column * int64_t{size_of(P::kStorage)}, low, P::kStorage);
      P::store(out.start + second.column * int64_t{size_of(P::kStorage)}, high, P::kStorage);
    });
  }

  FUSEDNORM_DEVICE int width() const { return p_.options.rotary_width; }
  FUSEDNORM_DEVICE int half() const { return p_.options.rotary_width >> 1; }
  FUSEDNORM_DEVICE int partner_of(int column) const {
    return column < half() ? column + half() : column - half();
  }

  FUSEDNORM_DEVICE Vector table(const Cursor& from, const Spot& spot) const {
    return row_.load(from, {spot.vector, spot.column, width() - spot.column});
  }

  FUSEDNORM_DEVICE Vector partners(const Cursor& from, const Spot& spot) const {
    if constexpr (!Row::kIsRagged) return row_.load(from, {0, partner_of(spot.column), N});
    return tabulate<N>([&](int i) {
      const int column = spot.column + i;
      return column < width() ? load_element(from.operand, from.start, partner_of(column)) : 0.f;
    });
  }

  FUSEDNORM_DEVICE Vector staged_partners(const Operand& operand, const Spot& spot) const {
    if constexpr (Row::kIsRagged) return partners({operand, row_.address(operand)}, spot);
    return row_.read_across(operand, partner_of(spot.column));
  }

  static FUSEDNORM_DEVICE Vector turn_neighbours(const Vector& values) {
    return tabulate<N>([&](int i) { return i % 2 ? values[i ^ 1] : -values[i ^ 1]; });
  }

  FUSEDNORM_DEVICE Vector turn_halves(const Vector& partners, const Spot& spot) const {
    return tabulate<N>([&](int i) {
      return spot.column + (Row::kIsRagged ? i : 0) < half() ? -partners[i] : partners[i];
    });
  }

  FUSEDNORM_DEVICE Vector where_rotated(const Vector& rotated, const Vector& plain,
                                        const Spot& spot) const {
    if constexpr (!Row::kIsRagged) return rotated;
    return tabulate<N>([&](int i) { return spot.column + i < width() ? rotated[i] : plain[i]; });
  }

  const KernelParams& p_;
  const Row& row_;
  Cursor cos_, sin_;
};

}  // namespace fusednorm
