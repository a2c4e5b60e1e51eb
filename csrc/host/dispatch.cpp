#include "host/dispatch.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace fusednorm {
namespace {

constexpr const char* kFinalizeName = "finalize";

struct Probes {
  std::atomic<bool> recording = false;
  std::mutex mutex;
  std::vector<std::string> launches;
  int multiprocessors = 0, shared_bytes = 0;
  bool clusters = true;
  std::optional<Tile> tile;
} probe_state;

void record(std::string name) {
  const std::lock_guard lock(probe_state.mutex);
  probe_state.launches.push_back(std::move(name));
}

DeviceFacts device_facts(int device) {
  thread_local std::vector<DeviceFacts> known;
  const size_t index = std::max(device, 0);
  if (known.size() <= index) known.resize(index + 1);
  if (known[index].multiprocessors == 0) known[index] = runtime::query_device(device);

  DeviceFacts facts = known[index];
  facts.clusters &= probe_state.clusters;
  if (probe_state.shared_bytes) {
    facts.shared_bytes = std::min(facts.shared_bytes, probe_state.shared_bytes);
  }
  if (probe_state.multiprocessors) {
    facts.multiprocessors = probe_state.multiprocessors;
    for (int size = 1; size <= kMaxCluster; ++size) {
      facts.resident_clusters[size] = std::max(1, facts.multiprocessors / size);
    }
  }
  return facts;
}

// Whether every vector of `count` elements, taken along a dimension of stride `step`, is one
// aligned access.
bool moves_in_vectors(const Operand& operand, const int64_t& step, int count) {
  const int size = size_of(operand.dtype);
  uintptr_t bits = reinterpret_cast<uintptr_t>(operand.data);
  for (const int64_t* stride : {operand.row_strides, operand.row_strides + 1,
                                operand.row_strides + 2, &operand.column_stride}) {
    if (stride != &step) bits |= static_cast<uintptr_t>(*stride);
  }
  return step == size && (bits & (std::min(count * size, kVectorBytes) - 1)) == 0;
}

using Operands = std::initializer_list<Operand*>;

template <class Test>
bool all_present(Operands operands, Test test) {
  return std::all_of(operands.begin(), operands.end(),
                     [&](const Operand* operand) { return !*operand || test(*operand); });
}

// Completes `problem` from the operands, plans it, and writes the plan into `p`. `roundings` are
// the dtypes that intermediates are rounded to. Each run of `lane_columns` columns must lie in
// adjacent lanes.
Plan plan_call(Problem problem, KernelParams& p, Operands inputs, Operands outputs,
               std::initializer_list<DType> roundings, int lane_columns, int device) {
  const DType own = p.x.dtype;
  const auto convertible = [&](DType dtype) { return dtype == own || dtype == DType::kFloat32; };
  const bool uniform = all_present(inputs,
                                   [&](const Operand& in) {
                                     return in.staged() ? in.dtype == own : convertible(in.dtype);
                                   }) &&
                       all_present(outputs, [&](const Operand& out) { return out.dtype == own; }) &&
                       std::all_of(roundings.begin(), roundings.end(), convertible);
  problem.format = uniform ? own : kMixed;

  const auto is_parameter = [&](const Operand& operand) {
    return &operand == &p.weight || &operand == &p.bias;
  };
  const auto all_operands = [&](auto test) {
    return all_present(inputs, test) && all_present(outputs, test);
  };
  if (problem.family == Family::kRowForward || problem.family == Family::kRowBackward) {
    const int count = vector_size(problem.format);
    const auto aligned = [&](const Operand& operand) {
      return moves_in_vectors(operand, operand.column_stride, count);
    };
    const int rotated_run = p.options.rotary_width / (p.options.interleaved ? 1 : 2);
    if ((p.shape.width | rotated_run) % count != 0 || !all_operands(aligned)) {
      problem.features |= kRagged;
    }
    problem.least_threads = std::max(1, lane_columns / count);
  } else {
    const auto rows_align = [&](Format format) {
      const int count = vector_size(format);
      return p.shape.inner.value % count == 0 && all_operands([&](const Operand& operand) {
               return is_parameter(operand) ||
                      moves_in_vectors(operand, operand.row_strides[kRowDims - 1], count);
             });
    };
    if (!rows_align(problem.format)) {
      // The mixed format's shorter vectors may still fit, as in a 14 x 14 image.
      if (rows_align(kMixed)) {
        problem.format = kMixed;
      } else {
        problem.features |= kRagged;
      }
    }
  }

  const auto plain = [&](const Operand& parameter) {
    return parameter.dtype == p.x.dtype &&
           moves_in_vectors(parameter, parameter.column_stride, kVectorBytes);
  };
  problem.plain_parameters =
      p.options.weight_offset == 0.f && all_present({&p.weight, &p.bias}, plain);
  problem.width = p.shape.width;
  problem.rows = p.shape.rows;
  problem.flat = p.shape.inner.value == p.shape.rows;
  const auto gapless = [&](const Operand& operand) {
    const int64_t size = size_of(operand.dtype);
    return is_parameter(operand) || (operand.column_stride == size &&
                                     operand.row_strides[kRowDims - 1] == size * p.shape.width);
  };
  problem.dense = problem.flat && all_operands(gapless);
  problem.streams = static_cast<int>(
      std::count_if(inputs.begin(), inputs.end(), [](const Operand* in) { return in->staged(); }));
  const Plan plan = make_plan(problem, device_facts(device), probe_state.tile);
  p.tile = plan.tile;
  p.shared = plan.shared;
  p.pace = plan.pace;
  int stream = 0;
  for (Operand* input : inputs) {
    if (input->staged()) input->slot = stream++ * plan.stream_bytes;
  }
  return plan;
}

void launch(const Plan& plan, const void* params, int device) {
  const Family family = kVariants[plan.variant].family;
  const auto find = plan.format == DType::kBFloat16  ? bfloat16_kernel
                    : plan.format == DType::kFloat16 ? float16_kernel
                                                     : mixed_kernel;
  Launch launch{find(plan.variant),
                {plan.blocks, static_cast<unsigned>(plan.tile.cluster)},
                {static_cast<unsigned>(plan.tile.threads), static_cast<unsigned>(plan.tile.rows)},
                plan.shared.bytes,
                plan.tile.cluster > 1,
                device_facts(device).overlaps_launches};
  if (family == Family::kColumnForward || family == Family::kColumnBackward) {
    std::swap(launch.block[0], launch.block[1]);
  }
  if (probe_state.recording) record(kernel_name(plan.format, plan.variant));
  runtime::launch(device, launch, params);
}

bool varies_by_row(const Operand& operand) {
  return operand.row_strides[0] || operand.row_strides[1] || operand.row_strides[2];
}

// Whether each row of a flat `input` starts as far into an aligned vector, of any format, as that
// of the dense `output` does.
bool in_phase(const Operand& input, const Operand& output, int width) {
  const auto start = [](const Operand& operand) {
    return reinterpret_cast<uintptr_t>(operand.data) / size_of(operand.dtype);
  };
  const int64_t drift = input.row_strides[kRowDims - 1] / size_of(input.dtype) - width;
  return input.column_stride == size_of(input.dtype) &&
         ((start(input) - start(output)) | drift) % vector_size(DType::kFloat16) == 0;
}

// Views the groups as [outer][kept][inner], where `job.out` varies along the kept dimensions.
void split_blocks(FinalizeJob& job, const Shape& shape, const Partials& partials) {
  const uint32_t sizes[] = {shape.rows / shape.middle.value / shape.inner.value, shape.middle.value,
                            shape.inner.value};
  uint32_t inner_rows = 1;
  for (int dim = kRowDims - 1; dim >= 0; --dim) {
    if (job.out.row_strides[dim] == 0) {
      (job.kept == 1 ? inner_rows : job.outer) *= sizes[dim];
    } else if (job.outer == 1) {
      job.kept *= sizes[dim];
    } else {
      throw std::invalid_argument(
          "fusednorm: a broadcast operand must vary along adjacent dimensions");
    }
  }
  job.inner = Divisor(inner_rows / partials.group_rows * partials.slices.value);
}

}  // namespace

