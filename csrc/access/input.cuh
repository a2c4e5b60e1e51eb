// Forward's operands other than x, on their way to the threads of a row while x is in flight.
//
// The kernel takes each through the same steps. `locate` works out its address before the wait for
// the previous kernel, `fetch` and `prefetch` ask for it, and `settle` follows once the copies have
// landed. Where it waits in the meantime depends on the row, and the stage that reads it need not
// know: in shared memory if it is full-size, in L1 if rows share it, or in a short kernel's
// registers.
#pragma once

#include "access/row.cuh"

namespace fusednorm {

// Where an operand's row starts. A short kernel works that out before it waits for the previous
// kernel, and keeps it. The others save the registers, and work it out when it is needed.
template <class Row>
class Location {
 public:
  FUSEDNORM_DEVICE Location(const Row& row, const Operand& operand)
      : row_(row), operand_(operand), start_(Row::kIsShort ? row.cursor(operand).start : nullptr) {}

  // An output takes only the first of an `Input`'s steps.
  FUSEDNORM_DEVICE void locate() const { arch::have_ready(start_); }
  FUSEDNORM_DEVICE void fetch() const {}
  FUSEDNORM_DEVICE void prefetch() const {}
  FUSEDNORM_DEVICE void settle() const {}

  FUSEDNORM_DEVICE Cursor cursor() const {
    return Row::kIsShort ? Cursor{operand_, start_} : row_.cursor(operand_);
  }

 private:
  const Row& row_;
  const Operand& operand_;
  char* start_;
};

// A thread's vectors of one operand, in a short kernel. In the others this is empty.
template <class Row>
class Registers {
 public:
  FUSEDNORM_DEVICE void load(const Row& row, const Cursor& from) {
    const bool is_present = from.start != nullptr;
    row.for_each_vector_together([&](const Coordinate& at) {
      if (is_present & (at.remaining > 0)) bits_[at.vector] = row.load_packed(from, at);
    });
  }
  FUSEDNORM_DEVICE void fill(Bits value) {
#pragma unroll
    for (Bits& bits : bits_) bits = value;
  }
  FUSEDNORM_DEVICE Bits operator[](const Coordinate& at) const {
    return arch::opaque_bits(bits_[at.vector]);
  }

 private:
  mutable Bits bits_[Row::kIsShort ? Row::kVectors : 1] = {};
};

// An input of a stage. It may be absent, and must then not be read. With `kIsFactor` it may also
// have one value for each row.
template <class Row, bool kIsFactor = false>
class Input {
  using P = typename Row::Pack;

 public:
  // `number` picks the words that its prefetch lands in. An operand that is always full-size is
  // never prefetched, and needs none.
  FUSEDNORM_DEVICE Input(const Row& row, const Operand& operand, Prefetch number = kNoPrefetch)
      : row_(row), operand_(operand), number_(number), location_(row, operand) {}

  FUSEDNORM_DEVICE void locate() const { location_.locate(); }

  FUSEDNORM_DEVICE void fetch() {
    if constexpr (Row::kIsShort) {
      held_.load(row_, cursor());
    } else if (has_slots()) {
      row_.fetch(operand_);
    }
  }

  FUSEDNORM_DEVICE void prefetch() const {
    const bool has_columns = !(kIsFactor && Row::has(kRowScale) && operand_.is_one_per_row());
    if (!Row::kIsShort && number_ != kNoPrefetch && has_columns) row_.prefetch(cursor(), number_);
  }

  FUSEDNORM_DEVICE void settle() const {
    if (has_slots()) row_.settle(operand_);
  }

  // Returns a function from a coordinate to the operand's values. It holds the row's address, so it
  // is best made before a loop over the vectors.
  FUSEDNORM_DEVICE auto reader() const {
    return [this, from = cursor()](const Coordinate& at) {
      if constexpr (Row::kIsShort) return P::unpack(held_[at], operand_.dtype);
      if (number_ == kNoPrefetch) return row_.read(operand_, at);
      return kIsFactor ? row_.read_factor(from, at) : row_.read_either(from, at);
    };
  }

  // Like `reader`, but leaves the values packed. The function may be called only if the operand is
  // aligned, and has the format's own dtype.
  FUSEDNORM_DEVICE auto packed_reader() const {
    return [this, from = cursor()](const Coordinate& at) {
      if constexpr (!Row::kIsUnaligned)
        return Packed<P::kStorage>{Row::kIsShort ? held_[at] : row_.read_packed(from, at)};
    };
  }

