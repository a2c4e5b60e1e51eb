// The operands and options of a call, declared once and in the order of `Call` in Python. Parsing,
// checks, saving, binding and gradients all follow from this table.
#pragma once

#include <cstdint>

// OPERAND(name, role, the operand that backward keeps in its stead, whose shape its gradient has)
// OPTION(type, name)
#define FUSEDNORM_CALL(OPERAND, OPTION)        \
  OPERAND(x, kFullSize, x)                     \
  OPERAND(weight, kParameter, weight)          \
  OPERAND(bias, kParameter, bias)              \
  OPERAND(residual, kFullSize, x)              \
  OPERAND(branch_scale, kFactor, branch_scale) \
  OPERAND(gate, kFullSize, gate)               \
  OPERAND(scale, kModulation, scale)           \
  OPERAND(shift, kModulation, scale)           \
  OPERAND(cos, kTable, cos)                    \
  OPERAND(sin, kTable, sin)                    \
  OPTION(bool, centre)                         \
  OPTION(float, eps)                           \
  OPTION(int, dim)                             \
  OPTION(float, weight_offset)                 \
  OPTION(float, scale_offset)                  \
  OPTION(TorchDType, step_dtype)               \
  OPTION(TorchDType, out_dtype)                \
  OPTION(TorchDType, summed_dtype)             \
  OPTION(Activation, activation)               \
  OPTION(bool, gate_first)                     \
  OPTION(bool, interleaved)                    \
  OPERAND(fp8_scale, kScalar, fp8_scale)       \
  OPTION(int, fp8_group)                       \
  OPTION(Activation, out_activation)           \
  OPTION(float, negative_slope)                \
  OPERAND(pre_bias, kParameter, pre_bias)      \
  OPTION(int, groups)                          \
  OPTION(TorchDType, biased_dtype)             \
  OPTION(bool, l2)                             \
  OPTION(float, gain)                          \
  OPERAND(seed, kSeed, seed)                   \
  OPTION(double, dropout_p)                    \
  OPTION(float, branch_gain)                   \
  OPTION(int, head_size)                       \
  OPTION(int, fp8_column_multiple)             \
  OPTION(bool, fp8_power_of_two)               \
  OPTION(bool, exact_sum)

namespace fusednorm {

// Operands broadcast against x with the normalised dimension moved last.
enum class Role {
  kFullSize,    // Has x's shape.
  kParameter,   // Is broadcast over rows. Rows that share it form a group.
  kModulation,  // Is either of those.
  kFactor,      // Likewise, but forms groups only if it needs a gradient.
  kTable,       // Has a width of its own, and no gradient from the kernels.
  kScalar,
  kSeed,  // One int64. Its row strides count x's rows, whatever order they are visited in.
};

enum class Activation : int8_t { kNone, kSilu, kSigmoid, kRelu, kLeakyRelu, kGelu, kGeluTanh };
inline constexpr const char* kActivationNames[] = {"none",       "silu", "sigmoid",  "relu",
                                                   "leaky_relu", "gelu", "gelu_tanh"};

enum class TorchDType : int8_t { kNone = -1 };  // The other values are at::ScalarType's.

#define FUSEDNORM_SKIP(...)
#define FUSEDNORM_NAME(name, ...) name,
#define FUSEDNORM_INFO(name, role, kept) {#name, Role::role, Id::kept},
#define FUSEDNORM_MEMBER(name, ...) T name{};
#define FUSEDNORM_POINTER(name, ...) &PerOperand::name,
#define FUSEDNORM_OPTION(type, name) type name{};

struct Id {
  enum : int { FUSEDNORM_CALL(FUSEDNORM_NAME, FUSEDNORM_SKIP) kCount };
};

struct OperandInfo {
  const char* name;
  Role role;
  int kept;
};
inline constexpr OperandInfo kOperands[] = {FUSEDNORM_CALL(FUSEDNORM_INFO, FUSEDNORM_SKIP)};

template <class T>
struct PerOperand {
  FUSEDNORM_CALL(FUSEDNORM_MEMBER, FUSEDNORM_SKIP)

  T& operator[](int id) {
    static constexpr T PerOperand::* kAll[] = {FUSEDNORM_CALL(FUSEDNORM_POINTER, FUSEDNORM_SKIP)};
    return this->*kAll[id];
  }
  const T& operator[](int id) const { return const_cast<PerOperand&>(*this)[id]; }
};

struct Options {
  FUSEDNORM_CALL(FUSEDNORM_SKIP, FUSEDNORM_OPTION)
};

}  // namespace fusednorm
