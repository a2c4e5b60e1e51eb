// The device half of the rotary position embedding: y * cos + turn(y) * sin, over the first columns
// of each head. Each of those columns has a *partner*: its neighbour if `interleaved`, and else the
// column half the rotated width away. turn(y) holds the partners' values, negated in the first
// column of each pair.
#pragma once

#include "stages/rotate_tables.cuh"

namespace fusednorm {

template <class Row>
struct RotateForward : ForwardHooks<Row> {
  using ForwardHooks<Row>::ForwardHooks, ForwardHooks<Row>::p, ForwardHooks<Row>::row;

  // The stage stands in as its own `Input`, for both tables.
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_input(Visit visit) {
    visit(*this);
  }
  FUSEDNORM_DEVICE void locate() const {
    const RotateHost& host = p.stages.rotate;
    arch::have_ready(row.address(p.positions), p.cos.data, p.sin.data, host.width,
                     p.options.interleaved);
  }
  FUSEDNORM_DEVICE void fetch() { position_ = Position(p, row); }
  FUSEDNORM_DEVICE void prefetch() {
    if constexpr (Row::kIsSpread) {
      const Pairs<Row> pairs(p);
      const Coordinate at = row.coordinate(0);
      if (at.remaining <= 0 || !pairs.may_rotate(at)) return;
      const RotateHost& host = p.stages.rotate;
      const unsigned entry = pairs.entries(at).source(at.column) >> host.dropped_bits;
      cos_.load(position_.cursor(p, row, p.cos), entry, host);
      sin_.load(position_.cursor(p, row, p.sin), entry, host);
    } else {
      Tables<Row>(p, row, position_).prefetch(0);
    }
  }
  // Partners lie in other lanes' slots.
  FUSEDNORM_DEVICE void settle() const {
    if constexpr (!Row::kIsSpread) arch::sync_warp();
  }

  // Checking the positions beforehand would make the host wait for the device.
  FUSEDNORM_DEVICE void spoil(Moments& moments) const {
    if (!position_.is_valid()) moments.rstd = bit_cast<float>(0x7fffffff);
  }

  template <class Values, class Emit>
  FUSEDNORM_DEVICE void mix(Values values, Emit emit) const {
    const auto input = [&](const auto& at) {
      return Row::has(kBias) ? Row::round(values(at), p.rounding.affine) : values(at);
    };
    if constexpr (Row::kIsSpread) {
      mix_across_lanes(input, emit);
    } else {
      with_tables(p, row, position_,
                  [&](const auto& tables) { mix_from_slots(tables, input, emit); });
    }
  }

 private:
  template <class Factor>
  FUSEDNORM_DEVICE Factor times_cos(const Factor& y, const Factor& cos) const {
    return Row::round(y * cos, p.stages.rotate.cos_rounding);
  }
  template <class Factor>
  FUSEDNORM_DEVICE Factor times_sin(const Factor& y, const Factor& sin) const {
    return Row::round(y * sin, p.stages.rotate.sin_rounding);
  }

  // Each lane has one vector, and takes its partners from the lanes that have them.
  template <class Input, class Emit>
  FUSEDNORM_DEVICE void mix_across_lanes(Input input, Emit emit) const {
    constexpr int N = Row::N;
    const Pairs<Row> pairs(p);
    const Coordinate at = row.coordinate(0);
    const Values<N> y = input(at);
    const auto partners = [&] {
      const auto where = pairs.partners(at);
      // `other` is 4 if each quad's partners are the other quad of some vector, and else 0.
      const auto shuffled = [&](int other) {
        return tabulate<N>([&](int i) {
          const unsigned column = where.source(at.column + (i & other));
          return arch::shuffle(y[i ^ other], column / N, blockDim.x);
        });
      };
      return where.in_quads ? shuffled(4) : shuffled(0);
    };
    const auto finish = [&](const Values<N>& turned, auto half_entries) {
      if (at.remaining <= 0) return;
      if (!pairs.may_rotate(at)) return emit(at, y);
      constexpr bool kHalfEntries = decltype(half_entries)::value;
      emit(at, times_cos(y, cos_.template read<kHalfEntries>(p.cos)) +
                   times_sin(turned, sin_.template read<kHalfEntries>(p.sin)));
    };
    if (p.stages.rotate.dropped_bits) return finish(pairs.turn_neighbours(y), std::true_type());
    finish(pairs.lie_within_vectors() ? pairs.turn_neighbours(y) : pairs.turn(partners(), at),
           std::false_type());
  }

