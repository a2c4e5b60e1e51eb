// The geometry of the rotary position embedding, which both its directions share (rotate.cuh).
#pragma once

#include "stages/hooks.cuh"

namespace fusednorm {

// Where the partners of a vector's columns lie, as far as that is known at compile time.
enum class Partners {
  kAny,
  kNeighbours,        // They lie within the vector itself.
  kSharedNeighbours,  // Likewise, and a pair shares its entries, which are half a table's vector.
  kVector,            // They are another vector.
  kQuads,             // They are halves of two other vectors, as in a 16-bit head of 72.
};

// Which columns are rotated, and where their partners and their entries in the tables are.
//
// In an aligned row, a vector lies wholly within a head's rotated columns or outside them, and each
// four of its columns lie within one half of those. In an unaligned row each column is on its own.
template <class Row, Partners kPartners = Partners::kAny>
class Pairs {
  static constexpr int N = Row::N;
  static constexpr bool kIsAligned = !Row::kIsUnaligned;
  using Vector = Values<N>;

 public:
  // Code that these rule out is better left out with `if constexpr`, which shortens the build.
  static constexpr bool kAreNeighbours =
      kPartners == Partners::kNeighbours || kPartners == Partners::kSharedNeighbours;
  static constexpr bool kAreVectors = kPartners == Partners::kVector;

  template <class Params>
  FUSEDNORM_DEVICE explicit Pairs(const Params& p)
      : host_(p.stages.rotate),
        interleaved_(kPartners == Partners::kAny ? p.options.interleaved : kAreNeighbours) {}

  FUSEDNORM_DEVICE int half() const { return host_.width >> 1; }
  FUSEDNORM_DEVICE int in_head(int column) const {
    return Row::has(kHeads) ? column - host_.head.quotient(column) * host_.head.value : column;
  }

  // Whether each vector holds its own partners.
  FUSEDNORM_DEVICE bool lie_within_vectors() const { return kIsAligned && interleaved_; }
  // Whether a vector's partners are one other whole vector, given that it does not hold them.
  FUSEDNORM_DEVICE bool are_vectors() const {
    if constexpr (kPartners != Partners::kAny) return kPartners == Partners::kVector;
    return kIsAligned && (N == 4 || !(half() & 4));
  }

  FUSEDNORM_DEVICE bool may_rotate(const Coordinate& at) const {
    return !kIsAligned || is_rotated(at.column);
  }

  // These three return a `Gather`: of a vector's partners, of its entries in a table, and of its
  // partners' entries.
  FUSEDNORM_DEVICE auto partners(const Coordinate& at) const {
    return sources(at, !are_vectors(), [this](int column) { return column + to_partner(column); });
  }
  FUSEDNORM_DEVICE auto entries(const Coordinate& at) const {
    return sources(at, false, [this](int column) { return entry(in_head(column)); });
  }
  FUSEDNORM_DEVICE auto partners_entries(const Coordinate& at) const {
    return sources(at, !are_vectors(),
                   [this](int column) { return entry(in_head(column) + to_partner(column)); });
  }

  // Returns turn(y), given the partners' values.
  FUSEDNORM_DEVICE Vector turn(const Vector& partners, const Coordinate& at) const {
    return tabulate<N>([&](int i) {
      const bool is_first = to_partner(at.column + (kPartners == Partners::kVector ? 0
                                                    : kIsAligned                   ? i & 4
                                                                                   : i)) > 0;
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

  // As an unsigned number, a column before the fold wraps to more than itself.
  FUSEDNORM_DEVICE int entry(unsigned in_head) const {
    if constexpr (kAreNeighbours) return in_head;
    const unsigned folded = in_head - host_.fold;
    const int index = folded < in_head ? folded : in_head;
    return kIsAligned ? index : index >> host_.dropped_bits;
  }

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

}  // namespace fusednorm
