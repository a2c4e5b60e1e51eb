// Vectors: up to 16 bytes as they lie in memory (Bits), or as fp32 numbers (Values).
#pragma once

#include <type_traits>

#include "core/params.h"
#include "device/arch.cuh"

namespace fusednorm {

using Bits = uint4;

template <int N>
struct Values {
  float at[N];

  FUSEDNORM_DEVICE float& operator[](int i) { return at[i]; }
  FUSEDNORM_DEVICE float operator[](int i) const { return at[i]; }
};

// The vector whose element i is element(i).
template <int N, class Element>
FUSEDNORM_DEVICE Values<N> tabulate(Element element) {
  Values<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = element(i);
  return result;
}

// The vector whose four elements from number i on are quad(i).
template <int N, class Quad>
FUSEDNORM_DEVICE Values<N> from_quads(Quad quad) {
  const Values<4> low = quad(0), high = N > 4 ? quad(4) : low;
  return tabulate<N>([&](int i) { return i < 4 ? low[i % 4] : high[i % 4]; });
}

template <int N>
FUSEDNORM_DEVICE Values<N> splat(float value) {
  return tabulate<N>([&](int) { return value; });
}

template <int N>
FUSEDNORM_DEVICE Values<N> operator+(const Values<N>& a, const Values<N>& b) {
  return tabulate<N>([&](int i) { return a[i] + b[i]; });
}

template <int N>
FUSEDNORM_DEVICE Values<N> operator+(const Values<N>& a, float b) {
  return a + splat<N>(b);
}

template <int N>
FUSEDNORM_DEVICE Values<N> operator-(const Values<N>& a, const Values<N>& b) {
  return tabulate<N>([&](int i) { return a[i] - b[i]; });
}

template <int N>
FUSEDNORM_DEVICE Values<N> operator-(const Values<N>& a) {
  return tabulate<N>([&](int i) { return -a[i]; });
}

// Rounded to fp32 before any sum that follows; multiply_add is the fused form.
template <int N>
FUSEDNORM_DEVICE Values<N> operator*(const Values<N>& a, const Values<N>& b) {
  return tabulate<N>([&](int i) { return arch::exact_product(a[i], b[i]); });
}

template <int N>
FUSEDNORM_DEVICE Values<N> multiply_add(const Values<N>& a, const Values<N>& b,
                                        const Values<N>& c) {
  return tabulate<N>([&](int i) { return fmaf(a[i], b[i], c[i]); });
}

// A bit for each element before `count`, which may be any number. Never compare the result: for
// sm_90, ptxas 13.0 takes the outcome from the clamp's own predicate, and gets it wrong.
template <int N>
FUSEDNORM_DEVICE unsigned first_elements(int count) {
  return (1u << (count < 0 ? 0 : count > N ? N : count)) - 1;
}

template <class To, class From>
FUSEDNORM_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

// Aligned accesses to the first kBytes of a vector. kLast marks the last use of global memory.
template <int kBytes, bool kLast = false>
FUSEDNORM_DEVICE Bits load_bytes(const char* source) {
  const auto* from = reinterpret_cast<const Word<kBytes>*>(source);
  const auto word = kLast ? arch::load_last(from) : *from;
  if constexpr (kBytes == 16) {
    return word;
  } else if constexpr (kBytes == 8) {
    return {word.x, word.y, 0, 0};
  } else {
    return {word, 0, 0, 0};
  }
}

template <int kBytes, bool kLast = false>
FUSEDNORM_DEVICE void store_bytes(char* target, Bits bits) {
  Word<kBytes> word, *to = reinterpret_cast<Word<kBytes>*>(target);
  if constexpr (kBytes == 16) {
    word = bits;
  } else if constexpr (kBytes == 8) {
    word = uint2{bits.x, bits.y};
  } else {
    word = static_cast<Word<kBytes>>(bits.x);
  }
  if constexpr (kLast) return arch::store_last(to, word);
  *to = word;
}

template <DType kDType>
using DTypeConstant = std::integral_constant<DType, kDType>;

// Conversions and aligned accesses for vectors of N elements. Outside the mixed format, `dtype`
// arguments are ignored in favour of the format, which removes every branch on them.
template <Format kFormat, int N = vector_size(kFormat)>
struct Pack {
  static constexpr int kSize = N;
  static constexpr Format kStorage = kFormat;
  using Vector = Values<N>;

  static FUSEDNORM_DEVICE DType resolve(DType dtype) { return kFormat == kMixed ? dtype : kFormat; }
  static FUSEDNORM_DEVICE bool is_float(DType dtype) { return resolve(dtype) == DType::kFloat32; }
  static FUSEDNORM_DEVICE int element_bytes(DType dtype) { return size_of(resolve(dtype)); }

  // Calls use(dtype), with the resolved dtype as a compile-time constant. nvcc would also drop a
  // branch on an ordinary constant, but only after it has inlined that branch's code everywhere.
  template <class Use>
  static FUSEDNORM_DEVICE auto with_dtype(DType dtype, Use use) {
    if constexpr (kFormat == kMixed) {
      if (dtype == DType::kFloat32) return use(DTypeConstant<DType::kFloat32>());
      if (dtype == DType::kBFloat16) return use(DTypeConstant<DType::kBFloat16>());
      return use(DTypeConstant<DType::kFloat16>());
    } else {
      return use(DTypeConstant<kFormat>());
    }
  }