Plan plan_forward(ForwardParams& p, bool contiguous_rows, int device) {
  Problem problem{};
  problem.family = contiguous_rows ? Family::kRowForward : Family::kColumnForward;
  problem.features = (p.residual ? kAdd : 0u) |
                     (p.gate || varies_by_row(p.weight) || varies_by_row(p.bias) ? kGate : 0u) |
                     (p.scale ? kModulate : 0u) | (p.cos ? kRotate : 0u) |
                     (p.quantisation.values ? kQuantise : 0u);
  problem.group_rows = p.shape.rows;
  problem.main_streams = p.residual || p.gate ? 2 : 1;
  const Rounding& r = p.rounding;
  const Plan plan = plan_call(
      problem, p,
      {&p.x, &p.residual, &p.branch_scale, &p.gate, &p.scale, &p.shift, &p.weight, &p.bias, &p.cos,
       &p.sin},
      {&p.out, &p.summed},
      {r.branch, r.normed, r.weighted, r.affine, r.factor, r.modulated, r.cosine, r.sine, r.result},
      p.quantisation.scaling == Scaling::kPerGroup ? kScaleGroup : 0, device);
  p.cold_blocks = plan.cold_blocks;
  p.summed.slot = p.x.slot;  // The sum replaces x on chip.
  return plan;
}

