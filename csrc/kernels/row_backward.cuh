// Backward over rows. Blocks are persistent: each walks its group's tiles round-robin, with threads
// owning fixed columns, and leaves one partial of the column sums for finalize.
#pragma once

#include "device/column_sums.cuh"
#include "device/moments.cuh"
#include "device/parameter.cuh"
#include "device/reduce.cuh"
#include "device/ring.cuh"
#include "device/rotary.cuh"
#include "device/stages.cuh"

namespace fusednorm {

template <class P, unsigned kFeatures, int kVectors>
class RowBackward {
  static constexpr int N = P::kSize;
  using Vector = Values<N>;
  using ThisRow =
      Row<P, kFeatures | (is_skewed(Family::kRowBackward, kFeatures) ? kSkewed : 0u), kVectors>;
  using ThisSeat = typename ThisRow::ThisSeat;

 public:
  FUSEDNORM_DEVICE explicit RowBackward(const BackwardParams& p)
      : p_(p),
        reducer_(p, ThisRow::kIsSmall),
        normed_sums_(p, kNormedSum),
        grad_sums_(p, kGradSum),
        branch_sums_(p, kBranchSum) {}

  FUSEDNORM_DEVICE void run() {
    const Partials& partials = p_.partials;
    const uint32_t group = ThisRow::kIsFlat ? 0 : partials.slices.quotient(blockIdx.x);
    const uint32_t group_start = group * partials.group_rows;
    const uint32_t first = (blockIdx.x - group * partials.slices.value) * blockDim.y;
    const uint32_t place = first + threadIdx.y;
    const ThisSeat seat(p_, phase_of(place));
    const bool idles = ThisRow::kIsSkewed && place >= partials.step_rows.value;
    const auto row_at = [&](int step, int stage) {
      const uint32_t row = place + step * partials.step_rows.value;
      return ThisRow(p_, seat, group_start + row, !idles && row < partials.group_rows, stage);
    };
    if constexpr (ThisRow::kIsSmall) {
      run_one(seat, row_at(0, 0));
    } else {
      const int steps = partials.step_rows.quotient(partials.group_rows - 1 - first) + 1;
      run_many(seat, ThisRow(p_, seat, group_start, true, 0), steps, row_at);
    }
    normed_sums_.finish(seat);
    if constexpr (kFeatures & kCentre) grad_sums_.finish(seat);
    if constexpr (kFeatures & kBranch) branch_sums_.finish(seat);
  }

 private:
  // The small twin: as small_forward, with a single tile that goes straight to registers.
  FUSEDNORM_DEVICE void run_one(const ThisSeat& seat, const ThisRow& row) {
    const char* stats = row.address(p_.stats);
    arch::have_ready(row.address(p_.x), row.address(p_.grad_out), stats, p_.weight.data,
                     row.address(p_.grad_x), block_partial(p_.partials, kNormedSum));
    arch::wait_for_previous_kernel(), arch::admit_next_kernel();
    row.fetch(p_.x), row.fetch(p_.grad_out);
    const Parameter<P, ThisRow, kVectors> weight(p_, row, {p_.weight, p_.weight.data}, kWeightSink);
    const Moments moments =
        row.exists() ? load_moments(arch::as_global(stats), centres()) : Moments{};
    row.for_each_vector_together(
        [&](const Spot& spot) { gains_[spot.vector] = weight.read(spot); });
    process(seat, row, moments, true);
  }

  // `any_row` is one of the group's, for the operands that they share.
  template <class RowAt>
  FUSEDNORM_DEVICE void run_many(const ThisSeat& seat, const ThisRow& any_row, int steps,
                                 RowAt row_at) {
    const Cursor weight = any_row.cursor(p_.weight);
    arch::have_ready(weight.start);
    arch::wait_for_previous_kernel();
    // Ahead of the ring's first copies, which would otherwise delay each of start's loads in turn.
    any_row.warm(weight, kWeightSink);
    if (has_scale()) any_row.warm(any_row.cursor(p_.scale), kBackwardScaleSink);
    run_ring<!ThisRow::kIsRagged>(
        p_, steps, [&](int step, int stage) { fetch(row_at(step, stage), stage); },
        [&] { start(any_row); },
        [&](int step, int stage) {
          const ThisRow row = row_at(step, stage);
          const void* stats = ThisRow::kIsStreaming ? row.address(p_.stats) : row.stats_slot();
          process(seat, row, load_moments(stats, centres()), step == 0);
        });
  }

