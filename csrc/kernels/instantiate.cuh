// Compiles every variant of variants.h for one format.
#pragma once

#include <utility>

#include "kernels/column.cuh"
#include "kernels/row_backward.cuh"
#include "kernels/row_forward.cuh"
#include "kernels/span.cuh"

namespace fusednorm {

template <Format kFormat, size_t kIndex>
const void* entry_point() {
  constexpr Variant variant = kVariants[kIndex];
  constexpr bool is_flat = variant.features & kFlat;
  using P = Pack<kFormat>;
  // Rows that cannot be grouped into aligned vectors are taken one to a lane.
  using ColumnPack = std::conditional_t<(variant.features & kRagged) != 0, Pack<kFormat, 1>, P>;
  if constexpr (variant.family == Family::kRowForward && variant.features == kSmall) {
    return reinterpret_cast<const void*>(small_forward<P, variant.vectors>);
  } else if constexpr (variant.family == Family::kRowForward) {
    return reinterpret_cast<const void*>(row_forward<P, variant.features, variant.vectors>);
  } else if constexpr (variant.family == Family::kRowBackward) {
    return reinterpret_cast<const void*>(row_backward<P, variant.features, variant.vectors>);
  } else if constexpr (variant.family == Family::kSpanForward) {
    return reinterpret_cast<const void*>(span_forward<Pack<kFormat, variant.vectors>, is_flat>);
  } else if constexpr (variant.family == Family::kSpanBackward) {
    return reinterpret_cast<const void*>(span_backward<Pack<kFormat, variant.vectors>, is_flat>);
  } else if constexpr (variant.family == Family::kColumnForward) {
    return reinterpret_cast<const void*>(column_forward<ColumnPack>);
  } else {
    return reinterpret_cast<const void*>(column_backward<ColumnPack>);
  }
}

template <Format kFormat, size_t... kIndices>
const void* find_kernel(int variant, std::index_sequence<kIndices...>) {
  static const void* const kernels[] = {entry_point<kFormat, kIndices>()...};
  return kernels[variant];
}

template <Format kFormat>
const void* find_kernel(int variant) {
  return find_kernel<kFormat>(variant, std::make_index_sequence<kVariantCount>());
}

}  // namespace fusednorm
