// Compiles one unit's share of the variants of variants.h.
#pragma once

#include <array>

#include "families/column/kernels.cuh"
#include "families/group/backward.cuh"
#include "families/group/forward.cuh"
#include "families/row/backward.cuh"
#include "families/row/forward.cuh"

namespace fusednorm {

template <Format kFormat, size_t kIndex, int kVectors = kVariants[kIndex].least_vectors>
const void* entry_point(int vectors) {
  constexpr Variant variant = kVariants[kIndex];
  if constexpr (kVectors < variant.most_vectors) {
    if (vectors > kVectors) return entry_point<kFormat, kIndex, kVectors + 1>(vectors);
  }
  using Row = RowOf<AccessTraits<Pack<kFormat>, variant.access, kVectors>>;
  using Columns = std::conditional_t<(variant.access & kUnaligned) != 0,
                                     UnalignedStrip<Pack<kFormat>>, Strip<Pack<kFormat>>>;
  using GroupPack = Pack<kFormat, group_vector_size(kFormat, variant.access)>;
  if constexpr (variant.family == Family::kRowForward && variant.access == kSmall) {
    return reinterpret_cast<const void*>(small_forward<Row>);
  } else if constexpr (variant.family == Family::kRowForward) {
    return reinterpret_cast<const void*>(row_forward<Row, variant.stages>);
  } else if constexpr (variant.family == Family::kRowBackward) {
    return reinterpret_cast<const void*>(row_backward<Row, variant.stages>);
  } else if constexpr (variant.family == Family::kGroupForward) {
    return reinterpret_cast<const void*>(
        group_forward<GroupPack, (variant.access & kChannelsLast) != 0>);
  } else if constexpr (variant.family == Family::kGroupBackward) {
    return reinterpret_cast<const void*>(
        group_backward<GroupPack, (variant.access & kChannelsLast) != 0>);
  } else if constexpr (variant.family == Family::kColumnForward) {
    return reinterpret_cast<const void*>(column_forward<Columns, variant.stages>);
  } else {
    return reinterpret_cast<const void*>(column_backward<Columns, variant.stages>);
  }
}

template <Format kFormat, size_t kIndex>
const void* entry_point_if_compiled([[maybe_unused]] int vectors) {
  if constexpr (kVariants[kIndex].format_for(kFormat) == kFormat)
    return entry_point<kFormat, kIndex>(vectors);
  return nullptr;
}

template <Format kFormat, int kUnit, size_t... kTurns>
constexpr std::array<const void* (*)(int), sizeof...(kTurns)> entry_points(
    std::index_sequence<kTurns...>) {
  return {entry_point_if_compiled<kFormat, kTurns * kUnits + kUnit>...};
}

template <Format kFormat, int kUnit>
const void* find_kernel(int variant, int vectors) {
  constexpr int kTurns = (kVariantCount - kUnit + kUnits - 1) / kUnits;
  static constexpr auto kOwn = entry_points<kFormat, kUnit>(std::make_index_sequence<kTurns>());
  return kOwn.at(variant / kUnits)(vectors);
}

}  // namespace fusednorm
