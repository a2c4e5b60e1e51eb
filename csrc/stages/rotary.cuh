// The rotary position embedding: y * cos + turn(y) * sin over a head's first `rotary_width`
// columns. Each of those has a partner: its neighbour if interleaved, else the column half that
// width away. turn(y) holds the partner's value, negated in the first column of each pair.
#pragma once

#include "device/moments.cuh"
#include "stages/stage.cuh"

namespace fusednorm {

// Unless the row is unaligned, a vector lies within a head's rotated columns or outside them, and
// each quad of it within one half of those. Without `kAnyHeads`, a row is one head of an RMSNorm
// with no bias. With `kIsPlain`, it also lies in one warp, every operand has the format's dtype,
// the weight has no offset, and only the result is rounded. That takes fewer instructions.
template <class Row, bool kAnyHeads, bool kIsPlain = false>
class Rotary {
  using P = typename Row::Pack;
  static constexpr int N = P::kSize;
  using Vector = Values<N>;
  static constexpr bool kMayBePlain = !kIsPlain && !kAnyHeads && P::kStorage != kMixed;

 public:
  FUSEDNORM_DEVICE Rotary(const KernelParams& p, const Row& row)
      : p_(p), row_(row), cos_(row.cursor(p.cos)), sin_(row.cursor(p.sin)) {}

  // Heads share the tables, so they are not staged, and would otherwise be asked for only once the
  // row has arrived. A warp's rows are usually heads of one token, so each lane asks for one piece.
  FUSEDNORM_DEVICE void prefetch(int stage) const {
    const int column = lane_in_warp() * 8;
    if (!row_.exists() || column >= width()) return;
    row_.toucher(cos_, kCosPrefetch)(column, stage),
        row_.toucher(sin_, kSinPrefetch)(column, stage);
  }

  // Normalises, weights, rotates and stores the row. Every lane of the warp must call this.
  FUSEDNORM_DEVICE void forward(const ForwardParams& p, Moments moments) const {
    if constexpr (kMayBePlain) {
      if (suits_plain() && p.weight && p.weight.dtype == P::kStorage &&
          p.options.weight_offset == 0.f && p.rounding.normed == DType::kFloat32) {
        return Rotary<Row, false, true>(p, row_).forward(p, moments);
      }
    }
    const Cursor out = row_.cursor(p.out), weight = parameter(p.weight), bias = parameter(p.bias);
    const auto affine = [&](const Vector& x, auto read) {
      const auto read_weight = [&] { return read(weight); };
      if constexpr (kIsPlain) return Moments{0.f, moments.rstd}.normalise(x) * read_weight();
      if constexpr (!kAnyHeads)
        return apply_weight<P>(Moments{0.f, moments.rstd}.normalise(x), p, read_weight);
      const Vector y =
          apply_affine<P>(moments.normalise(x), p, read_weight, [&] { return read(bias); });
      return P::round(y, p.rounding.affine);
    };
    const auto rotate = [&](const Vector& y, const Vector& turned, const Coordinate& at) {
      const Vector sum = round(y * table(cos_, at), p.rounding.cosine) +
                         round(turned * table(sin_, at), p.rounding.sine);
      return where_rotated(sum, y, at);
    };
    const auto own = [&](const Coordinate& at) {
      return affine(row_.read(p.x, at), [&](const Cursor& from) { return load(from, at); });
    };
    arch::sync_warp();
    if constexpr (kMayBePlain) {
      if (stays_packed(p)) return forward_packed(p, moments.rstd, weight, out);
    }
    if (holds_pairs()) {
      return row_.for_each_vector([&](const Coordinate& at) {
        const Vector y = own(at);
        row_.write(out, at,
                   round_result<P>(may_rotate(at) ? rotate(y, turn_neighbours(y), at) : y, p));
      });
    }
    row_.for_each_vector([&](const Coordinate& at) {
      // One thread takes both vectors of a pair, so that neither is normalised twice.
      if (pairs_vectors() && may_rotate(at) && in_head(at.column) >= half()) return;
      Vector y = own(at);
      if (may_rotate(at)) {
        const Vector partner = affine(staged_partners(p.x, at),
                                      [&](const Cursor& from) { return partners(from, at); });
        if (!pairs_vectors()) {
          y = rotate(y, turn(partner, at), at);
        } else {
          const Coordinate second{0, at.column + half(), N};
          row_.write(out, second, round_result<P>(rotate(partner, y, second), p));
          y = rotate(y, -partner, at);
        }
      }
      row_.write_result(out, at, round_result<P>(y, p));
    });
    row_.finish_result(out);
  }