void launch_forward(const ForwardParams& params, const Plan& plan, int device) {
  launch(plan, &params, device);
}

BackwardLaunch::BackwardLaunch(BackwardParams& p, const SharedGradients& gradients,
                               uint32_t group_rows, bool contiguous_rows, int device)
    : params_(p), gradients_(gradients), device_(device) {
  Problem problem{};
  const bool adds = p.grad_summed || p.grad_residual || p.branch_scale;
  problem.features = (adds ? kAdd : 0u) | (p.gate ? kGate : 0u) |
                     (p.scale.staged() ? kModulate : 0u) | (p.branch ? kBranch : 0u) |
                     (p.options.centre || needs(kGradSum) ? kCentre : 0u) | (p.cos ? kRotate : 0u);
  problem.family = contiguous_rows ? Family::kRowBackward : Family::kColumnBackward;
  problem.group_rows = group_rows;
  problem.in_phase =
      all_present({&p.x, &p.grad_out, &p.grad_summed, &p.gate},
                  [&](const Operand& in) { return in_phase(in, p.grad_x, p.shape.width); });
  problem.one_group = !p.scale && !p.branch_scale && group_rows == p.shape.rows;
  plan_ = plan_call(problem, p,
                    {&p.x, &p.grad_out, &p.grad_summed, &p.branch, &p.branch_scale, &p.gate,
                     &p.scale, &p.weight, &p.bias, &p.cos, &p.sin},
                    {&p.grad_x, &p.grad_residual, &p.grad_branch_scale, &p.grad_gate, &p.grad_scale,
                     &p.grad_shift},
                    {}, 0, device);
  p.partials.pitch = round_up(p.shape.width, vector_size(plan_.format));
  p.partials.group_rows = group_rows;
  p.partials.step_rows = Divisor(plan_.step_rows);
  p.partials.slices = Divisor(plan_.slices);
}

bool BackwardLaunch::needs(int sum) const {
  const SharedGradients& g = gradients_;
  if (sum == kNormedSum) return g.weight || g.scale;
  if (sum == kGradSum) return g.bias || g.shift || (g.scale && params_.bias);
  return static_cast<bool>(g.branch_scale);
}

bool BackwardLaunch::sums_are_gradients() const {
  const Variant& variant = kVariants[plan_.variant];
  return plan_.blocks == 1 && variant.family == Family::kRowBackward &&
         !(variant.features & kRagged) && !params_.scale && !gradients_.branch_scale;
}

int64_t BackwardLaunch::scratch_floats() const {
  if (sums_are_gradients()) return 0;
  const int sums = needs(kNormedSum) + needs(kGradSum) + needs(kBranchSum);
  return int64_t{sums} * plan_.blocks * params_.partials.pitch;
}

