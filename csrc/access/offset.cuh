// Backward over unaligned rows, without shifting them. Each thread's vectors start `offset` columns
// early, which makes them aligned in memory at any width. The run's last vector takes what spills
// over, so its stretch is one vector shorter. Sums are arranged to have the bits of an offset of 0.
#pragma once

#include "access/unaligned.cuh"

namespace fusednorm {

// The value of the lane that is `distance` further on, going round the run. Every lane of the warp
// must call this.
FUSEDNORM_DEVICE float from_lane_ahead(float value, int distance) {
  return arch::shuffle(value, threadIdx.x + distance, run_lanes());
}

template <class A>
struct OffsetLayout : ThreadLayout<A> {
  static constexpr int N = A::N, kParts = N;
  int offset;
  unsigned owned = 0;  // A bit for each of the thread's elements within the stretch.

  // The offset is where the thread's first row of the input gradient starts within an aligned
  // vector. The planner makes that the same for all the rows that the thread takes.
  FUSEDNORM_DEVICE OffsetLayout(const BackwardBase& p, uint32_t row) : ThreadLayout<A>(p) {
    const auto address = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(p.grad.x.data));
    offset = (address / A::Pack::element_bytes(p.grad.x.dtype) + row * p.shape.width) % N;
    const int runs_before = (blockIdx.y * blockDim.x + threadIdx.x) / kWarpSize;
    const int start = this->first_column - (lane_in_run() + runs_before) * N;
    const int stop = start + A::kVectors * this->step() - N;
    this->first_column = arch::opaque(start + lane_in_run() * N - offset);
    this->end = stop < this->end ? stop : this->end;
#pragma unroll
    for (int v = 0; v < A::kVectors; ++v) {
      const int column = this->first_column + v * this->step();
      owned |= (first_elements<N>(this->end - column) & ~first_elements<N>(start - column))
               << v * N;
    }
    owned = arch::opaque(owned);
  }

  // Every lane of the warp must call this.
  FUSEDNORM_DEVICE float2 join(const float2 (&parts)[N]) const {
    // Without the offset, one lane would have these last parts and then the next lane's first ones.
    const unsigned before = arch::opaque_here((1u << offset) - 1);
    float2 sum{0.f, 0.f};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!(before >> i & 1)) sum = sum + parts[i];
    }
    sum = {from_lane_ahead(sum.x, -1), from_lane_ahead(sum.y, -1)};
#pragma unroll
    for (int i = 0; i < N - 1; ++i) {
      if (before >> i & 1) sum = sum + parts[i];
    }
    return sum;
  }

  // Undoes the offset in the thread's column sums. See `ThreadLayout::straighten`.
  FUSEDNORM_DEVICE int straighten(Values<N>* values) const {
#pragma unroll
    for (int v = 0; v < A::kVectors; ++v) {
      Values<2 * N> window;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float wrapped = values[v + 1 < A::kVectors ? v + 1 : v][i];
        window[i] = values[v][i];
        window[N + i] = from_lane_ahead(lane_in_run() == 0 ? wrapped : window[i], 1);
      }
#pragma unroll
      for (int bit = 2; bit >= 0; --bit) {
        const Values<2 * N> before = window;
        window = tabulate<2 * N>([&](int i) {
          const float stays = before[i], moves = before[(i + (1 << bit)) % (2 * N)];
          return offset >> bit & 1 ? moves : stays;
        });
      }
      values[v] = tabulate<N>([&](int i) { return window[i]; });
    }
    return this->first_column + offset;
  }
};

template <class A>
class OffsetRow : public UnalignedRow<A> {
  using P = typename A::Pack;

 public:
  using Layout = OffsetLayout<A>;
  using Row<A>::write_result, Row<A>::finish_result, A::N;

  FUSEDNORM_DEVICE OffsetRow(const KernelParams& p, const Layout& layout, uint32_t row, bool exists,
                             int buffer)
      : UnalignedRow<A>(p, layout, row, exists, buffer), owned_(exists ? layout.owned : 0) {}

  FUSEDNORM_DEVICE unsigned counted(const Coordinate& at) const {
    return arch::opaque_here(owned_ >> at.vector * N) & first_elements<N>(N);
  }

  // Only the input gradient is aligned by the offset.
  FUSEDNORM_DEVICE void write(const Cursor& to, const Coordinate& at,
                              const Values<N>& values) const {
    const DType dtype = to.operand.dtype;
    const unsigned wanted = counted(at);
    store_elements<P>(this->place(to, at), P::element_bytes(dtype), P::pack(values, dtype), dtype,
                      wanted, wanted == first_elements<N>(N));
  }

 private:
  unsigned owned_;
};

}  // namespace fusednorm