  // The gradient of y: grad * cos - turn(grad * sin). It reads other lanes' slots.
  FUSEDNORM_DEVICE Vector backward(const Operand& grad_out, const Coordinate& at) const {
    const Vector grad = row_.read(grad_out, at);
    if (!may_rotate(at)) return grad;
    const auto partners_entry = [&](int column) { return in_head(column) + to_partner(column); };
    const Vector turned =
        holds_pairs()
            ? turn_neighbours(grad * table(sin_, at))
            : turn(staged_partners(grad_out, at) * pick_apart(sin_, at, partners_entry), at);
    return where_rotated(unrotate(grad, turned, at), grad, at);
  }

  // backward() of each of the thread's vectors. Every lane of the warp must call this.
  FUSEDNORM_DEVICE void backward_all(const Operand& grad_out, Vector* all) const {
    if constexpr (kMayBePlain) {
      if (suits_plain()) return Rotary<Row, false, true>(p_, row_).backward_all(grad_out, all);
    }
    if constexpr (!Row::kIsUnaligned) {
      // As in the usual heads of 64, 128 and 256.
      if (row_.halves_at(half())) return backward_both(grad_out, all[0], all[Row::kVectors - 1]);
    }
    arch::sync_warp();
    row_.for_each_vector([&](const Coordinate& at) { all[at.vector] = backward(grad_out, at); });
    arch::sync_warp();
  }

 private:
  // For two vectors that between them hold every partner.
  FUSEDNORM_DEVICE void backward_both(const Operand& grad_out, Vector& first,
                                      Vector& second) const {
    if (!row_.exists()) return;
    const Coordinate low = row_.coordinate(0), high = row_.coordinate(1);
    const Vector grad_low = row_.read(grad_out, low), grad_high = row_.read(grad_out, high);
    const Vector sine_low = grad_low * table(sin_, low), sine_high = grad_high * table(sin_, high);
    const bool interleaved = p_.options.interleaved;
    first = unrotate(grad_low, interleaved ? turn_neighbours(sine_low) : -sine_high, low);
    second = unrotate(grad_high, interleaved ? turn_neighbours(sine_high) : sine_low, high);
  }

  FUSEDNORM_DEVICE Vector unrotate(const Vector& grad, const Vector& turned,
                                   const Coordinate& at) const {
    return multiply_add(grad, table(cos_, at), -turned);
  }

  // Qwen3's case: whole heads in halves, with every operand and rounding in one 16-bit dtype.
  FUSEDNORM_DEVICE bool stays_packed(const ForwardParams& p) const {
    return p.rounding.result == P::kStorage && p.weight && p.options.weight_offset == 0.f &&
           !p.options.interleaved && width() == p.shape.width && pairs_vectors();
  }