  FUSEDNORM_DEVICE bool centres() const { return (kFeatures & kCentre) && p_.options.centre; }
  FUSEDNORM_DEVICE bool has_scale() const { return !ThisRow::kIsSkewed && p_.scale; }
  FUSEDNORM_DEVICE bool has_branch_scale() const { return !ThisRow::kIsSkewed && p_.branch_scale; }
  FUSEDNORM_DEVICE bool gates() const { return (kFeatures & kGate) && p_.gate; }
  FUSEDNORM_DEVICE bool scales_each_row() const {
    return (kFeatures & kModulate) && p_.scale.staged();
  }

  // Where a row of the input gradient starts within an aligned vector. The planner makes that the
  // same for all the skewed rows that a thread takes.
  FUSEDNORM_DEVICE int phase_of(uint32_t row) const {
    const auto address = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(p_.grad_x.data));
    return (address / P::element_bytes(p_.grad_x.dtype) + row * p_.shape.width) % N;
  }

  template <class Visit>
  FUSEDNORM_DEVICE void for_each_input(Visit visit) const {
    visit(p_.x), visit(p_.grad_out);
    const auto if_staged = [&](const Operand& operand) {
      if (operand.staged()) visit(operand);
    };
    if constexpr (kFeatures & kAdd) if_staged(p_.grad_summed);
    if constexpr ((kFeatures & kAdd) && !ThisRow::kIsSkewed) if_staged(p_.branch_scale);
    if constexpr (kFeatures & kBranch) if_staged(p_.branch);
    if constexpr (kFeatures & kGate) if_staged(p_.gate);
    if constexpr (kFeatures & kModulate) if_staged(p_.scale);
  }

  FUSEDNORM_DEVICE void fetch(const ThisRow& row, int stage) const {
    if (ThisRow::kIsStreaming || !row.exists()) return;
    for_each_input([&](const Operand& operand) { row.fetch(operand); });
    if constexpr (kFeatures & kRotate) Rotary<P, ThisRow>(p_, row).warm(stage);
    fetch_moments(row.stats_slot(), row.address(p_.stats), centres());
  }

  // What multiplies n in every row of the group: the weight and a shared scale.
  FUSEDNORM_DEVICE Vector load_gain(const ThisRow& row, const Spot& spot) const {
    const auto load = [&](const Operand& operand) { return row.load(row.cursor(operand), spot); };
    const Vector weight = effective_weight<N>(p_, [&] { return load(p_.weight); });
    if (!has_scale() || p_.scale.staged()) return weight;
    return weight * (load(p_.scale) + p_.options.scale_offset);
  }

  FUSEDNORM_DEVICE Vector gain(const ThisRow& row, const Spot& spot) const {
    if constexpr (kVectors > 0) return gains_[spot.vector];
    return load_gain(row, spot);
  }

  FUSEDNORM_DEVICE void start(const ThisRow& row) {
    if constexpr (kVectors > 0) {
      row.for_each_vector([&](const Spot& spot) { gains_[spot.vector] = load_gain(row, spot); });
    }
    reducer_.connect();
  }

  // Undoing the rotation is too dear to repeat, so a row on chip keeps the result in registers.
  FUSEDNORM_DEVICE void unrotate(const ThisRow& row) {
    const Rotary<P, ThisRow> rotary(p_, row);
    if (rotary.owns_partners()) {
      return rotary.backward_both(p_.grad_out, unrotated_[0], unrotated_[kVectors - 1]);
    }
    arch::sync_warp();
    row.for_each_vector(
        [&](const Spot& spot) { unrotated_[spot.vector] = rotary.backward(p_.grad_out, spot); });
    arch::sync_warp();
  }

  FUSEDNORM_DEVICE Vector output_gradient(const ThisRow& row, const Spot& spot) const {
    if constexpr (!(kFeatures & kRotate)) {
      return row.read(p_.grad_out, spot);
    } else if constexpr (kVectors > 0) {
      return unrotated_[spot.vector];
    } else {
      return Rotary<P, ThisRow>(p_, row).backward(p_.grad_out, spot);
    }
  }

  // Forward's intermediates at one vector. Both passes rebuild them from the slots, which costs
  // less than the registers to keep them would.
  struct Recomputed {
    Vector x, normed;
    Vector grad_out;
    Vector grad_affine;  // The gradient of n * gain.
    Gate<N> gate;
  };

  FUSEDNORM_DEVICE Recomputed recompute(const ThisRow& row, const Spot& spot,
                                        const Moments& moments) const {
    Recomputed r{};
    Vector input = r.x = row.read(p_.x, spot);
    r.grad_affine = r.grad_out = output_gradient(row, spot);
    if (gates()) {
      r.gate = activate<P>(row.read(p_.gate, spot), p_.options.activation);
      if (p_.options.gate_first) {
        input = input * r.gate.value;
      } else {
        r.grad_affine = r.grad_out * r.gate.value;
      }
    }
    if (scales_each_row()) {
      r.grad_affine = r.grad_out * (row.read(p_.scale, spot) + p_.options.scale_offset);
    }
    r.normed = moments.normalise(input);
    return r;
  }

