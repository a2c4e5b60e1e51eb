// Reads one row's cos and sin, for the rotary position embedding (rotate.cuh).
#pragma once

#include "stages/rotate_pairs.cuh"

namespace fusednorm {

// The row of the tables that a call with `positions` picks. A position that is out of range reads
// the first row, and forward's `spoil` then makes the results NaN.
class Position {
 public:
  Position() = default;

  template <class Params, class Row>
  FUSEDNORM_DEVICE Position(const Params& p, const Row& row) {
    if (!p.positions || !row.exists()) return;
    const auto* words =
        arch::as_global(reinterpret_cast<const uint32_t*>(row.address(p.positions)));
    // Both loads start at once. An int32's only word is its first and its last.
    const bool is_int64 = p.positions.column_stride == sizeof(int64_t);
    const uint32_t low = words[0], last = words[is_int64];
    is_valid_ = (!is_int64 | (last == 0)) & (low < p.stages.rotate.table_rows);
    index_ = is_valid_ ? low : 0;
  }

  FUSEDNORM_DEVICE bool is_valid() const { return is_valid_; }

  template <class Row>
  FUSEDNORM_DEVICE Cursor cursor(const KernelParams& p, const Row& row,
                                 const Operand& table) const {
    // With positions only the outermost stride is not zero, so the other indices do no harm.
    RowIndex index = row.index();
    if (p.positions) index.outer = index_;
    return {table, arch::opaque_global(table.row(index))};
  }

 private:
  uint32_t index_ = 0;
  bool is_valid_ = true;
};

// Gives each of half a vector's entries to two neighbours.
template <int N, class Entries>
FUSEDNORM_DEVICE Values<N> for_neighbours(const Entries& entries) {
  return tabulate<N>([&](int i) { return entries[i / 2]; });
}

// Heads share the tables, so those are read through L1.
template <class Row, Partners kPartners = Partners::kAny>
class Tables {
  static constexpr int N = Row::N;

 public:
  using Pairs = fusednorm::Pairs<Row, kPartners>;

  template <class Params>
  FUSEDNORM_DEVICE Tables(const Params& p, const Row& row, Position position)
      : row_(row),
        pairs_(p),
        columns_(p.stages.rotate.width >> p.options.pair_tables),
        cos_(position.cursor(p, row, p.cos)),
        sin_(position.cursor(p, row, p.sin)) {}

  FUSEDNORM_DEVICE const auto& pairs() const { return pairs_; }

  // Starts the tables on their way to L1, so that their misses overlap the row's. A warp's rows are
  // usually heads of one token, so each lane asks for one piece.
  FUSEDNORM_DEVICE void prefetch(int buffer) const {
    if constexpr (!Row::kIsUnaligned) {
      const int column = lane_in_warp() * 8;
      if (!row_.exists() || column >= columns_) return;
      row_.prefetcher(cos_, kCosPrefetch)(column, buffer);
      row_.prefetcher(sin_, kSinPrefetch)(column, buffer);
    }
  }

  FUSEDNORM_DEVICE auto cos(const Coordinate& at) const { return read(cos_, at); }
  FUSEDNORM_DEVICE auto sin(const Coordinate& at) const { return read(sin_, at); }
  FUSEDNORM_DEVICE auto partners_sin(const Coordinate& at) const {
    return row_.load(sin_, pairs_.partners_entries(at));
  }

 private:
  FUSEDNORM_DEVICE auto read(const Cursor& table, const Coordinate& at) const {
    if constexpr (Row::kIsPacked) {
      return Packed<Row::Pack::kStorage>{row_.load_packed(table, pairs_.entries(at))};
    } else if constexpr (kPartners != Partners::kSharedNeighbours) {
      return row_.load(table, pairs_.entries(at));
    } else {
      const Coordinate half{0, pairs_.in_head(at.column) >> 1, N};
      return for_neighbours<N>(row_.template load<N / 2>(table, half));
    }
  }

  const Row& row_;
  Pairs pairs_;
  int columns_;
  Cursor cos_, sin_;
};

// Calls use(tables), with the place of the partners as a part of their type. So it is tested once
// for a row, and not at every vector.
template <class Params, class Row, class Use>
FUSEDNORM_DEVICE void with_tables(const Params& p, const Row& row, Position position, Use use) {
  if constexpr (Row::kIsUnaligned) {
    use(Tables<Row>(p, row, position));
  } else {
    if constexpr (!Row::kIsPacked) {
      if (p.stages.rotate.dropped_bits)
        return use(Tables<Row, Partners::kSharedNeighbours>(p, row, position));
      if (p.options.interleaved) return use(Tables<Row, Partners::kNeighbours>(p, row, position));
      if (!Pairs<Row>(p).are_vectors()) return use(Tables<Row, Partners::kQuads>(p, row, position));
    }
    use(Tables<Row, Partners::kVector>(p, row, position));
  }
}

// In a spread kernel, the entries of one table for the thread's one vector. They stay as they were
// loaded until they are used, so the statistics need not wait for them.
template <class Row>
class HeldEntries {
  using Quad = Pack<kMixed>;

 public:
  FUSEDNORM_DEVICE void load(const Cursor& table, unsigned first_entry, const RotateHost& host) {
    const DType dtype = dtype_of(table.operand);
    const char* first = table.start + first_entry * size_of(dtype);
    quads_[0] = Quad::load(first, dtype);
    if (!host.dropped_bits) quads_[1] = Quad::load(first + 4 * size_of(dtype), dtype);
  }

  template <bool kHalfEntries>
  FUSEDNORM_DEVICE Values<Row::N> read(const Operand& table) const {
    const auto quad = [&](int first) { return Quad::unpack(quads_[first / 4], dtype_of(table)); };
    return kHalfEntries ? for_neighbours<Row::N>(quad(0)) : from_quads<Row::N>(quad);
  }

 private:
  static FUSEDNORM_DEVICE DType dtype_of(const Operand& table) {
    return Row::kIsUniform || table.dtype != DType::kFloat32 ? Row::Pack::kStorage : table.dtype;
  }

  Bits quads_[2] = {};
};

}  // namespace fusednorm
