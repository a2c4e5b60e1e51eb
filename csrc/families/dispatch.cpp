// Turns a plan into launches: finds the kernel's entry point, divides up backward's scratch memory,
// and adds the launches that come before and after the main one.
#include "families/dispatch.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "families/finalize/finalize.h"

namespace fusednorm {
namespace {

template <Format kFormat>
constexpr const void* (*kFinders[kUnits])(int, int) = {
    find_kernel<kFormat, 0>, find_kernel<kFormat, 1>, find_kernel<kFormat, 2>,
    find_kernel<kFormat, 3>, find_kernel<kFormat, 4>};

const void* entry_point_of(const Kernel& kernel) {
  const auto finders = kernel.format == DType::kBFloat16  ? kFinders<DType::kBFloat16>
                       : kernel.format == DType::kFloat16 ? kFinders<DType::kFloat16>
                                                          : kFinders<kMixed>;
  return finders[kernel.variant % kUnits](kernel.variant, kernel.vectors);
}

// `name()` is called only while the launches are being recorded.
template <class Name>
void launch_named(Launch launch, const void* params, int device, Name name) {
  if (probes::is_recording()) probes::record(name());
  launch.is_dependent = device_facts(device).has_dependent_launch;
  runtime::launch(device, launch, params);
}

void launch(const Plan& plan, const void* params, int device) {
  const Tile& tile = plan.tile;
  Launch launch{entry_point_of(plan.kernel),
                {plan.blocks, tile.cluster * plan.segments},
                {static_cast<unsigned>(tile.threads), static_cast<unsigned>(tile.rows)},
                plan.shared.bytes};
  launch.clustered = tile.cluster > 1;
  if (plan.along_rows) std::swap(launch.block[0], launch.block[1]);
  launch_named(launch, params, device, [&] { return plan.kernel.name(); });
}

Launch elementwise_launch(const void* kernel, uint32_t vectors) {
  const unsigned blocks = ceil_div(vectors, kElementwiseThreads * kElementwiseVectors);
  return {kernel, {blocks, 1}, {kElementwiseThreads, 1}, /*shared_bytes=*/0};
}

// These are in the order of `Format`.
constexpr const char* kEpilogueNames[] = {"epilogue<mixed>", "epilogue<fp16>", "epilogue<bf16>"};

bool is_paired(const Plan& plan) { return plan.kernel.traits().access & kPaired; }

template <class Params>
void launch_alone(const Plan& plan, const Params& params, int device) {
  if (!is_paired(plan)) return launch(plan, &params, device);
  const Pair<Params> pair{plan.blocks, params, params};
  launch(plan, &pair, device);
}

template <class Params>
void launch_together(const Planned<Params>& first, const Planned<Params>& second, int device) {
  const Pair<Params> pair{first.plan.blocks, first.params, second.params};
  Plan both = first.plan;
  both.blocks += second.plan.blocks;
  both.shared.bytes = std::max(both.shared.bytes, second.plan.shared.bytes);
  launch(both, &pair, device);
}

bool is_segmented(const Plan& plan) { return plan.kernel.traits().access & kSegmented; }

// The first of a segmented plan's two launches finds each row's sums, and writes no gradient.
void sum_segments(BackwardParams& p, const Plan& plan, float* sums, int device) {
  p.segment_sums = sums;
  bool needs_row_sums = false;  // The gradients that are made of column sums do not.
  for (int id = 0; id < Id::kCount; ++id) needs_row_sums |= p.grad[id].is_full_size();
  if (!needs_row_sums) return;
  BackwardParams first = p;
  first.grad = {};
  first.stages.each([](auto& stage) { stage.for_each_input([](Operand& input) { input = {}; }); });
  std::fill_n(first.partials.sums, kColumnSums, nullptr);
  launch(plan, &first, device);
  p.has_segment_sums = true;
}

// Calls `leave_sums`, which launches the kernels that write the partials, and then launches
// finalize for all the calls. Finalize is planned first, so that nothing has run if it throws.
template <class LeaveSums>
void finalize_after(LeaveSums leave_sums, std::initializer_list<const BackwardBase*> calls,
                    int device) {
  FinalizeParams finalize;
  for (const BackwardBase* p : calls) {
    if (p) plan_finalize(summed_gradients(*p), p->shape, p->partials, finalize);
  }
  leave_sums();
  if (finalize.count == 0) return;

  unsigned blocks = 0;
  for (unsigned i = 0; i < finalize.count; ++i) {
    blocks = std::max(blocks, finalize.jobs[i].kept * finalize.jobs[i].column_blocks.value);
  }
  constexpr int kSharedBytes = kFinalizeThreads * kFinalizeColumns * sizeof(float);
  launch_named({finalize_kernel(), {blocks, finalize.count}, {kFinalizeThreads, 1}, kSharedBytes},
               &finalize, device, [] { return "finalize"; });
}

// Gives the column sums their place in the scratch memory, and returns what is left of that.
float* place_sums(BackwardParams& p, const Plan& plan, float* scratch) {
  const SummedGradients gradients = summed_gradients(p);
  for (int sum = 0; sum < kColumnSums && plan.finalizes; ++sum) {
    if (!gradients.needs(sum)) continue;
    p.partials.sums[sum] = scratch;
    scratch += int64_t{plan.blocks} * p.partials.pitch;
  }
  return scratch;
}

void clear_counters(const GroupParams& p, int device) {
  const ClearParams clear{p.counters, p.samples * p.sample_units.value};
  const unsigned blocks = ceil_div(clear.count, kMostGroupThreads);
  Launch launch{clear_kernel(), {blocks, 1}, {kMostGroupThreads, 1}};
  launch.is_dependent = device_facts(device).has_dependent_launch;
  runtime::launch(device, launch, &clear);
}

}  // namespace

bool can_share_launch(const Plan& first, const Plan& second) {
  const auto identity = [](const Plan& plan) {
    const auto& [format, variant, vectors] = plan.kernel;
    return std::tuple(format, variant, vectors, plan.tile.threads, plan.tile.rows,
                      plan.tile.cluster);
  };
  return is_paired(first) && identity(first) == identity(second) &&
         int64_t{first.blocks} + second.blocks <= kMaxRows;
}

void launch_forward(const Planned<ForwardParams>& call, int device) {
  launch_alone(call.plan, call.params, device);
}

void launch_forward(const Planned<ForwardParams>& first, const Planned<ForwardParams>& second,
                    int device) {
  launch_together(first, second, device);
}

int64_t scratch_floats(const BackwardParams& p, const Plan& plan) {
  const SummedGradients gradients = summed_gradients(p);
  int64_t floats = is_segmented(plan) ? int64_t{2} * p.shape.rows * plan.segments : 0;
  for (int sum = 0; sum < kColumnSums && plan.finalizes; ++sum) {
    if (gradients.needs(sum)) floats += int64_t{plan.blocks} * p.partials.pitch;
  }
  return floats;
}

void launch_backward(Planned<BackwardParams>& call, float* scratch, int device) {
  auto& [p, plan] = call;
  float* rest = place_sums(p, plan, scratch);
  const auto run = [&] {
    if (is_segmented(call.plan)) sum_segments(call.params, call.plan, rest, device);
    launch_alone(call.plan, call.params, device);
  };
  finalize_after(run, {plan.finalizes ? &p : nullptr}, device);
}

void launch_backward(Planned<BackwardParams>& first, Planned<BackwardParams>& second,
                     float* scratch, int device) {
  place_sums(second.params, second.plan, place_sums(first.params, first.plan, scratch));
  Crew* crews = second.params.crews;
  crews[0].first_block += first.plan.blocks;
  if (crews[1].rows) crews[1].first_block += first.plan.blocks;
  uint32_t& paced = second.params.pace.blocks;
  if (paced) paced = std::min(paced, second.plan.blocks) + first.plan.blocks;
  const auto unfinished = [](const auto& call) {
    return call.plan.finalizes ? &call.params : nullptr;
  };
  finalize_after([&] { launch_together(first, second, device); },
                 {unfinished(first), unfinished(second)}, device);
}

void launch_groups(const GroupParams& p, const Plan& plan, const PerOperand<Operand>& grads,
                   int device) {
  const auto run = [&] {
    if (p.visits_twice()) clear_counters(p, device);
    launch(plan, &p, device);
  };
  if (!p.grad_out) return run();
  // To finalize, each sample is a cohort of one row, whose sums one block or one cluster has left.
  BackwardBase sums;
  static_cast<PerOperand<Operand>&>(sums) = p;
  sums.options = p.options;
  sums.grad = grads;
  sums.partials = p.sums;
  sums.partials.cohort_rows = 1;
  sums.shape.rows = p.samples;
  sums.shape.width = p.channels;
  sums.shape.inner = Divisor(p.samples);
  finalize_after(run, {&sums}, device);
}

void launch_transpose(const TransposeParams& p, int64_t matrices, int element_bytes, int device) {
  const int index = choose_transposer(p, element_bytes);
  const Transposer& kernel = kTransposers[index];
  const unsigned blocks = matrices * p.source.tiles.value * p.target.tiles.value;
  const int shared_bytes = kTransposeSide * kernel.pitch() * kernel.piece_bytes();
  launch_named({transpose_kernel(index), {blocks, 1}, {kTransposeThreads, 1}, shared_bytes}, &p,
               device, [&] { return kernel.name; });
}

void launch_wide_sum(const WideSumParams& p, int device) {
  launch_named(elementwise_launch(wide_sum_kernel(), p.vectors), &p, device,
               [] { return "wide_sum"; });
}

void launch_epilogue(const EpilogueParams& p, Format format, int device) {
  launch_named(elementwise_launch(epilogue_kernel(format), p.vectors), &p, device,
               [&] { return kEpilogueNames[static_cast<int>(format)]; });
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names{"finalize", "wide_sum"};
  names.insert(names.end(), std::begin(kEpilogueNames), std::end(kEpilogueNames));
  for (const Transposer& kernel : kTransposers) names.push_back(kernel.name);
  for (const Format format : {DType::kFloat16, DType::kBFloat16, kMixed}) {
    for (int variant = 0; variant < kVariantCount; ++variant) {
      for (int vectors = 0; vectors <= kMostVectors; ++vectors) {
        if (kVariants[variant].is_compiled_for(format) && kVariants[variant].has_vectors(vectors))
          names.push_back(Kernel{format, variant, vectors}.name());
      }
    }
  }
  return names;
}

}  // namespace fusednorm