  FUSEDNORM_DEVICE void process(const ThisSeat& seat, const ThisRow& row, const Moments& moments,
                                bool first_row) {
    for_each_input([&](const Operand& operand) { row.settle(operand); });
    if constexpr ((kFeatures & kRotate) && kVectors > 0) unrotate(row);

    float2 sums[ThisSeat::kParts] = {};
    row.for_each_vector([&](const Spot& spot) {
      const Recomputed r = recompute(row, spot, moments);
      const Vector normed = row.mask(r.normed, spot);
      const Vector grad_affine = row.mask(r.grad_affine, spot);
      const Vector grad_normed = grad_affine * gain(row, spot);
      const unsigned counted = row.counted(spot);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (counted >> i & 1) {
          add_gradient_terms(sums[i % ThisSeat::kParts], grad_normed[i], normed[i]);
        }
      }
      normed_sums_.add(spot, grad_affine, normed, first_row);
      if constexpr (kFeatures & kCentre)
        grad_sums_.add(spot, grad_affine, splat<N>(1.f), first_row);
    });
    const float2 means = gradient_means(reducer_.sum(seat.join(sums)), p_, centres());

    const Cursor grad_x = row.cursor(p_.grad_x), grad_gate = row.cursor(p_.grad_gate);
    row.for_each_vector([&](const Spot& spot) {
      const Recomputed r = recompute(row, spot, moments);
      const Vector grad_normed = r.grad_affine * gain(row, spot);
      Vector grad = tabulate<N>(
          [&](int i) { return moments.input_gradient(grad_normed[i], r.normed[i], means); });
      if (gates()) grad = through_gate(row, spot, r, grad, grad_gate);
      if (scales_each_row()) write_modulation_gradients(row, spot, r);
      if constexpr (kFeatures & kAdd) grad = through_add(row, spot, grad, first_row);
      if (p_.grad_x) row.write_result(grad_x, spot, grad);
    });
    if (p_.grad_x) row.finish_result(grad_x);
  }

  FUSEDNORM_DEVICE Vector affine_output(const ThisRow& row, const Spot& spot,
                                        const Recomputed& r) const {
    const Vector weighted = r.normed * gain(row, spot);
    return p_.bias ? weighted + row.load(row.cursor(p_.bias), spot) : weighted;
  }

  // These take the gradient of what was normalised, and return that of x.
  FUSEDNORM_DEVICE Vector through_gate(const ThisRow& row, const Spot& spot, const Recomputed& r,
                                       const Vector& grad, const Cursor& grad_gate) const {
    const bool first = p_.options.gate_first;
    if (p_.grad_gate) {
      const Vector grad_value = first ? grad * r.x : r.grad_out * affine_output(row, spot, r);
      row.write(grad_gate, spot, grad_value * r.gate.slope);
    }
    return first ? grad * r.gate.value : grad;
  }

  FUSEDNORM_DEVICE Vector through_add(const ThisRow& row, const Spot& spot, Vector grad,
                                      bool first_row) {
    if (p_.grad_summed) grad = grad + row.read(p_.grad_summed, spot);
    if (p_.grad_residual) row.write(row.cursor(p_.grad_residual), spot, grad);
    if ((kFeatures & kBranch) && p_.branch) {
      const Vector branch = row.read(p_.branch, spot);
      if (p_.grad_branch_scale) {
        row.write(row.cursor(p_.grad_branch_scale), spot, grad * branch);
      } else {
        branch_sums_.add(spot, row.mask(grad * branch, spot), splat<N>(1.f), first_row);
      }
    }
    if (!has_branch_scale()) return grad;
    return grad * row.read_either(row.cursor(p_.branch_scale), spot);
  }

  FUSEDNORM_DEVICE void write_modulation_gradients(const ThisRow& row, const Spot& spot,
                                                   const Recomputed& r) const {
    if (p_.grad_scale)
      row.write(row.cursor(p_.grad_scale), spot, r.grad_out * affine_output(row, spot, r));
    if (p_.grad_shift) row.write(row.cursor(p_.grad_shift), spot, r.grad_out);
  }

  const BackwardParams& p_;
  RowReducer reducer_;
  Vector gains_[kVectors > 0 ? kVectors : 1], unrotated_[kVectors > 0 ? kVectors : 1];
  ColumnSums<N, kVectors> normed_sums_, grad_sums_, branch_sums_;
};

template <class P, unsigned kFeatures, int kVectors>
FUSEDNORM_KERNEL(kMaxBackwardThreads, 1)
row_backward(FUSEDNORM_PARAMS(BackwardParams) p) {
  RowBackward<P, kFeatures, kVectors>(p).run();
}

}  // namespace fusednorm
