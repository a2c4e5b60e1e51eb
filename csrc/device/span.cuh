// Narrow rows of odd width, which are mostly ends: stored row by row, they would be parts of
// sectors. A span is the rows that some lanes move together, between global and shared memory, in
// whole aligned vectors. It is all of a warp's rows if they are adjacent (kFlat), and else one row.
// Its image on chip is as misaligned as it is in memory.
#pragma once

#include "device/seat.cuh"

namespace fusednorm {

// The N adjacent columns that a thread owns. Windows are spread evenly over the row and overlap, so
// none is cut short, and only the first few columns ever need a mask.
template <class P, bool kIsFlat>
struct Window {
  static constexpr int N = P::kSize;

  char* image;  // Of the span, in the first stream of the first stage.
  int row;      // Within the span.
  int first_column;
  int repeated;      // Of its first columns, how many the thread before has too.
  bool shares_last;  // The next thread has its last column too.

  FUSEDNORM_DEVICE explicit Window(const KernelParams& p) {
    const int run = lane_in_warp() >> (__ffs(blockDim.x) - 1);
    const auto start = [&](int thread) {
      return window_start(thread, blockDim.x, N, p.shape.width);
    };
    image = first_slot(p, kIsFlat ? 0 : run * span_vectors(blockDim.x, N, size_of(P::kStorage)));
    row = arch::keep(kIsFlat ? run : 0);
    first_column = arch::keep(start(threadIdx.x));
    repeated = arch::keep(threadIdx.x > 0 ? start(threadIdx.x - 1) + N - first_column : 0);
    shares_last = threadIdx.x + 1 < blockDim.x && start(threadIdx.x + 1) < first_column + N;
  }

  FUSEDNORM_DEVICE bool counts(int i) const { return i >= kMostRepeated || i >= repeated; }

  // A weight or bias. Every thread of the block must call this.
  FUSEDNORM_DEVICE Values<N> load(const KernelParams& p, const Operand& parameter,
                                  Sink number) const {
    float* all = reinterpret_cast<float*>(arch::shared_memory() + p.shared.extra_offset) +
                 number * p.shape.width;
#pragma unroll 1
    for (int i = thread_in_block(); i < p.shape.width; i += blockDim.x * blockDim.y) {
      all[i] = load_element(parameter, parameter.data, i);
    }
    arch::sync_block();
    return tabulate<N>([&](int i) { return all[first_column + i]; });
  }
};

// One thread's share of one span.
template <class P, bool kIsFlat>
class Span {
 public:
  static constexpr int N = P::kSize;
  using ThisWindow = Window<P, kIsFlat>;

  FUSEDNORM_DEVICE Span(const KernelParams& p, const ThisWindow& window, uint32_t first_row,
                        int stage)
      : p_(p), window_(window), image_(window.image + stage * p.shared.stage_bytes) {
    const int left = static_cast<int>(p.shape.rows - first_row);
    const int most = kIsFlat ? kWarpSize >> (__ffs(blockDim.x) - 1) : 1;
    rows_ = left < 0 ? 0 : left < most ? left : most;
    index_ = kIsFlat ? RowIndex{0, 0, first_row} : p.shape.locate(rows_ > 0 ? first_row : 0);
  }

  // These are of the thread's own row, and as in Row, with the window as its one vector.
  FUSEDNORM_DEVICE bool exists() const { return window_.row < rows_; }
  FUSEDNORM_DEVICE char* address(const Operand& operand) const {
    return operand.row({index_.outer, index_.middle, index_.inner + window_.row});
  }
  template <class Visit>
  FUSEDNORM_DEVICE void for_each_vector(Visit visit) const {
    visit(Spot{0, window_.first_column, N});
  }
  FUSEDNORM_DEVICE Values<N> mask(const Values<N>& values, const Spot&) const {
    return tabulate<N>([&](int i) { return window_.counts(i) ? values[i] : 0.f; });
  }

  // Starts copying a staged operand. The warp must synchronise once the copies have landed.
  FUSEDNORM_DEVICE void fetch(const Operand& operand) const {
    if (rows_ == 0) return;
    char* start = operand.row(index_);
    const int size = P::element_bytes(operand.dtype), row_bytes = p_.shape.width * size;
    const int first = phase(start), end = first + rows_ * row_bytes;
    char* image = image_ + operand.slot;
    const auto address = reinterpret_cast<uintptr_t>(start);
    if ((address >= operand.covered_from) &
        (address + static_cast<unsigned>((rows_ - 1) * row_bytes) < operand.covered_to)) {
      return for_each_share(image, sector_of(start), first - (kVectorBytes - 1), end,
                            [](char* slot, char* source) { arch::copy_async<Bits>(slot, source); });
    }
#pragma unroll 1
    for (int i = lane(); i < rows_ * p_.shape.width; i += lanes()) {
      copy_element(image + first + i * size, arch::as_global(start + i * operand.column_stride),
                   size);
    }
  }

  // Unspecified if the row does not exist.
  FUSEDNORM_DEVICE Values<N> read(const Operand& operand) const {
    return with_dtype(operand.dtype, [&](DType dtype) {
      const int at = own_bytes(operand, dtype);
      const auto* words = reinterpret_cast<const uint32_t*>(image_ + operand.slot + (at & -4));
      return tabulate<N>([&](int i) {
        if (dtype == DType::kFloat32) return bit_cast<float>(words[i]);
        return Pair::unpack({straddle(words[i / 2], words[i / 2 + 1], at), 0, 0, 0}, dtype)[i % 2];
      });
    });
  }