 private:
  FUSEDNORM_DEVICE Cursor cursor() const { return location_.cursor(); }
  FUSEDNORM_DEVICE bool has_slots() const { return !Row::kIsHeld && operand_.is_full_size(); }

  const Row& row_;
  const Operand& operand_;
  Prefetch number_;
  Location<Row> location_;
  Registers<Row> held_;
};

// The weight or the bias, as apply_affine takes them.
template <class Row, bool kIsWeight>
class Parameter {
  using P = typename Row::Pack;
  static constexpr int N = P::kSize;
  static constexpr bool kIsCompiled = kIsWeight ? !Row::has(kNoNorm) : Row::has(kBias);

 public:
  FUSEDNORM_DEVICE Parameter(const KernelParams& p, const Row& row)
      : p_(p),
        row_(row),
        from_(Row::kHasRowParameters ? row.cursor(operand()) : Cursor{operand(), shared_start()}) {}

  // Whether to apply the parameter. A short kernel always does, to avoid a branch: it replaces an
  // absent weight by 1 and an absent bias by -0, which change no bit.
  FUSEDNORM_DEVICE explicit operator bool() const {
    return kIsCompiled && (Row::kIsShort || bool(operand()));
  }

  FUSEDNORM_DEVICE void locate() const {
    if constexpr (kIsCompiled) arch::have_ready(from_.start);
  }

  // In an unaligned row, the warp must synchronise between this and a read.
  FUSEDNORM_DEVICE void fetch() {
    if constexpr (kIsCompiled && Row::kIsShort) {
      held_.fill(P::pack(splat<N>(kIsWeight ? 1.f : -0.f), dtype()));
      held_.load(row_, from_);
    } else if constexpr (kIsCompiled && Row::kIsUnaligned && Row::kHasPlainParameters) {
      if (operand()) copy_end();
    }
  }

  FUSEDNORM_DEVICE void prefetch() const {
    if constexpr (kIsCompiled && !Row::kIsShort)
      row_.prefetch(from_, kIsWeight ? kWeightPrefetch : kBiasPrefetch);
  }

  FUSEDNORM_DEVICE Values<N> operator()(const Coordinate& at) const {
    if constexpr (Row::kIsShort) return P::unpack(held_[at], dtype());
    if constexpr (!Row::kHasPlainParameters) return row_.load(from_, at);
    const bool whole = !Row::kIsUnaligned || at.remaining >= N;
    return P::unpack(whole ? row_.load_packed(from_, at) : *end_slot(), dtype());
  }

  template <class Source>
  FUSEDNORM_DEVICE Values<N> operator()(const Gather<Source>& at) const {
    return row_.load(from_, at);
  }

  template <class At>
  FUSEDNORM_DEVICE Packed<P::kStorage> packed(const At& at) const {
    if constexpr (Row::kIsShort) return {held_[at]};
    return {row_.load_packed(from_, at)};
  }

 private:
  FUSEDNORM_DEVICE const Operand& operand() const { return kIsWeight ? p_.weight : p_.bias; }
  FUSEDNORM_DEVICE char* shared_start() const {
    return Row::kIsShort ? arch::opaque_global(operand().data) : operand().data;
  }
  FUSEDNORM_DEVICE DType dtype() const { return P::resolve(operand().dtype); }

  // The parameter may end within a vector, which cannot be loaded whole. So that part is copied to
  // shared memory, 16 bits at a time.
  FUSEDNORM_DEVICE void copy_end() const {
    const int halves = P::element_bytes(operand().dtype) / 2;
    const auto* source = arch::as_global(reinterpret_cast<const uint16_t*>(from_.start)) +
                         static_cast<unsigned>(p_.shape.width & -N) * halves;
    auto* target = reinterpret_cast<uint16_t*>(end_slot());
#pragma unroll 1
    for (int i = lane_in_run(); i < (p_.shape.width & (N - 1)) * halves; i += run_lanes()) {
      target[i] = source[i];
    }
  }

  // Each run has one such slot for the weight and one for the bias.
  FUSEDNORM_DEVICE Bits* end_slot() const {
    const int run = thread_in_block() >> (__ffs(run_lanes()) - 1);
    return reinterpret_cast<Bits*>(arch::shared_memory() + p_.shared.extra_offset) + 2 * run +
           !kIsWeight;
  }

  const KernelParams& p_;
  const Row& row_;
  Cursor from_;
  Registers<Row> held_;
};

}  // namespace fusednorm
