// The device half of the rotary position embedding: y * cos + turn(y) * sin, over the first columns
// of each head. Each of those columns has a *partner*: its neighbour if `interleaved`, and else the
// column half the rotated width away. turn(y) holds the partners' values, negated in the first
// column of each pair.
#pragma once

#include "stages/hooks.cuh"

namespace fusednorm {

// Which columns are rotated, and where their partners and their entries in the tables are.
//
// In an aligned row, a vector lies wholly within a head's rotated columns or outside them, and each
// four of its columns lie within one half of those. In an unaligned row each column is on its own.
template <class Row>
class Pairs {
  static constexpr int N = Row::N;
  static constexpr bool kIsAligned = !Row::kIsUnaligned;
  using Vector = Values<N>;

 public:
  template <class Params>
  FUSEDNORM_DEVICE explicit Pairs(const Params& p)
      : host_(p.stages.rotate), interleaved_(!Row::kIsPacked && p.options.interleaved) {}

  FUSEDNORM_DEVICE int half() const { return host_.width >> 1; }
  FUSEDNORM_DEVICE int in_head(int column) const {
    return Row::has(kHeads) ? column - host_.head.quotient(column) * host_.head.value : column;
  }

  // Whether each vector holds its own partners.
  FUSEDNORM_DEVICE bool lie_within_vectors() const { return kIsAligned && interleaved_; }
  // Whether, if not, a vector's partners are another vector. In a 16-bit head of 72 they are not.
  FUSEDNORM_DEVICE bool are_vectors() const {
    return kIsAligned && (N == 4 || Row::kIsPacked || !(half() & 4));
  }

  FUSEDNORM_DEVICE bool may_rotate(const Coordinate& at) const {
    return !kIsAligned || is_rotated(at.column);
  }

  // These three say where a vector's partners are, its entries in a table, and its partners'
  // entries.
  FUSEDNORM_DEVICE auto partners(const Coordinate& at) const {
    return sources(at, !are_vectors(), [this](int column) { return column + to_partner(column); });
  }
  FUSEDNORM_DEVICE auto entries(const Coordinate& at) const {
    return sources(at, false, [this](int column) { return in_head(column); });
  }
  FUSEDNORM_DEVICE auto partners_entries(const Coordinate& at) const {
    return sources(at, !are_vectors(),
                   [this](int column) { return in_head(column) + to_partner(column); });
  }

  // Returns turn(y), given the partners' values.
  FUSEDNORM_DEVICE Vector turn(const Vector& partners, const Coordinate& at) const {
    return tabulate<N>([&](int i) {
      const bool is_first = to_partner(at.column + (kIsAligned ? i & 4 : i)) > 0;
      return is_first ? -partners[i] : partners[i];
    });
  }

  // Returns turn(y), where the pairs lie within vectors.
  static FUSEDNORM_DEVICE Vector turn_neighbours(const Vector& y) {
    return tabulate<N>([&](int i) { return i % 2 ? y[i ^ 1] : -y[i ^ 1]; });
  }

  // For a vector that `may_rotate`, this takes `rotated` in the rotated columns, and else `plain`.
  FUSEDNORM_DEVICE Vector choose(const Vector& rotated, const Vector& plain,
                                 const Coordinate& at) const {
    if constexpr (kIsAligned) return rotated;
    return tabulate<N>([&](int i) { return is_rotated(at.column + i) ? rotated[i] : plain[i]; });
  }

 private:
  FUSEDNORM_DEVICE bool is_rotated(int column) const { return in_head(column) < host_.width; }

  FUSEDNORM_DEVICE int to_partner(int column) const {
    if (!kIsAligned && interleaved_) return in_head(column) % 2 ? -1 : 1;
    return in_head(column) < half() ? half() : -half();
  }

  template <class Source>
  FUSEDNORM_DEVICE auto sources(const Coordinate& at, bool in_quads, Source source) const {
    const auto if_rotated = [this, source](int column) {
      return kIsAligned || is_rotated(column) ? source(column) : -1;
    };
    return gather_for(at, if_rotated, in_quads);
  }

  const RotateHost& host_;
  bool interleaved_;
};

// One row's cos and sin. Heads share the tables, so those are read through L1.
template <class Row>
class Tables {
 public:
  FUSEDNORM_DEVICE Tables(const KernelParams& p, const Row& row)
      : row_(row), cos_(row.cursor(p.cos)), sin_(row.cursor(p.sin)) {}

  // Without this they would be asked for only once the row has arrived. A warp's rows are usually
  // heads of one token, so each lane asks for one piece.
  FUSEDNORM_DEVICE void prefetch(int width, int buffer) const {
    if constexpr (!Row::kIsUnaligned) {
      const int column = lane_in_warp() * 8;
      if (!row_.exists() || column >= width) return;
      row_.prefetcher(cos_, kCosPrefetch)(column, buffer);
      row_.prefetcher(sin_, kSinPrefetch)(column, buffer);
    }
  }

  template <class Entries>
  FUSEDNORM_DEVICE auto cos(const Entries& entries) const {
    return read(cos_, entries);
  }
  template <class Entries>
  FUSEDNORM_DEVICE auto sin(const Entries& entries) const {
    return read(sin_, entries);
  }

 private:
  template <class Entries>
  FUSEDNORM_DEVICE auto read(const Cursor& table, const Entries& entries) const {
    if constexpr (Row::kIsPacked) {
      return Packed<Row::Pack::kStorage>{row_.load_packed(table, entries)};
    } else {
      return row_.load(table, entries);
    }
  }

  const Row& row_;
  Cursor cos_, sin_;
};

template <class Row>
struct RotateForward : ForwardHooks<Row> {
  using ForwardHooks<Row>::ForwardHooks, ForwardHooks<Row>::p, ForwardHooks<Row>::row;