  static FUSEDNORM_DEVICE Vector unpack(Bits bits, DType dtype) {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    return with_dtype(dtype, [&](auto stored) {
      return tabulate<N>([&](int i) {
        if constexpr (decltype(stored)::value == DType::kFloat32) {
          return bit_cast<float>(words[i % 4]);
        } else if constexpr (decltype(stored)::value == DType::kBFloat16) {
          return bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
        } else {
          const auto pair = bit_cast<__half2>(words[i / 2]);
          return i % 2 ? __high2float(pair) : __low2float(pair);
        }
      });
    });
  }

  static FUSEDNORM_DEVICE Bits pack(const Vector& values, DType dtype) {
    uint32_t words[4] = {};
    with_dtype(dtype, [&](auto stored) {
      constexpr DType kStored = decltype(stored)::value;
#pragma unroll
      for (int i = 0; i < N; i += kStored == DType::kFloat32 ? 1 : 2) {
        if constexpr (kStored == DType::kFloat32) {
          words[i % 4] = bit_cast<uint32_t>(values[i]);
        } else if constexpr (kStored == DType::kBFloat16) {
          words[i / 2] = bit_cast<uint32_t>(__floats2bfloat162_rn(values[i], values[(i + 1) % N]));
        } else {
          words[i / 2] = bit_cast<uint32_t>(__floats2half2_rn(values[i], values[(i + 1) % N]));
        }
      }
    });
    return {words[0], words[1], words[2], words[3]};
  }

  static FUSEDNORM_DEVICE Vector round(const Vector& values, DType dtype) {
    if (dtype == DType::kFloat32) return values;
    return unpack(pack(values, dtype), dtype);
  }

  // Calls access(bytes), with the size of a vector of `dtype` as a compile-time constant.
  template <class Access>
  static FUSEDNORM_DEVICE auto with_bytes(DType dtype, Access access) {
    if constexpr (kFormat == kMixed) {
      if (is_float(dtype)) return access(std::integral_constant<int, 4 * N>());
    }
    return access(std::integral_constant<int, 2 * N>());
  }

  template <bool kLast = false>
  static FUSEDNORM_DEVICE Bits load(const char* source, DType dtype) {
    return with_bytes(dtype, [&](auto bytes) {
      return load_bytes<decltype(bytes)::value, kLast>(arch::as_global(source));
    });
  }

  template <bool kLast = false>
  static FUSEDNORM_DEVICE void store(char* target, Bits bits, DType dtype) {
    with_bytes(dtype, [&](auto bytes) {
      store_bytes<decltype(bytes)::value, kLast>(arch::as_global(target), bits);
    });
  }

  template <bool kLast = false>
  static FUSEDNORM_DEVICE void copy_async(Bits* slot, const char* source, DType dtype) {
    with_bytes(dtype, [&](auto bytes) {
      arch::copy_async<Word<decltype(bytes)::value>, kLast>(slot, source);
    });
  }
};

// A vector with arithmetic in a 16-bit format itself, two elements to an instruction. Each result
// is rounded to that format, as an eager operation's is.
template <Format kFormat>
struct Packed {
  using Two = std::conditional_t<kFormat == DType::kFloat16, __half2, __nv_bfloat162>;
  Bits bits;

  template <class Operation>
  FUSEDNORM_DEVICE Packed pairwise(Packed other, Operation operation) const {
    const auto word = [&](uint32_t a, uint32_t b) {
      return bit_cast<uint32_t>(operation(bit_cast<Two>(a), bit_cast<Two>(b)));
    };
    const Bits &a = bits, &b = other.bits;
    return {{word(a.x, b.x), word(a.y, b.y), word(a.z, b.z), word(a.w, b.w)}};
  }
  FUSEDNORM_DEVICE Packed operator+(Packed other) const {
    return pairwise(other, [](Two a, Two b) { return __hadd2_rn(a, b); });
  }
  FUSEDNORM_DEVICE Packed operator-(Packed other) const {
    return pairwise(other, [](Two a, Two b) { return __hsub2_rn(a, b); });
  }
  FUSEDNORM_DEVICE Packed operator*(Packed other) const {
    return pairwise(other, [](Two a, Two b) { return __hmul2_rn(a, b); });
  }
};

// One of a thread's vectors.
struct Coordinate {
  int vector;
  int column;
  int remaining;  // Columns of the row from this one on; zero or less past its end.
};

// A vector that is filled from other columns of the row than its own: in the place of `column` it
// has the element at source(column). In an aligned row the sources of a vector are adjacent, or
// with `in_quads` those of each four columns are. In an unaligned row each may be anywhere, and a
// negative one gives zero.
template <class Source>
struct Gather {
  Coordinate at;
  Source source;
  bool in_quads;
};

template <class Source>
FUSEDNORM_DEVICE Gather<Source> gather_for(const Coordinate& at, Source source,
                                           bool in_quads = false) {
  return {at, source, in_quads};
}

// Where one row of an operand starts in global memory.
struct Cursor {
  const Operand& operand;
  char* start;
};

using Scalar = Pack<kMixed, 1>;

FUSEDNORM_DEVICE float load_element(const Operand& operand, const char* row, int column) {
  const Bits bits = Scalar::load(row + column * operand.column_stride, operand.dtype);
  return Scalar::unpack(bits, operand.dtype)[0];
}

}  // namespace fusednorm