  template <class Tables, class Input, class Emit>
  FUSEDNORM_DEVICE void mix_from_slots(const Tables& tables, Input input, Emit emit) const {
    const auto& pairs = tables.pairs();
    const auto cosine = [&](const auto& y, const Coordinate& at) {
      return times_cos(y, tables.cos(at));
    };
    const auto sine = [&](const auto& y, const Coordinate& at) {
      return times_sin(y, tables.sin(at));
    };

    if constexpr (Tables::Pairs::kAreNeighbours) {
      row.for_each_vector([&](const Coordinate& at) {
        const auto y = input(at);
        emit(at, pairs.may_rotate(at) ? cosine(y, at) + sine(pairs.turn_neighbours(y), at) : y);
      });
    } else if constexpr (!Tables::Pairs::kAreVectors) {
      row.for_each_vector([&](const Coordinate& at) {
        const auto y = input(at);
        if (!pairs.may_rotate(at)) return emit(at, y);
        const auto turned = pairs.turn(input(pairs.partners(at)), at);
        emit(at, pairs.choose(cosine(y, at) + sine(turned, at), y, at));
      });
    } else {
      // The thread that has the first vector of a pair takes both, so neither is normalised twice.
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

  Position position_;
  HeldEntries<Row> cos_, sin_;
};

// The gradient of y is grad * cos - turn(grad * sin).
template <class Row>
struct RotateBackward : BackwardHooks<Row> {
  using Vector = typename Row::Vector;

  static FUSEDNORM_DEVICE void prefetch(const BackwardParams& p, const Row& row, int buffer) {
    Tables<Row>(p, row, Position(p, row)).prefetch(buffer);
  }

  // Undoing the rotation is too dear to repeat in both passes, so a row that stays on chip keeps
  // the result in registers.
  template <class Gradient>
  static FUSEDNORM_DEVICE auto through_mix(const BackwardParams& p, const Row& row, Gradient grad) {
    if constexpr (Row::kIsStreaming) {
      return [&p, &row, grad](const Coordinate& at) {
        return unrotated(Tables<Row>(p, row, Position(p, row)), grad, at);
      };
    } else {
      Vector all[Row::kVectors];
      with_tables(p, row, Position(p, row),
                  [&](const auto& tables) { unrotate_all(row, tables, grad, all); });
      return [all](const Coordinate& at) { return all[at.vector]; };
    }
  }

 private:
  template <class Tables, class Gradient>
  static FUSEDNORM_DEVICE Vector unrotated(const Tables& tables, Gradient grad,
                                           const Coordinate& at) {
    const auto& pairs = tables.pairs();
    const Vector own = grad(at);
    if (!pairs.may_rotate(at)) return own;
    Vector turned;
    if constexpr (Tables::Pairs::kAreNeighbours) {
      turned = pairs.turn_neighbours(own * tables.sin(at));
    } else {
      turned = pairs.turn(grad(pairs.partners(at)) * tables.partners_sin(at), at);
    }
    return pairs.choose(multiply_add(own, tables.cos(at), -turned), own, at);
  }

  template <class Tables, class Gradient>
  static FUSEDNORM_DEVICE void unrotate_all(const Row& row, const Tables& tables, Gradient grad,
                                            Vector* all) {
    const auto& pairs = tables.pairs();
    constexpr bool kWithin = Tables::Pairs::kAreNeighbours;
    if constexpr (Row::kVectors == 2 && (kWithin || Tables::Pairs::kAreVectors)) {
      // In the usual heads of 64, 128 and 256, a thread's two vectors are each other's partners.
      if (row.halves_at(pairs.half())) {
        if (!row.exists()) return;
        const Coordinate low = row.coordinate(0), high = row.coordinate(1);
        const Vector of_low = grad(low), of_high = grad(high);
        const Vector low_sine = of_low * tables.sin(low);
        const Vector high_sine = of_high * tables.sin(high);
        const Vector low_turned = kWithin ? pairs.turn_neighbours(low_sine) : -high_sine;
        const Vector high_turned = kWithin ? pairs.turn_neighbours(high_sine) : low_sine;
        all[0] = multiply_add(of_low, tables.cos(low), -low_turned);
        all[1] = multiply_add(of_high, tables.cos(high), -high_turned);
        return;
      }
    }
    arch::sync_warp();
    row.for_each_vector(
        [&](const Coordinate& at) { all[at.vector] = unrotated(tables, grad, at); });
    arch::sync_warp();
  }
};

}  // namespace fusednorm