// With A the sum of g * n and B that of g over a group, and s its scale:
//   weight: s A    bias: s B    scale: weight A + bias B    shift: B
// A scale that differs in every row is already part of g.
int BackwardLaunch::plan_finalize(FinalizeParams& finalize) const {
  using Term = FinalizeJob::Term;
  const BackwardParams& p = params_;
  float* const* sums = p.partials.sums;
  const Operand scale = p.scale.staged() ? Operand{} : p.scale;
  int count = 0;
  const auto add = [&](const Operand& out, const Term& first, const Term& second = {}) {
    if (!out) return;
    FinalizeJob& job = finalize.jobs[count++];
    job.out = out;
    job.terms[0] = first;
    job.terms[1] = second;
    split_blocks(job, p.shape, p.partials);
    // Threads add about five partial sums each. A warp reads whole 128-byte lines, unless the rows
    // are so narrow that this would leave most multiprocessors idle.
    const int64_t depth = ceil_div(int64_t{job.outer} * job.inner.value, 5);
    const int deepest = int64_t{job.kept} * p.shape.width <= 2048 ? 128 : 32;
    job.lanes = kFinalizeThreads / power_of_two_above(std::min<int64_t>(depth, deepest));
    job.column_blocks = Divisor(ceil_div(p.shape.width, job.lanes * kFinalizeColumns));
  };
  add(gradients_.weight, {sums[kNormedSum], scale, p.options.scale_offset});
  add(gradients_.bias, {sums[kGradSum], scale, p.options.scale_offset});
  add(gradients_.scale, {sums[kNormedSum], p.weight, p.options.weight_offset},
      p.bias ? Term{sums[kGradSum], p.bias, 0.f} : Term{});
  add(gradients_.shift, {sums[kGradSum], {}, 0.f});
  add(gradients_.branch_scale, {sums[kBranchSum], {}, 0.f});
  finalize.shape = p.shape;
  finalize.partials = p.partials;
  return count;
}

void BackwardLaunch::run(float* scratch) {
  if (sums_are_gradients()) {
    for (const auto& [sum, gradient] :
         {std::pair{kNormedSum, &gradients_.weight}, std::pair{kGradSum, &gradients_.bias}}) {
      params_.partials.sums[sum] = reinterpret_cast<float*>(gradient->data);
      params_.partials.dtypes[sum] = gradient->dtype;
    }
    return launch(plan_, &params_, device_);
  }
  for (int sum = 0; sum < kColumnSums; ++sum) {
    if (!needs(sum)) continue;
    params_.partials.sums[sum] = scratch;
    scratch += int64_t{plan_.blocks} * params_.partials.pitch;
  }
  FinalizeParams finalize;
  const unsigned jobs = plan_finalize(finalize);
  launch(plan_, &params_, device_);
  if (jobs == 0) return;

  unsigned blocks = 0;
  for (unsigned i = 0; i < jobs; ++i) {
    blocks = std::max(blocks, finalize.jobs[i].kept * finalize.jobs[i].column_blocks.value);
  }
  if (probe_state.recording) record(kFinalizeName);
  runtime::launch(device_,
                  {finalize_kernel(),
                   {blocks, jobs},
                   {kFinalizeThreads, 1},
                   kFinalizeThreads * kFinalizeColumns * sizeof(float),
                   false,
                   device_facts(device_).overlaps_launches},
                  &finalize);
}

namespace probes {

std::vector<std::string> kernel_names() {
  std::vector<std::string> names{kFinalizeName};
  for (const Format format : {DType::kFloat16, DType::kBFloat16, kMixed}) {
    for (int variant = 0; variant < kVariantCount; ++variant) {
      names.push_back(kernel_name(format, variant));
    }
  }
  return names;
}

void record_launches(bool on) { probe_state.recording = on; }

std::vector<std::string> take_launches() {
  const std::lock_guard lock(probe_state.mutex);
  return std::exchange(probe_state.launches, {});
}

void pretend_device(int multiprocessors, int shared_bytes, bool clusters) {
  probe_state.multiprocessors = multiprocessors;
  probe_state.shared_bytes = shared_bytes;
  probe_state.clusters = clusters;
}

void force_tile(const std::optional<Tile>& tile) { probe_state.tile = tile; }

}  // namespace probes
}  // namespace fusednorm
