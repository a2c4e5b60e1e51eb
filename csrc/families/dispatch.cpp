#include "families/dispatch.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace fusednorm {
namespace {

struct Probes {
  std::atomic<bool> recording = false;
  std::mutex mutex;
  std::vector<std::string> launches;
  int multiprocessors = 0, shared_bytes = 0;
  bool clusters = true;
  float bytes_per_cycle = 0.f;
  std::optional<Tile> tile;

  void record(std::string name) {
    const std::lock_guard lock(mutex);
    launches.push_back(std::move(name));
  }
} probe_state;

template <Format kFormat>
constexpr const void* (*kFinders[kUnits])(int, int) = {
    find_kernel<kFormat, 0>, find_kernel<kFormat, 1>, find_kernel<kFormat, 2>,
    find_kernel<kFormat, 3>};

DeviceFacts device_facts(int device) {
  thread_local std::vector<DeviceFacts> known;
  const size_t index = std::max(device, 0);
  if (known.size() <= index) known.resize(index + 1);
  if (known[index].multiprocessors == 0) known[index] = runtime::query_device(device);

  DeviceFacts facts = known[index];
  facts.clusters &= probe_state.clusters;
  if (probe_state.bytes_per_cycle) facts.bytes_per_cycle = probe_state.bytes_per_cycle;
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

// What `read_environment` found last: a number of multiprocessors to spare, or one of these.
constexpr int kSingleProcess = -1, kDistributedJob = -2;
std::atomic<int> room_asked_for = kSingleProcess;

// Making room for many costs a little, so that is for the processes of a distributed job, which
// NCCL's kernels run beside.
int spare_multiprocessors(const DeviceFacts& device) {
  const int room = room_asked_for.load(std::memory_order_relaxed);
  if (room == kSingleProcess) return device.multiprocessors >= 32;
  if (room == kDistributedJob) return device.multiprocessors / 4;
  return std::min(room, device.multiprocessors / 2);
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

// Whether a transposed operand moves in aligned pieces, none of which leaves the innermost rows.
bool moves_across_rows(const Operand& operand, const Shape& shape) {
  const int count = kTransposedPieceBytes / size_of(operand.dtype);
  return shape.inner.value % count == 0 &&
         moves_in_vectors(operand, operand.row_strides[kRowDims - 1], count);
}

// Visits the operands that a call has: those of `all`, then `more`.
template <class Visit>
void for_each(PerOperand<Operand>& all, std::initializer_list<Operand*> more, Visit visit) {
  for (int id = 0; id < Id::kCount; ++id) {
    if (all[id] && kOperands[id].role != Role::kSeed) visit(all[id]);
  }
  for (Operand* operand : more) {
    if (*operand) visit(*operand);
  }
}

// Completes `problem` from the operands, plans it, and writes the plan into `p`. `inputs(visit)`
// and `outputs(visit)` visit them. Each run of `lane_columns` columns must lie in adjacent lanes.
template <class Inputs, class Outputs>
std::optional<Plan> plan_call(Problem problem, KernelParams& p, Inputs inputs, Outputs outputs,
                              const Rounding& r, int lane_columns, int device) {
  const auto all = [&](auto test) {
    bool passes = true;
    inputs([&](const Operand& input) { passes &= test(input); });
    outputs([&](const Operand& output) { passes &= !output.staged() || test(output); });
    return passes;
  };
  const DType own = p.x.dtype;
  const auto convertible = [&](DType dtype) { return dtype == own || dtype == DType::kFloat32; };
  const auto roundings = {r.branch,    r.normed, r.weighted, r.affine, r.factor,
                          r.modulated, r.cosine, r.sine,     r.result};
  const bool uniform =
      all([&](auto& o) { return o.staged() ? o.dtype == own : convertible(o.dtype); });
  // Partners are read in quads, and everything else in vectors.
  const int rotated_run =
      p.rotary_width | p.options.head_size | (p.options.interleaved ? 0 : p.rotary_width / 2 % 4);
  const bool needs_shorter = rotated_run % vector_size(own) == vector_size(kMixed);
  problem.format =
      uniform && !needs_shorter && std::all_of(roundings.begin(), roundings.end(), convertible)
          ? own
          : kMixed;

  const bool rows = problem.family == Family::kRowForward || problem.family == Family::kRowBackward;
  const auto aligns = [&](int count) {
    return (rows ? p.shape.width | rotated_run : p.shape.inner.value) % count == 0 &&
           all([&](const Operand& o) {
             if (&o == &p.branch_scale && is_one_to_a_row(o)) return true;
             if (o.slot == kTransposedSlot) return moves_across_rows(o, p.shape);
             if (rows) return moves_in_vectors(o, o.column_stride, count);
             return !o.staged() || moves_in_vectors(o, o.row_strides[kRowDims - 1], count);
           });
  };
  const auto plain = [&](const Operand& parameter) {
    return !parameter || (parameter.dtype == own &&
                          moves_in_vectors(parameter, parameter.column_stride, kVectorBytes));
  };
  problem.plain_parameters = p.options.weight_offset == 0.f && plain(p.weight) && plain(p.bias);
  problem.width = p.shape.width;
  problem.rows = p.shape.rows;
  problem.flat = p.shape.inner.value == p.shape.rows;
  inputs([&](const Operand& input) {
    problem.streams += input.staged(), problem.transposed_streams += input.slot == kTransposedSlot;
  });
  DeviceFacts facts = device_facts(device);
  problem.is_starved = facts.is_starved();
  if (problem.family == Family::kRowBackward || problem.family == Family::kColumnBackward)
    facts.spare_multiprocessors = spare_multiprocessors(facts);
  std::optional<Plan> plan;
  int count = vector_size(problem.format);
  if (!aligns(count)) problem.access |= kUnaligned;
  if (problem.transposed_streams) {
    if (rows) plan = plan_transposed_rows(problem, facts);
    if (!plan) return {};
  } else if (!rows) {
    while (count > 1 && !aligns(count)) count /= 2;
    p.piece_rows = count, problem.piece_bytes = count * size_of(own);
    plan = plan_columns(problem, facts, probe_state.tile);
  }
  if (!plan) {
    if (problem.family == Family::kColumnForward) problem.family = Family::kRowForward;
    if (problem.family == Family::kColumnBackward) problem.family = Family::kRowBackward;
    if (!rows) problem.access |= kUnaligned;
    problem.least_threads = std::max(1, lane_columns / vector_size(problem.format));
    plan = plan_rows(problem, facts, probe_state.tile);
  }
  if (p.options.l2) {  // Its statistic is that of an RMSNorm that takes a sum, and has no eps.
    p.most_rstd = p.options.eps > 0 ? 1 / p.options.eps : INFINITY;
    p.options.eps = 0, p.shape.inverse_width = 1;
    p.inverse_gain = p.options.gain == 0 ? 0 : 1 / p.options.gain;
  }
  if (p.cos) p.head = Divisor(p.options.head_size ? p.options.head_size : p.shape.width);
  if (const double share = p.options.dropout_p; p.seed) {
    p.drop_below = static_cast<uint32_t>(std::min(share * 0x1p32, 0x1p32 - 1));
    p.kept_scale = share < 1 ? static_cast<float>(1 / (1 - share)) : 0.f;
  }
  p.tile = plan->tile, p.shared = plan->shared, p.pace = plan->pace;
  int streams = 0, tiles = 0;
  inputs([&](Operand& input) {
    input.slot = input.slot == kTransposedSlot
                     ? tiles++ * p.shared.tiles_bytes / problem.transposed_streams
                 : input.staged() ? streams++ * plan->stream_bytes
                                  : -1;
  });
  return plan;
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

bool is_segmented(const Plan& plan) { return kVariants[plan.variant].access & kSegmented; }

// The first of a segmented plan's two launches, which writes no gradient.
void sum_segments(BackwardParams& p, const Plan& plan, float* sums, int device) {
  p.segment_sums = sums;
  if (!p.grad.x && !p.grad.residual) return;  // The parameters' gradients need no row's sums.
  BackwardParams first = p;
  first.grad = {}, first.grad_summed = {};
  std::fill_n(first.partials.sums, kColumnSums, nullptr);
  launch(plan, &first, device);
  p.has_segment_sums = true;
}

// Finalize is planned first, because that may refuse the call.
template <class Launch>
void launch_and_finalize(const BackwardParams& p, Launch launch, int device) {
  FinalizeParams finalize;
  const unsigned jobs = plan_finalize(p, finalize);
  launch();
  if (jobs == 0) return;

  unsigned blocks = 0;
  for (unsigned i = 0; i < jobs; ++i) {
    blocks = std::max(blocks, finalize.jobs[i].kept * finalize.jobs[i].column_blocks.value);
  }
  if (probe_state.recording) probe_state.record("finalize");
  runtime::launch(device,
                  {finalize_kernel(),
                   {blocks, jobs},
                   {kFinalizeThreads, 1},
                   kFinalizeThreads * kFinalizeColumns * sizeof(float),
                   false,
                   device_facts(device).overlaps_launches},
                  &finalize);
}

}  // namespace

void launch(const Plan& plan, const void* params, int device) {
  const auto find = plan.format == DType::kBFloat16  ? kFinders<DType::kBFloat16>
                    : plan.format == DType::kFloat16 ? kFinders<DType::kFloat16>
                                                     : kFinders<kMixed>;
  Launch launch{find[plan.variant % kUnits](plan.variant, plan.tile.vectors),
                {plan.blocks, plan.tile.cluster * plan.segments},
                {static_cast<unsigned>(plan.tile.threads), static_cast<unsigned>(plan.tile.rows)},
                plan.shared.bytes,
                plan.tile.cluster > 1,
                device_facts(device).overlaps_launches};
  if (plan.along_rows) std::swap(launch.block[0], launch.block[1]);
  if (probe_state.recording)
    probe_state.record(kernel_name(plan.format, plan.variant, plan.tile.vectors));
  runtime::launch(device, launch, params);
}

void read_environment() {
  const auto variable = [](const char* name) {
    const char* text = std::getenv(name);
    return std::string_view(text ? text : "");
  };
  int room = kSingleProcess;
  if (const std::string_view given = variable("FUSEDNORM_SPARE_SMS"); !given.empty()) {
    room = std::max(0, std::atoi(given.data()));
  } else if (!variable("MASTER_ADDR").empty() && variable("WORLD_SIZE") != "1") {
    room = kDistributedJob;  // torch.distributed finds its peers by these variables.
  }
  room_asked_for.store(room, std::memory_order_relaxed);
}

std::optional<Plan> plan_forward(ForwardParams& p, bool contiguous_rows, int device) {
  Problem problem{contiguous_rows ? Family::kRowForward : Family::kColumnForward, {}, stages_of(p)};
  if (varies_by_row(p.weight) || varies_by_row(p.bias)) problem.access = kRowParameters;
  problem.group_rows = p.shape.rows;
  problem.main_streams = p.residual || p.gate ? 2 : 1;
  if (has_dense_rows(p.x, p.shape, 1) && moves_in_vectors(p.x, p.x.column_stride, kVectorBytes))
    problem.dense_row_bytes = int64_t{p.shape.width} * size_of(p.x.dtype);
  const auto plan = plan_call(
      problem, p, [&](auto visit) { for_each(p, {}, visit); },
      [&](auto visit) { visit(p.out), visit(p.summed); }, p.rounding,
      p.quantisation.scaling == Scaling::kPerGroup ? kScaleGroup : 0, device);
  if (!plan) return {};
  p.cold_blocks = plan->cold_blocks, p.lookahead = plan->lookahead;
  p.summed.slot = p.x.slot;  // The sum replaces x on chip.
  return plan;
}

std::optional<Plan> plan_backward(BackwardParams& p, uint32_t group_rows, bool contiguous_rows,
                                  int device) {
  Problem problem{
      contiguous_rows ? Family::kRowBackward : Family::kColumnBackward, {}, stages_of(p)};
  problem.group_rows = group_rows;
  problem.in_phase =
      in_phase(p.x, p.grad.x, p.shape.width) && in_phase(p.grad_out, p.grad.x, p.shape.width);
  problem.one_group = contiguous_rows && !p.scale && !p.branch_scale && group_rows == p.shape.rows;
  auto plan = plan_call(
      problem, p, [&](auto visit) { for_each(p, {&p.grad_out, &p.grad_summed, &p.branch}, visit); },
      [&](auto visit) { for_each(p.grad, {}, visit); }, {}, 0, device);
  if (!plan) return {};
  p.partials.pitch = round_up(p.shape.width, vector_size(plan->format));
  p.partials.group_rows = group_rows;
  std::copy_n(plan->crews, 2, p.crews);
  p.partials.slices = Divisor(plan->slices);
  plan->finalizes = !sum_into_gradients(p, *plan);
  return plan;
}

int64_t scratch_floats(const BackwardParams& p, const Plan& plan) {
  const int sums = p.needs(kNormedSum) + p.needs(kGradSum) + p.needs(kBranchSum);
  const int64_t partials = plan.finalizes ? int64_t{sums} * plan.blocks * p.partials.pitch : 0;
  return partials + (is_segmented(plan) ? int64_t{2} * p.shape.rows * plan.segments : 0);
}

void launch_backward(BackwardParams& p, const Plan& plan, float* scratch, int device) {
  for (int sum = 0; sum < kColumnSums && plan.finalizes; ++sum) {
    if (!p.needs(sum)) continue;
    p.partials.sums[sum] = scratch;
    scratch += int64_t{plan.blocks} * p.partials.pitch;
  }
  const auto run = [&] {
    if (is_segmented(plan)) sum_segments(p, plan, scratch, device);
    launch(plan, &p, device);
  };
  plan.finalizes ? launch_and_finalize(p, run, device) : run();
}

Plan plan_group_call(GroupParams& p, int device) { return plan_groups(p, device_facts(device)); }

void launch_groups(const GroupParams& p, const Plan& plan, const PerOperand<Operand>& grads,
                   int device) {
  // To finalize, each sample is a group of one row, whose sums one block has left.
  BackwardParams sums;
  sums.options = p.options, sums.grad = grads, sums.partials = p.sums, sums.partials.group_rows = 1;
  sums.weight = p.weight, sums.bias = p.bias, sums.scale = p.scale;
  sums.shape.rows = p.samples, sums.shape.width = p.channels, sums.shape.inner = Divisor(p.samples);
  const auto run = [&] {
    const ClearParams clear{p.counters, p.samples * p.sample_units.value};
    const unsigned blocks = ceil_div(clear.count, kMostGroupThreads);
    runtime::launch(device,
                    {clear_kernel(),
                     {blocks, 1},
                     {kMostGroupThreads, 1},
                     0,
                     false,
                     device_facts(device).overlaps_launches},
                    &clear);
    launch(plan, &p, device);
  };
  p.grad_out ? launch_and_finalize(sums, run, device) : run();
}

void launch_transpose(const TransposeParams& p, int64_t matrices, int element_bytes, int device) {
  const int index = choose_transposer(p, element_bytes);
  const Transposer& kernel = kTransposers[index];
  const unsigned blocks = matrices * p.source.tiles.value * p.target.tiles.value;
  if (probe_state.recording) probe_state.record(kernel.name);
  runtime::launch(device,
                  {transpose_kernel(index),
                   {blocks, 1},
                   {kTransposeThreads, 1},
                   kTransposeSide * kernel.pitch() * kernel.piece_bytes(),
                   false,
                   device_facts(device).overlaps_launches},
                  &p);
}

namespace probes {

std::vector<std::string> kernel_names() {
  std::vector<std::string> names{"finalize"};
  for (const Transposer& kernel : kTransposers) names.push_back(kernel.name);
  for (const Format format : {DType::kFloat16, DType::kBFloat16, kMixed}) {
    for (int variant = 0; variant < kVariantCount; ++variant) {
      if (kVariants[variant].format_for(format) != format) continue;
      for (int v = kVariants[variant].least_vectors; v <= kVariants[variant].most_vectors; ++v)
        names.push_back(kernel_name(format, variant, v));
    }
  }
  return names;
}

void record_launches(bool on) { probe_state.recording = on; }

std::vector<std::string> take_launches() {
  const std::lock_guard lock(probe_state.mutex);
  return std::exchange(probe_state.launches, {});
}

void pretend_device(int multiprocessors, int shared_bytes, bool clusters, float bytes_per_cycle) {
  probe_state.bytes_per_cycle = bytes_per_cycle;
  probe_state.multiprocessors = multiprocessors;
  probe_state.shared_bytes = shared_bytes;
  probe_state.clusters = clusters;
}

void force_tile(const std::optional<Tile>& tile) { probe_state.tile = tile; }

}  // namespace probes
}  // namespace fusednorm