  // The stage stands in as its own `Input`, for both tables.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_input(Visit visit) {
    visit(*this);
  }
  FUSEDNORM_DEVICE void locate() const {}
  FUSEDNORM_DEVICE void fetch() const {}
  FUSEDNORM_DEVICE void prefetch() const { Tables<Row>(p, row).prefetch(p.stages.rotate.width, 0); }
  FUSEDNORM_DEVICE void settle() const {
    arch::sync_warp();
  }  // Partners lie in other lanes' slots.

  template <class Values, class Emit>
  FUSEDNORM_DEVICE void mix(Values values, Emit emit) const {
    const Pairs<Row> pairs(p);
    const Tables<Row> tables(p, row);
    const RotateHost& host = p.stages.rotate;
    const auto input = [&](const auto& at) {
      return Row::has(kBias) ? Row::round(values(at), p.rounding.affine) : values(at);
    };
    const auto cosine = [&](const auto& y, const Coordinate& at) {
      return Row::round(y * tables.cos(pairs.entries(at)), host.cos_rounding);
    };
    const auto sine = [&](const auto& y, const Coordinate& at) {
      return Row::round(y * tables.sin(pairs.entries(at)), host.sin_rounding);
    };

    if constexpr (!Row::kIsPacked) {
      if (pairs.lie_within_vectors()) {
        return row.for_each_vector([&](const Coordinate& at) {
          const auto y = input(at);
          emit(at, pairs.may_rotate(at) ? cosine(y, at) + sine(pairs.turn_neighbours(y), at) : y);
        });
      }
      if (!pairs.are_vectors()) {
        return row.for_each_vector([&](const Coordinate& at) {
          const auto y = input(at);
          if (!pairs.may_rotate(at)) return emit(at, y);
          const auto turned = pairs.turn(input(pairs.partners(at)), at);
          emit(at, pairs.choose(cosine(y, at) + sine(turned, at), y, at));
        });
      }
    }
    // The thread that has the first vector of a pair takes both, so neither is normalised twice.
    if constexpr (!Row::kIsUnaligned) {
      row.for_each_vector([&](const Coordinate& at) {
        if (!pairs.may_rotate(at)) return emit(at, input(at));
        if (pairs.in_head(at.column) >= pairs.half()) return;
        const Coordinate other{0, at.column + pairs.half(), Row::N};
        const auto first = input(at);
        const auto second = input(gather_for(at, [&](int) { return other.column; }));
        emit(at, cosine(first, at) - sine(second, at));
        emit(other, cosine(second, other) + sine(first, other));
      });
    }
  }
};

// The gradient of y is grad * cos - turn(grad * sin).
template <class Row>
struct RotateBackward : BackwardHooks<Row> {
  using Vector = typename Row::Vector;

  static FUSEDNORM_DEVICE void prefetch(const BackwardParams& p, const Row& row, int buffer) {
    Tables<Row>(p, row).prefetch(p.stages.rotate.width, buffer);
  }

  // Undoing the rotation is too dear to repeat in both passes, so a row that stays on chip keeps
  // the result in registers.
  template <class Gradient>
  static FUSEDNORM_DEVICE auto through_mix(const BackwardParams& p, const Row& row, Gradient grad) {
    if constexpr (Row::kIsStreaming) {
      return [&p, &row, grad](const Coordinate& at) {
        return unrotated(Pairs<Row>(p), Tables<Row>(p, row), grad, at);
      };
    } else {
      Vector all[Row::kVectors];
      unrotate_all(p, row, grad, all);
      return [all](const Coordinate& at) { return all[at.vector]; };
    }
  }

 private:
  template <class Gradient>
  static FUSEDNORM_DEVICE Vector unrotated(const Pairs<Row>& pairs, const Tables<Row>& tables,
                                           Gradient grad, const Coordinate& at) {
    const Vector own = grad(at);
    if (!pairs.may_rotate(at)) return own;
    const Vector turned =
        pairs.lie_within_vectors()
            ? pairs.turn_neighbours(own * tables.sin(pairs.entries(at)))
            : pairs.turn(grad(pairs.partners(at)) * tables.sin(pairs.partners_entries(at)), at);
    return pairs.choose(multiply_add(own, tables.cos(pairs.entries(at)), -turned), own, at);
  }

  template <class Gradient>
  static FUSEDNORM_DEVICE void unrotate_all(const BackwardParams& p, const Row& row, Gradient grad,
                                            Vector* all) {
    const Pairs<Row> pairs(p);
    const Tables<Row> tables(p, row);
    if constexpr (!Row::kIsUnaligned) {
      // In the usual heads of 64, 128 and 256, a thread's two vectors are each other's partners.
      if (row.halves_at(pairs.half())) {
        if (!row.exists()) return;
        const Coordinate low = row.coordinate(0), high = row.coordinate(1);
        const Vector of_low = grad(low), of_high = grad(high);
        const Vector low_sine = of_low * tables.sin(pairs.entries(low));
        const Vector high_sine = of_high * tables.sin(pairs.entries(high));
        const bool within = pairs.lie_within_vectors();
        const Vector low_turned = within ? pairs.turn_neighbours(low_sine) : -high_sine;
        const Vector high_turned = within ? pairs.turn_neighbours(high_sine) : low_sine;
        all[0] = multiply_add(of_low, tables.cos(pairs.entries(low)), -low_turned);
        all[Row::kVectors - 1] =
            multiply_add(of_high, tables.cos(pairs.entries(high)), -high_turned);
        return;
      }
    }
    arch::sync_warp();
    row.for_each_vector(
        [&](const Coordinate& at) { all[at.vector] = unrotated(pairs, tables, grad, at); });
    arch::sync_warp();
  }
};

}  // namespace fusednorm
