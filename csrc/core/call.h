// The operands and options of a call, declared once and in the order of `Call` in Python. Parsing,
// checks, saving, binding and gradients all follow from this table.
#pragma once

#include <cstdint>

// The table's entries are OPERAND(name, role, kept) and OPTION(type, name, default). `kept` is the
// operand that backward keeps in this one's place, and whose shape this one's gradient has. It is
// usually the operand itself. fusednorm/_op/signature.py says what each entry means.
#define FUSEDNORM_CALL(OPERAND, OPTION)                 \
  OPERAND(x, kFullSize, x)                              \
  OPERAND(weight, kParameter, weight)                   \
  OPERAND(bias, kParameter, bias)                       \
  OPERAND(residual, kFullSize, x)                       \
  OPERAND(branch_scale, kFactor, branch_scale)          \
  OPERAND(gate, kFullSize, gate)                        \
  OPERAND(scale, kModulation, scale)                    \
  OPERAND(shift, kModulation, scale)                    \
  OPERAND(cos, kTable, cos)                             \
  OPERAND(sin, kTable, sin)                             \
  OPTION(bool, centre, false)                           \
  OPTION(float, eps, 0.f)                               \
  OPTION(int, dim, -1)                                  \
  OPTION(float, weight_offset, 0.f)                     \
  OPTION(float, scale_offset, 0.f)                      \
  OPTION(TorchDType, step_dtype, TorchDType::kNone)     \
  OPTION(TorchDType, out_dtype, TorchDType::kFloat32)   \
  OPTION(TorchDType, summed_dtype, TorchDType::kNone)   \
  OPTION(Activation, activation, Activation::kSilu)     \
  OPTION(bool, gate_first, false)                       \
  OPTION(bool, interleaved, false)                      \
  OPERAND(fp8_scale, kScalar, fp8_scale)                \
  OPTION(int, fp8_group, 0)                             \
  OPTION(Activation, out_activation, Activation::kNone) \
  OPTION(float, negative_slope, 0.f)                    \
  OPERAND(pre_bias, kParameter, pre_bias)               \
  OPTION(int, groups, 0)                                \
  OPTION(TorchDType, biased_dtype, TorchDType::kNone)   \
  OPTION(bool, l2, false)                               \
  OPTION(float, gain, 1.f)                              \
  OPERAND(seed, kSeed, seed)                            \
  OPTION(double, dropout_p, 0.)                         \
  OPTION(float, branch_gain, 1.f)                       \
  OPTION(int, head_size, 0)                             \
  OPTION(int, fp8_column_multiple, 0)                   \
  OPTION(bool, fp8_power_of_two, false)                 \
  OPTION(bool, exact_sum, false)                        \
  OPTION(bool, pair_tables, false)                      \
  OPERAND(positions, kIndex, positions)                 \
  OPTION(bool, normalises, true)

namespace fusednorm {

// The shapes that an operand may have. Each broadcasts against x with the normalised dimension
// moved last. The kernels give gradients to the roles before kTable.
enum class Role {
  kFullSize,    // It has x's shape.
  kParameter,   // It has a value for each column, and many rows share it.
  kModulation,  // It is either full-size or a parameter.
  kFactor,      // It is full-size, a parameter, or has one value for each row.
  kTable,       // It has a width of its own.
  kIndex,       // It has one int32 or int64 for each row, which picks a row of the tables.
  kScalar,      // It is one fp32 number.
  kSeed,        // It is one int64, and makes the kernels keep track of each row's number.
};

constexpr bool holds_integers(Role role) { return role == Role::kIndex || role == Role::kSeed; }

enum class Activation : int8_t { kNone, kSilu, kSigmoid, kRelu, kLeakyRelu, kGelu, kGeluTanh };
inline constexpr const char* kActivationNames[] = {"none",       "silu", "sigmoid",  "relu",
                                                   "leaky_relu", "gelu", "gelu_tanh"};

// An at::ScalarType, for code that includes no torch header.
enum class TorchDType : int8_t { kNone = -1, kFloat32 = 6 };

#define FUSEDNORM_SKIP(...)
#define FUSEDNORM_NAME(name, ...) name,
#define FUSEDNORM_INFO(name, role, kept) {#name, Role::role, Id::kept},
#define FUSEDNORM_MEMBER(name, ...) T name{};
#define FUSEDNORM_POINTER(name, ...) &PerOperand::name,
#define FUSEDNORM_OPTION(type, name, fallback) type name = fallback;

// Each operand's number, as Id::x, Id::weight and so on.
struct Id {
  enum : int { FUSEDNORM_CALL(FUSEDNORM_NAME, FUSEDNORM_SKIP) kCount };
};

struct OperandInfo {
  const char* name;
  Role role;
  int kept;
};
inline constexpr OperandInfo kOperands[] = {FUSEDNORM_CALL(FUSEDNORM_INFO, FUSEDNORM_SKIP)};

// One T for each operand, which can be reached by the operand's name or by its number.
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
