// Compiles one unit's share of the variants of variants.h.
#pragma once

#include <array>

#include "families/column/kernels.cuh"
#include "families/group/backward.cuh"
#include "families/group/forward.cuh"
#include "families/row/backward.cuh"
#include "families/row/forward.cuh"

namespace fusednorm {

template <Format kFormat, size_t kIndex, int kVectors>
const void* kernel_of() {
  constexpr Variant variant = kVariants[kIndex];
  constexpr Family family = variant.family;
  constexpr bool kLast = variant.access & kChannelsLast;
  using A = Traits<kFormat, variant.features, variant.access, kVectors>;
  using Columns = std::conditional_t<A::kIsUnaligned, UnalignedStrip<A>, Strip<A>>;
  using GroupPack = Pack<kFormat, group_vector_size(kFormat, variant.access)>;
  const auto address = [](auto kernel) { return reinterpret_cast<const void*>(kernel); };
  if constexpr (family == Family::kRowForward) {
    return address(row_forward<RowOf<A>>);
  } else if constexpr (family == Family::kRowBackward) {
    return address(row_backward<RowOf<A>>);
  } else if constexpr (family == Family::kColumnForward) {
    return address(column_forward<Columns>);
  } else if constexpr (family == Family::kColumnBackward) {
    return address(column_backward<Columns>);
  } else if constexpr (family == Family::kGroupForward && variant.access & kSlab) {
    return address(group_slab_forward<GroupPack, kLast>);
  } else if constexpr (family == Family::kGroupBackward && variant.access & kSlab) {
    return address(group_slab_backward<GroupPack, kLast>);
  } else if constexpr (family == Family::kGroupForward) {
    return address(group_forward<GroupPack, kLast>);
  } else {
    return address(group_backward<GroupPack, kLast>);
  }
}

// Returns null if the variant has no such kernel.
template <Format kFormat, size_t kIndex, int kVectors = 0>
const void* entry_point([[maybe_unused]] int vectors) {
  constexpr Variant variant = kVariants[kIndex];
  if constexpr (variant.is_compiled_for(kFormat) && variant.has_vectors(kVectors)) {
    if (vectors == kVectors) return kernel_of<kFormat, kIndex, kVectors>();
  }
  if constexpr (kVectors < kMostVectors) return entry_point<kFormat, kIndex, kVectors + 1>(vectors);
  return nullptr;
}

template <Format kFormat, int kUnit, size_t... kTurns>
constexpr std::array<const void* (*)(int), sizeof...(kTurns)> entry_points(
    std::index_sequence<kTurns...>) {
  return {entry_point<kFormat, kTurns * kUnits + kUnit>...};
}

template <Format kFormat, int kUnit>
const void* find_kernel(int variant, int vectors) {
  constexpr int kTurns = (kVariantCount - kUnit + kUnits - 1) / kUnits;
  static constexpr auto kOwn = entry_points<kFormat, kUnit>(std::make_index_sequence<kTurns>());
  return kOwn.at(variant / kUnits)(vectors);
}

}  // namespace fusednorm
