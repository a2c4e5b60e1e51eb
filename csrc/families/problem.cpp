// Works out a call's format and access from its operands, and has it planned (see problem.h).
#include "families/problem.h"

#include <algorithm>

#include "families/device.h"
#include "families/finalize/finalize.h"

namespace fusednorm {
namespace {

// The operands of a call that have a value for each row or column, in the order of their buffers.
class OperandList {
 public:
  void add(Operand& operand) {
    if (operand.placement != Placement::kScalar) list_[size_++] = &operand;
  }
  void add(PerOperand<Operand>& all) {
    for (int id = 0; id < Id::kCount; ++id) add(all[id]);
  }
  Operand* const* begin() const { return list_; }
  Operand* const* end() const { return list_ + size_; }

 private:
  Operand* list_[2 * Id::kCount];
  int size_ = 0;
};

struct Operands {
  OperandList inputs, outputs;

  // Whether every input and every full-size output passes the test.
  template <class Test>
  bool all(Test test) const {
    const auto input_passes = [&](const Operand* input) { return test(*input); };
    const auto output_passes = [&](const Operand* out) {
      return !out->is_full_size() || test(*out);
    };
    return std::all_of(inputs.begin(), inputs.end(), input_passes) &&
           std::all_of(outputs.begin(), outputs.end(), output_passes);
  }
};

// Whether each `count` elements, taken along the dimension whose stride is `step`, are one aligned
// access. `step` must be one of the operand's own members.
bool moves_in_vectors(const Operand& operand, const int64_t& step, int count) {
  const int size = size_of(operand.dtype);
  uintptr_t bits = reinterpret_cast<uintptr_t>(operand.data);
  for (const int64_t* stride : {operand.row_strides, operand.row_strides + 1,
                                operand.row_strides + 2, &operand.column_stride}) {
    if (stride != &step) bits |= static_cast<uintptr_t>(*stride);
  }
  return step == size && (bits & (std::min(count * size, kVectorBytes) - 1)) == 0;
}

// Whether the row kernels can move `count` columns of the operand at a time. A transposed one moves
// in pieces of adjacent rows instead, none of which may leave the innermost dimension.
bool aligns_for_rows(const Operand& operand, const Shape& shape, int count) {
  if (operand.is_one_per_row()) return true;
  if (operand.placement == Placement::kQuads) count = 4;
  if (operand.placement != Placement::kTransposed)
    return moves_in_vectors(operand, operand.column_stride, count);
  const int rows = kTransposedPieceBytes / size_of(operand.dtype);
  return shape.inner.value % rows == 0 &&
         moves_in_vectors(operand, operand.row_strides[kRowDims - 1], rows);
}

// Whether the column kernels can move `count` rows of every full-size operand at a time.
bool aligns_for_columns(const Operands& operands, const Shape& shape, int count) {
  return shape.inner.value % count == 0 && operands.all([&](const Operand& operand) {
    return !operand.is_full_size() ||
           moves_in_vectors(operand, operand.row_strides[kRowDims - 1], count);
  });
}

// A 16-bit format needs every full-size operand to have its dtype. It converts only to and from
// fp32, and its vectors are longer than the mixed format's.
Format choose_format(const Operands& operands, const Needs& needs, DType own) {
  const auto bit = [](DType dtype) { return 1u << static_cast<int>(dtype); };
  const unsigned convertible = bit(own) | bit(DType::kFloat32);
  const bool has_own_dtypes = operands.all([&](const Operand& operand) {
    return operand.is_full_size() ? operand.dtype == own : convertible & bit(operand.dtype);
  });
  const bool needs_shorter_vectors = needs.column_counts % vector_size(own) == vector_size(kMixed);
  const bool can_round = !(needs.rounded_dtypes & ~convertible);
  return has_own_dtypes && can_round && !needs_shorter_vectors ? own : kMixed;
}

unsigned allowed_access(const KernelParams& p, const Operands& operands, const Needs& needs,
                        Format format) {
  const auto is_plain = [&](const Operand& parameter) {
    return !parameter || (parameter.dtype == p.x.dtype &&
                          moves_in_vectors(parameter, parameter.column_stride, kVectorBytes));
  };
  const auto has_the_format = [&](const Operand& operand) { return operand.dtype == format; };
  unsigned allowed = is_plain(p.weight) && is_plain(p.bias) ? kPlainParameters : 0u;
  if (format == kMixed || operands.all(has_the_format)) allowed |= kUniform;
  return allowed | (needs.allows_packed ? kPacked : 0u);
}

// Tries the column kernels if the problem asks for them, and else or after that the row kernels.
std::optional<Plan> plan_for_family(Problem problem, KernelParams& p, const Operands& operands,
                                    const Needs& needs, const DeviceFacts& device) {
  int count = vector_size(problem.format);
  const bool is_forward = problem.family == Family::kColumnForward;
  if (is_forward || problem.family == Family::kColumnBackward) {
    if (problem.transposed_streams) return {};
    if (!aligns_for_columns(operands, p.shape, count)) problem.needed_access |= kUnaligned;
    while (count > 1 && !aligns_for_columns(operands, p.shape, count)) count /= 2;
    p.piece_rows = count;
    problem.piece_bytes = count * size_of(p.x.dtype);
    if (const auto plan = plan_columns(problem, device, probes::forced_tile())) return plan;
    problem.family = is_forward ? Family::kRowForward : Family::kRowBackward;
    problem.needed_access |= kUnaligned;
  } else if ((p.shape.width | needs.column_counts) % count != 0 ||
             !operands.all([&](const Operand& o) { return aligns_for_rows(o, p.shape, count); })) {
    problem.needed_access |= kUnaligned;
  }
  if (problem.transposed_streams) return plan_transposed_rows(problem, device);
  problem.least_threads = std::max(1, needs.adjacent_columns / vector_size(problem.format));
  return plan_rows(problem, device, probes::forced_tile());
}

// Gives each full-size input its place in a buffer. An output that a kernel reads again takes x's.
void place_in_buffers(const Operands& operands, const Plan& plan, int transposed_streams) {
  int streams = 0, tiles = 0;
  for (Operand* input : operands.inputs) {
    if (input->placement == Placement::kFullSize) {
      input->shared_offset = streams++ * plan.stream_bytes;
    } else if (input->placement == Placement::kTransposed) {
      input->shared_offset = tiles++ * plan.shared.tiles_bytes / transposed_streams;
    }
  }
  const Operand& x = **operands.inputs.begin();
  for (Operand* output : operands.outputs) output->shared_offset = x.shared_offset;
}

// Completes `problem` from the operands, plans it, and writes the plan into `p`.
std::optional<Plan> plan_call(Problem problem, KernelParams& p, const Operands& operands,
                              const Needs& needs, const DeviceFacts& device) {
  problem.format = choose_format(operands, needs, p.x.dtype);
  problem.needed_features = needs.features;
  problem.allowed_access |= allowed_access(p, operands, needs, problem.format);
  problem.main_streams = needs.main_streams;
  problem.width = p.shape.width;
  problem.rows = p.shape.rows;
  problem.card = &tuning_for(device);
  for (const Operand* input : operands.inputs) {
    problem.streams += input->is_full_size();
    problem.transposed_streams += input->placement == Placement::kTransposed;
  }
  const std::optional<Plan> plan = plan_for_family(problem, p, operands, needs, device);
  if (!plan) return {};
  p.tile = plan->tile;
  p.shared = plan->shared;
  p.pace = plan->pace;
  p.cold_blocks = plan->cold_blocks;
  p.unspread_threads = plan->unspread_threads;
  p.halved_vectors = plan->halved_vectors;
  place_in_buffers(operands, *plan, problem.transposed_streams);
  return plan;
}

void add_stages_operands(HostStages& stages, Operands& operands) {
  stages.each([&](auto& stage) {
    stage.for_each_input([&](Operand& input) { operands.inputs.add(input); });
    stage.for_each_output([&](Operand& output) { operands.outputs.add(output); });
  });
}

bool varies_by_row(const Operand& operand) {
  return operand.row_strides[0] || operand.row_strides[1] || operand.row_strides[2];
}

// Whether an operand other than the weight and the bias may make the rows differ.
bool has_other_factors(const KernelParams& p) {
  for (int id = 0; id < Id::kCount; ++id) {
    const Role role = kOperands[id].role;
    if (p[id] && (role == Role::kModulation || role == Role::kFactor)) return true;
  }
  return false;
}

}  // namespace

std::optional<Plan> plan_forward(const Outline& call, ForwardParams& p, bool contiguous_rows,
                                 bool follows_add, const DeviceFacts& device) {
  Needs needs;
  if (follows_add) needs.main_streams = 2;
  p.stages.each_used_by(call, [&](auto& stage) { stage.set_up_forward(call, p, needs); });
  const Rounding& r = p.rounding;
  for (const DType dtype : {r.normed, r.weighted, r.affine, r.result}) needs.round_to(dtype);

  Operands operands;
  operands.inputs.add(p);
  operands.outputs.add(p.out);
  add_stages_operands(p.stages, operands);

  Problem problem{contiguous_rows ? Family::kRowForward : Family::kColumnForward};
  if (varies_by_row(p.weight) || varies_by_row(p.bias)) problem.needed_access = kRowParameters;
  problem.cohort_rows = p.shape.rows;
  problem.rows_beside = call.rows_beside;
  if (has_dense_rows(p.x, p.shape, 1) && moves_in_vectors(p.x, p.x.column_stride, kVectorBytes))
    problem.dense_row_bytes = int64_t{p.shape.width} * size_of(p.x.dtype);
  const std::optional<Plan> plan = plan_call(problem, p, operands, needs, device);
  if (plan) p.lookahead = plan->lookahead;
  return plan;
}

std::optional<Plan> plan_backward(const Outline& call, BackwardParams& p, uint32_t cohort_rows,
                                  bool contiguous_rows, DeviceFacts device) {
  Needs needs;
  p.stages.each_used_by(call, [&](auto& stage) { stage.set_up_backward(call, p, needs); });
  const SummedGradients gradients = summed_gradients(p);
  for (int sum = 0; sum < kColumnSums; ++sum)
    needs.add(features_to_gather(sum), gradients.needs(sum));

  Operands operands;
  operands.inputs.add(p);
  operands.inputs.add(p.grad_out);
  operands.outputs.add(p.grad);
  add_stages_operands(p.stages, operands);

  Problem problem{contiguous_rows ? Family::kRowBackward : Family::kColumnBackward};
  problem.cohort_rows = cohort_rows;
  problem.is_one_cohort = contiguous_rows && cohort_rows == p.shape.rows && !has_other_factors(p);
  if (problem.is_one_cohort) problem.allowed_access = kOffset;
  device.spare_multiprocessors = spare_multiprocessors(device);
  std::optional<Plan> plan = plan_call(problem, p, operands, needs, device);
  if (!plan) return {};

  p.partials.pitch = round_up(p.shape.width, vector_size(plan->kernel.format));
  p.partials.cohort_rows = cohort_rows;
  p.partials.slices = Divisor(plan->slices);
  std::copy_n(plan->crews, 2, p.crews);
  // Only the aligned row kernels can write their sums in another dtype, and without padding.
  const Variant& variant = plan->kernel.traits();
  const bool can_write_gradients =
      variant.family == Family::kRowBackward && !(variant.access & kUnaligned);
  plan->finalizes =
      !(can_write_gradients && sum_into_gradients(gradients, p.shape, plan->blocks, p.partials));
  return plan;
}

}  // namespace fusednorm
