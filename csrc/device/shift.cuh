// Moving vectors that are misaligned, cut short or strided. A thread keeps the columns it would
// have in the same tile if the row were aligned, so a row's bits do not depend on how far it is
// misaligned. The data still travels in aligned vectors, and is shifted into place in registers.
// The backward of a plain norm leaves it unshifted instead: see access/offset.cuh.
#pragma once

#include "device/pack.cuh"

namespace fusednorm {

// Elements `first` to `end` - 1, `stride` bytes apart, one at a time; the rest are zero.
FUSEDNORM_RARE Bits load_singly(const char* source, int64_t stride, int first, int end,
                                bool is_float) {
  uint32_t words[4] = {};
  source = arch::as_global(source);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < first || i >= end) continue;
    if (!is_float) words[i / 2] |= load_bytes<2>(source + i * stride).x << (i % 2 * 16);
    if (is_float && i < 4) words[i % 4] = load_bytes<4>(source + i * stride).x;
  }
  return {words[0], words[1], words[2], words[3]};
}

// How many bytes `address` lies past an aligned vector of `dtype`.
template <class P>
FUSEDNORM_DEVICE int misalignment(const char* address, DType dtype) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address)) &
         (P::kSize * P::element_bytes(dtype) - 1);
}

// The vector that starts `shift` bytes into two adjacent vectors; `shift` is less than one's size.
template <class P>
FUSEDNORM_DEVICE Bits realign(Bits low, Bits high, int shift, DType dtype) {
  const bool half_full = P::kSize * P::element_bytes(dtype) < kVectorBytes;
  uint32_t words[] = {
      low.x,  low.y, half_full ? high.x : low.z, half_full ? high.y : low.w, high.x, high.y,
      high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[i] = (uint64_t{words[i + 1]} << 32 | words[i]) >> (shift & 2) * 8;
  return {words[0], words[1], words[2], words[3]};
}

// Stores `count` elements that lie in consecutive `slots`, shared between `lanes` lanes: in aligned
// vectors, with single elements at the two ends, or all singly if they are `stride` bytes apart.
template <class P>
FUSEDNORM_DEVICE void store_stretch(char* target, int64_t stride, const Bits* slots, int count,
                                    DType dtype, int lane, int lanes) {
  constexpr int N = P::kSize;
  const int size = P::element_bytes(dtype);
  const int head_bytes = -misalignment<P>(target, dtype) & (N * size - 1);
  const int head = P::is_float(dtype) ? head_bytes / 4 : head_bytes / 2;
  const int vectors = count > head && stride == size ? static_cast<unsigned>(count - head) / N : 0;
#pragma unroll 1
  for (int v = lane; v < vectors; v += lanes) {
    P::store(target + head_bytes + v * N * size,
             realign<P>(slots[v], slots[v + 1], head_bytes, dtype), dtype);
  }
  using Element = Pack<P::kStorage, 1>;
#pragma unroll 1
  for (int single = lane; single < count - vectors * N; single += lanes) {
    const unsigned i = single < head ? single : single + vectors * N;
    const char* source = reinterpret_cast<const char*>(slots + i / N) + i % N * size;
    Element::store(target + i * stride,
                   P::is_float(dtype) ? load_bytes<4>(source) : load_bytes<2>(source), dtype);
  }
}

// Stores the elements that have a bit in `wanted`: one at a time, unless they are a `whole` aligned
// vector.
template <class P>
FUSEDNORM_DEVICE void store_elements(char* target, int64_t stride, Bits bits, DType dtype,
                                     unsigned wanted, bool whole) {
  if (whole) return P::store(target, bits, dtype);
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  target = arch::as_global(target);
  if (P::is_float(dtype)) {
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      if (wanted >> i & 1) store_bytes<4>(target + i * stride, {words[i % 4], 0, 0, 0});
    }
  } else {
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      if (wanted >> i & 1)
        store_bytes<2>(target + i * stride, {words[i / 2] >> (i % 2 * 16), 0, 0, 0});
    }
  }
}

}  // namespace fusednorm