  // Goes through x's image, so comes after all reads. Every lane of the warp must call this.
  FUSEDNORM_DEVICE void write(const Operand& operand, const Values<N>& values) const {
    char* image = image_ + p_.x.slot;
    arch::sync_warp();
    with_dtype(operand.dtype, [&](DType dtype) {
      const int at = own_bytes(operand, dtype);
      auto* words = reinterpret_cast<uint32_t*>(arch::keep_shared(image + at + (at & 2)));
      if (dtype == DType::kFloat32) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (window_.counts(i)) words[i] = bit_cast<uint32_t>(values[i]);
        }
        return;
      }
      const auto pair = [&](int i) {
        return Pair::pack({{values[2 * i], values[2 * i + 1]}}, dtype).x;
      };
      // A whole word belongs to the thread that its second element counts for.
      const bool shifted = at & 2;
#pragma unroll
      for (int i = 0; i < N / 2 - 1; ++i) {
        if (window_.counts(2 * i + 1) || (shifted && window_.counts(2 * i + 2))) {
          words[i] = straddle(pair(i), pair(i + 1), at);
        }
      }
      auto* halves = reinterpret_cast<uint16_t*>(arch::keep_shared(image + at));
      const uint32_t last = pair(N / 2 - 1);
      if (!shifted) words[N / 2 - 1] = last;
      if (shifted & window_.counts(0)) halves[0] = pair(0);
      if (shifted & !window_.shares_last) halves[N - 1] = last >> 16;
    });
    arch::sync_warp();
    flush(image, operand);
  }

 private:
  using Pair = Pack<P::kStorage, 2>;

  static FUSEDNORM_DEVICE int lanes() { return kIsFlat ? kWarpSize : blockDim.x; }
  static FUSEDNORM_DEVICE int lane() { return kIsFlat ? lane_in_warp() : threadIdx.x; }

  // An image begins with the sector that its span starts in, so lanes pair up on whole sectors.
  static FUSEDNORM_DEVICE int phase(const char* start) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(start)) & (kSectorBytes - 1);
  }
  static FUSEDNORM_DEVICE char* sector_of(const char* start) {
    return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(start) & -uintptr_t{kSectorBytes});
  }

  FUSEDNORM_DEVICE int own_bytes(const Operand& operand, DType dtype) const {
    return phase(operand.row(index_)) +
           (window_.row * p_.shape.width + window_.first_column) * size_of(dtype);
  }

  // Calls use(dtype) with a constant, so that it does not branch for each element.
  template <class Use>
  static FUSEDNORM_DEVICE auto with_dtype(DType dtype, Use use) {
    if (P::is_float(dtype)) return use(DType::kFloat32);
    return P::resolve(dtype) == DType::kBFloat16 ? use(DType::kBFloat16) : use(DType::kFloat16);
  }

  // Calls visit(in the image, in memory) for the lane's share of the vectors that start from byte
  // `from` until byte `to`.
  template <class Visit>
  static FUSEDNORM_DEVICE void for_each_share(char* image, char* memory, int from, int to,
                                              Visit visit) {
    const int first = lane() * kVectorBytes, step = lanes() * kVectorBytes;
    image = arch::keep_shared(image + first), memory = arch::keep_global(memory + first);
    from -= first, to = arch::keep(to - first);
    if constexpr (kIsFlat) {
#pragma unroll
      for (int i = 0; i * kWarpSize < span_vectors(kWarpSize, N, size_of(P::kStorage)); ++i) {
        if ((i > 0 || from <= 0) & (i * step < to)) visit(image + i * step, memory + i * step);
      }
    } else {
#pragma unroll 1
      for (int at = 0; at < to; at += step) {
        if (at >= from) visit(image + at, memory + at);
      }
    }
  }

  static FUSEDNORM_DEVICE void copy_element(char* target, const char* source, int size) {
    if (size == 4) return store_bytes<4>(target, load_bytes<4>(source));
    store_bytes<2>(target, load_bytes<2>(source));
  }

  // Whole vectors, and then the single elements at the span's two ends.
  FUSEDNORM_DEVICE void flush(char* image, const Operand& operand) const {
    char* start = operand.row(index_);
    const int size = P::element_bytes(operand.dtype);
    const int first = phase(start), end = first + rows_ * p_.shape.width * size;
    char* target = arch::as_global(sector_of(start));
    for_each_share(image, target, first, end - (kVectorBytes - 1), [](char* slot, char* to) {
      store_bytes<kVectorBytes>(arch::as_global(to), load_bytes<kVectorBytes>(slot));
    });
    const int head = -first & (kVectorBytes - 1);
    const int whole = (end & -kVectorBytes) - (first + head);
    const int skipped = whole > 0 ? whole : 0;
#pragma unroll 1
    for (int single = lane() * size; single < end - first - skipped; single += lanes() * size) {
      const int at = first + single + (single < head ? 0 : skipped);
      copy_element(target + at, image + at, size);
    }
  }

  const KernelParams& p_;
  const ThisWindow& window_;
  char* image_;
  int rows_;
  RowIndex index_;
};

}  // namespace fusednorm
