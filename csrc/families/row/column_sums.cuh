// The sums over rows that parameter gradients need, for the columns that one thread owns.
#pragma once

#include "access/row.cuh"
#include "device/assignment.cuh"

namespace fusednorm {

template <int N>
struct alignas(kVectorBytes) AlignedValues : Values<N> {};

// The sums stay in registers until the block *folds* them: it adds up those of all its rows of
// threads, and stores them as one partial.
template <int N, int kVectors, unsigned kFeatures>
class ColumnSums {
 public:
  FUSEDNORM_DEVICE explicit ColumnSums(const BackwardBase& p) : p_(p) {}

  FUSEDNORM_DEVICE void add(ColumnSum which, const Coordinate& at, const Values<N>& a,
                            const Values<N>& b, bool) {
    Values<N>& sum = sums_[which][at.vector];
    if (gathers(kFeatures, which)) sum = multiply_add(a, b, sum);
  }

  // Every thread of the block must call this, after its last row: it reuses the slots.
  template <class Layout>
  FUSEDNORM_DEVICE void finish(const Layout& layout, uint32_t partial) {
#pragma unroll
    for (int which = 0; which < kColumnSums; ++which) {
      if (gathers(kFeatures, which) && p_.partials.sums[which])
        fold(which, layout.straighten(sums_[which]), layout, p_.partials.of_block(which, partial));
    }
  }

 private:
  using Quad = AlignedValues<4>;

  template <class Layout>
  FUSEDNORM_DEVICE void fold(int which, int first_column, const Layout& layout, float* partial) {
    const int rows = blockDim.y, row = threadIdx.y;
    const auto slot = [&](int owner, int v, int quad) -> Quad& {
      Quad* all = reinterpret_cast<Quad*>(arch::shared_memory() + p_.shared.slots_offset);
      return all[((owner * kVectors + v) * (N / 4) + quad) * blockDim.x + threadIdx.x];
    };
    if (rows > 1) arch::sync_block();
    // Each round, the upper half of the rows that are left hand their sums to the lower half.
#pragma unroll 1
    for (int left = rows; left > 1; left = (left + 1) / 2) {
      const int lower = (left + 1) / 2;
      if (row >= lower && row < left) {
        for_each_quad(which, [&](int v, int quad, Quad& own) { slot(row, v, quad) = own; });
      }
      arch::sync_block();
      if (row + lower < left) {
        for_each_quad(which, [&](int v, int quad, Quad& own) {
          own = Quad{own + Quad(slot(row + lower, v, quad))};
        });
      }
    }
    if (blockDim.x < kWarpSize ? warp_in_block() > 0 : row > 0) return;
    // A call with a constant dtype spares fp32, the usual case, a branch for each quad.
    const DType dtype = p_.partials.dtypes[which];
    if (dtype == DType::kFloat32)
      return store(which, first_column, layout, partial, DType::kFloat32);
    store(which, first_column, layout, partial, dtype);
  }

  // Stores the first row's sums. Every lane of its warps must call this.
  template <class Layout>
  FUSEDNORM_DEVICE void store(int which, int first_column, const Layout& layout, float* sums,
                              DType dtype) const {
    char* partial = reinterpret_cast<char*>(sums);
    const int end = threadIdx.y == 0 ? layout.end : 0;
    const auto put = [&](int column, const Values<4>& quad) {
      if (column >= end) return;
      char* target = partial + static_cast<unsigned>(column * size_of(dtype));
      Pack<kMixed>::store(target, Pack<kMixed>::pack(quad, dtype), dtype);
    };
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int column = first_column + v * layout.step();
      const Values<N>& own = sums_[which][v];
      if constexpr (N == 4) {
        put(column, own);
      } else {
        // Neighbours swap a quad, because halves of sectors take as long to store as whole ones.
        const bool paired = blockDim.x > 1, odd = threadIdx.x % 2;
        const Values<4> swapped = tabulate<4>([&](int i) {
          const float low = own[i], high = own[4 + i];
          return arch::shuffle_xor(odd ? low : high, paired);
        });
        put(odd ? column - 4 : column,
            tabulate<4>([&](int i) { return odd ? swapped[i] : own[i]; }));
        put(column + (paired && !odd ? 8 : 4),
            tabulate<4>([&](int i) { return odd ? own[4 + i] : swapped[i]; }));
      }
    }
  }

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_quad(int which, Visit visit) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int quad = 0; quad < N / 4; ++quad) {
        Quad own{tabulate<4>([&](int i) { return sums_[which][v][quad * 4 + i]; })};
        visit(v, quad, own);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums_[which][v][quad * 4 + i] = own[i];
      }
    }
  }

  const BackwardBase& p_;
  Values<N> sums_[kColumnSums][kVectors] = {};
};

// A streamed row has too many columns for registers, and a block to itself, so the sums grow in the
// block's partial.
template <int N, unsigned kFeatures>
class ColumnSums<N, 0, kFeatures> {
 public:
  FUSEDNORM_DEVICE explicit ColumnSums(const BackwardBase& p) : p_(p) {}

  FUSEDNORM_DEVICE void add(ColumnSum which, const Coordinate& at, const Values<N>& a,
                            const Values<N>& b, bool first_row) {
    if (!gathers(kFeatures, which) || !p_.partials.sums[which]) return;
    using Aligned = AlignedValues<N>;
    auto* sums = reinterpret_cast<Aligned*>(
        arch::as_global(p_.partials.of_block(which, Assignment(p_).partial(p_)) + at.column));
    Aligned before{};
    if (!first_row) before = *sums;
    *sums = Aligned{multiply_add<N>(a, b, before)};
  }

  template <class Layout>
  FUSEDNORM_DEVICE void finish(const Layout&, uint32_t) const {}

 private:
  const BackwardBase& p_;
};

}  // namespace fusednorm