  // The same bits as forward gives then, in a third of the instructions.
  FUSEDNORM_DEVICE void forward_packed(const ForwardParams& p, float rstd, const Cursor& weight,
                                       const Cursor& out) const {
    const auto times = [&](Bits bits, const Cursor& factor, const Coordinate& at) {
      return P::pairwise([](auto a, auto b) { return __hmul2_rn(a, b); }, bits,
                         row_.load_packed(factor, at));
    };
    const auto weighted = [&](const Vector& x, const Coordinate& at) {
      return times(P::pack(Moments{0.f, rstd}.normalise(x), P::kStorage), weight, at);
    };
    row_.for_each_vector([&](const Coordinate& first) {
      if (first.column >= half()) return;
      const Coordinate second{0, first.column + half(), N};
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

  FUSEDNORM_DEVICE int width() const { return p_.rotary_width; }
  FUSEDNORM_DEVICE int half() const { return p_.rotary_width >> 1; }
  FUSEDNORM_DEVICE int in_head(int column) const {
    return kAnyHeads ? column - p_.head.quotient(column) * p_.head.value : column;
  }
  FUSEDNORM_DEVICE bool holds_pairs() const { return !Row::kIsUnaligned && p_.options.interleaved; }
  // Whether a vector's partners are a vector too. In a 16-bit head of 72 they are two quads.
  FUSEDNORM_DEVICE bool pairs_vectors() const {
    return !Row::kIsUnaligned && (N == 4 || !(half() & 4));
  }
  FUSEDNORM_DEVICE bool may_rotate(const Coordinate& at) const {
    return Row::kIsUnaligned || in_head(at.column) < width();
  }
  FUSEDNORM_DEVICE bool rotates(const Coordinate& at, int i) const {
    return i < at.remaining && in_head(at.column + i) < width();
  }
  FUSEDNORM_DEVICE int to_partner(int column) const {
    if (Row::kIsUnaligned && p_.options.interleaved) return in_head(column) % 2 ? -1 : 1;
    return in_head(column) < half() ? half() : -half();
  }

  FUSEDNORM_DEVICE bool suits_plain() const {
    return blockDim.x <= kWarpSize && p_.cos.dtype == P::kStorage && p_.sin.dtype == P::kStorage;
  }
  static FUSEDNORM_DEVICE Vector round(const Vector& values, DType dtype) {
    return kIsPlain ? values : P::round(values, dtype);
  }
  template <int kCount = N>
  FUSEDNORM_DEVICE Values<kCount> load(const Cursor& from, const Coordinate& at) const {
    if constexpr (kIsPlain)
      return Row::template load_as<Pack<P::kStorage, kCount>>(from, at, 0, P::kStorage);
    return row_.template load<kCount>(from, at);
  }

  FUSEDNORM_DEVICE Cursor parameter(const Operand& operand) const {
    return Row::kHasRowParameters ? row_.cursor(operand) : Cursor{operand, operand.data};
  }

  // For each rotated column, the element at source(column).
  template <class Source>
  FUSEDNORM_DEVICE Vector pick(const Cursor& from, const Coordinate& at, Source source) const {
    if constexpr (!Row::kIsUnaligned) return load(from, {0, source(at.column), N});
    return tabulate<N>([&](int i) {
      return rotates(at, i) ? load_element(from.operand, from.start, source(at.column + i)) : 0.f;
    });
  }

  // The same, for a source in the other half.
  template <class Source>
  FUSEDNORM_DEVICE Vector pick_apart(const Cursor& from, const Coordinate& at,
                                     Source source) const {
    if constexpr (!Row::kIsUnaligned) {
      if (!pairs_vectors()) {
        return from_quads<N>([&](int i) { return load<4>(from, {0, source(at.column + i), N}); });
      }
    }
    return pick(from, at, source);
  }

  FUSEDNORM_DEVICE Vector table(const Cursor& from, const Coordinate& at) const {
    return pick(from, at, [&](int column) { return in_head(column); });
  }

  FUSEDNORM_DEVICE Vector partners(const Cursor& from, const Coordinate& at) const {
    return pick_apart(from, at, [&](int column) { return column + to_partner(column); });
  }

  FUSEDNORM_DEVICE Vector staged_partners(const Operand& operand, const Coordinate& at) const {
    if constexpr (Row::kIsUnaligned) {
      return partners({operand, row_.address(operand)}, at);
    } else {
      const auto source = [&](int i) { return at.column + i + to_partner(at.column + i); };
      if (pairs_vectors()) return row_.template read_across<N, kIsPlain>(operand, source(0));
      return from_quads<N>(
          [&](int i) { return row_.template read_across<4, kIsPlain>(operand, source(i)); });
    }
  }

  static FUSEDNORM_DEVICE Vector turn_neighbours(const Vector& values) {
    return tabulate<N>([&](int i) { return i % 2 ? values[i ^ 1] : -values[i ^ 1]; });
  }

  FUSEDNORM_DEVICE Vector turn(const Vector& partners, const Coordinate& at) const {
    return tabulate<N>([&](int i) {
      return to_partner(at.column + (Row::kIsUnaligned ? i : i & 4)) > 0 ? -partners[i]
                                                                         : partners[i];
    });
  }

  FUSEDNORM_DEVICE Vector where_rotated(const Vector& rotated, const Vector& plain,
                                        const Coordinate& at) const {
    if constexpr (!Row::kIsUnaligned) return rotated;
    return tabulate<N>([&](int i) { return rotates(at, i) ? rotated[i] : plain[i]; });
  }

  const KernelParams& p_;
  const Row& row_;
  Cursor cos_, sin_;
};

template <class Row, bool kAnyHeads>
struct Rotate {
  template <class Reducer, class Output>
  static FUSEDNORM_DEVICE void store(const ForwardParams& p, const Row& row, Moments moments,
                                     Reducer&, Output) {
    Rotary<Row, kAnyHeads>(p, row).forward(p, moments);
  }

  // Undoing the rotation is too dear to repeat, so a row on chip keeps the result in registers.
  static FUSEDNORM_DEVICE auto upstream(const BackwardParams& p, const Row& row) {
    if constexpr (Row::kIsStreaming) {
      return [&](const Coordinate& at) {
        return Rotary<Row, kAnyHeads>(p, row).backward(p.grad_out, at);
      };
    } else {
      typename Row::Vector unrotated[Row::kVectors];
      Rotary<Row, kAnyHeads>(p, row).backward_all(p.grad_out, unrotated);
      return [unrotated](const Coordinate& at) { return unrotated[at.vector]; };
    }
  }

  static FUSEDNORM_DEVICE void prefetch(const KernelParams& p, const Row& row, int stage) {
    if constexpr (!Row::kIsUnaligned) Rotary<Row, kAnyHeads>(p, row).prefetch(stage);
  }
};

}  // namespace fusednorm
