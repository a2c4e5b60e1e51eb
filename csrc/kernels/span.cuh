// Plain norms of narrow rows of odd width (device/span.cuh). Blocks are (threads per row, rows),
// and walk the tiles round-robin with their parameters in registers.
#pragma once

#include "device/column_sums.cuh"
#include "device/ring.cuh"
#include "device/span.cuh"
#include "kernels/row_forward.cuh"

namespace fusednorm {

// As run_ring, with a span for each step.
template <class P, bool kIsFlat, class Fetch, class Start, class Process>
FUSEDNORM_DEVICE void run_spans(const KernelParams& p, const Window<P, kIsFlat>& window,
                                Fetch fetch, Start start, Process process) {
  const uint32_t first = blockIdx.x * blockDim.y, step_rows = gridDim.x * blockDim.y;
  const uint32_t place = arch::keep(first + threadIdx.y - window.row);
  const auto span_at = [&](int step, int stage) {
    return Span<P, kIsFlat>(p, window, place + step * step_rows, stage);
  };
  const int steps = (p.shape.rows - 1 - first) / step_rows + 1;
  arch::wait_for_previous_kernel();
  run_ring<false>(
      p, steps, [&](int step, int stage) { fetch(span_at(step, stage), stage); }, start,
      [&](int step, int stage) {
        arch::sync_warp();
        process(span_at(step, stage), stage);
        arch::sync_warp();
      });
}

template <class P, bool kIsFlat>
FUSEDNORM_KERNEL(kMaxBackwardThreads, 1)
span_forward(FUSEDNORM_PARAMS(ForwardParams) p) {
  using Vector = typename P::Vector;
  const Window<P, kIsFlat> window(p);
  Vector weight{}, bias{};
  const auto start = [&] {
    weight = effective_weight<P::kSize>(p, [&] { return window.load(p, p.weight, kWeightSink); });
    if (p.bias) bias = window.load(p, p.bias, kBiasSink);
  };
  const auto process = [&](const Span<P, kIsFlat>& span, int) {
    const Vector x = span.read(p.x);
    LaneReducer reducer;
    const Moments moments = row_moments(p, span, reducer, [&](const Spot&) { return x; });
    if (keeps_moments(p, span)) store_moments(span.address(p.stats), moments, p.options.centre);
    const Vector y = apply_affine<P, false>(
        moments.normalise(x), p, [&] { return weight; }, [&] { return bias; });
    span.write(p.out, round_result<P>(y, p));
  };
  run_spans(p, window, [&](const Span<P, kIsFlat>& span, int) { span.fetch(p.x); }, start, process);
}

// Adds the sums of the block's rows into its partial. Every thread of the block must call this,
// after its last row: it reuses the slots.
template <class ThisWindow, int N>
FUSEDNORM_DEVICE void fold_columns(const BackwardParams& p, ColumnSum which, Values<N> sums,
                                   const ThisWindow& window) {
  if (!p.partials.sums[which]) return;
#pragma unroll 1
  for (int mask = blockDim.x; mask < kWarpSize; mask *= 2) {
    sums = tabulate<N>([&](int i) { return sums[i] + arch::shuffle_xor(sums[i], mask); });
  }
  float* shares = reinterpret_cast<float*>(arch::shared_memory() + p.shared.slots_offset);
  const int width = p.shape.width, threads = blockDim.x * blockDim.y;
  arch::sync_block();
  if (lane_in_warp() < static_cast<int>(blockDim.x)) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (window.counts(i)) shares[warp_in_block() * width + window.first_column + i] = sums[i];
    }
  }
  arch::sync_block();
#pragma unroll 1
  for (int column = thread_in_block(); column < p.partials.pitch; column += threads) {
    float total = 0.f;
    for (int warp = 0; column < width && warp < threads / kWarpSize; ++warp) {
      total += shares[warp * width + column];
    }
    block_partial(p.partials, which)[column] = total;
  }
}

template <class P, bool kIsFlat>
FUSEDNORM_KERNEL(kMaxBackwardThreads, 1)
span_backward(FUSEDNORM_PARAMS(BackwardParams) p) {
  constexpr int N = P::kSize;
  const Window<P, kIsFlat> window(p);
  const bool centre = p.options.centre;
  char* stats = arch::keep_shared(first_slot(p, 0) + p.shared.stats_offset +
                                  lane_in_warp() * sizeof(Moments));
  Values<N> weight, normed_sums{}, grad_sums{};
  const auto fetch = [&](const Span<P, kIsFlat>& span, int stage) {
    span.fetch(p.x), span.fetch(p.grad_out);
    if (span.exists()) {
      fetch_moments(stats + stage * p.shared.stage_bytes, span.address(p.stats), centre);
    }
  };
  const auto start = [&] {
    weight = effective_weight<N>(p, [&] { return window.load(p, p.weight, kWeightSink); });
  };
  const auto process = [&](const Span<P, kIsFlat>& span, int stage) {
    const Moments moments = load_moments(stats + stage * p.shared.stage_bytes, centre);
    const Values<N> normed = moments.normalise(span.read(p.x)), grad_out = span.read(p.grad_out);
    if (span.exists()) {
      normed_sums = multiply_add(grad_out, normed, normed_sums), grad_sums = grad_sums + grad_out;
    }
    const Values<N> grad_normed = grad_out * weight;
    float2 sums{0.f, 0.f};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (window.counts(i)) add_gradient_terms(sums, grad_normed[i], normed[i]);
    }
    const float2 means = gradient_means(LaneReducer::sum(sums), p, centre);
    if (!p.grad_x) return;
    span.write(p.grad_x, tabulate<N>([&](int i) {
                 return moments.input_gradient(grad_normed[i], normed[i], means);
               }));
  };
  run_spans(p, window, fetch, start, process);
  fold_columns(p, kNormedSum, normed_sums, window);
  fold_columns(p, kGradSum, grad_sums, window);
}

}  // namespace fusednorm
