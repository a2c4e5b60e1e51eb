// What the host half of a stage can do. Its device half fills in the hooks of hooks.cuh.
//
// A host half is a struct whose members travel to the kernel with its other arguments, as
// `p.stages.<name>`. It derives from `HostHooks`, and replaces the hooks that it needs. all.h lists
// the stages, so the code that plans and launches a call names none of them.
#pragma once

#include <optional>

#include "core/params.h"

namespace fusednorm {

// What is known about a call before its tensors are bound.
struct Outline {
  const Options& options;
  bool is_forward;
  PerOperand<bool> has;  // In backward, `residual` says whether forward had one.
  int64_t width;
  int64_t table_columns;
  // With positions, the tables have this many rows, and these strides between them, in elements.
  int64_t table_rows, cos_stride, sin_stride;
  uint32_t rows_beside;  // These are the rows of another call, which may share the launch.
  bool has_fp8_output;
  std::optional<DType> step_dtype;  // Stepwise rounding rounds to this, and backward has none.
};

// What the stages of a call ask of the kernel that runs it.
struct Needs {
  unsigned features = 0;
  // Forward counts the inputs that are full-size in every call with these stages. The tile depends
  // on this, and so a row's bits do not change when, say, a scale becomes full-size.
  int main_streams = 1;
  // The bitwise or of the counts of columns, such as a head's size, that must be multiples of the
  // vector size for the aligned kernels to serve the call.
  int column_counts = 0;
  int adjacent_columns = 0;     // Each run of this many columns must lie in adjacent lanes.
  bool allows_packed = false;   // Whether kPacked would give the right bits, if all is one dtype.
  unsigned rounded_dtypes = 0;  // This has a bit for each dtype that a result is rounded to.

  void add(unsigned feature, bool is_needed) { features |= is_needed ? feature : 0u; }
  DType round_to(DType dtype) {
    rounded_dtypes |= 1u << static_cast<int>(dtype);
    return dtype;
  }
};

// The dtype of an eager product or sum of a `dtype` value and the operand, if there is one.
inline DType promoted(DType dtype, const Operand& operand) {
  return !operand || operand.dtype == dtype ? dtype : DType::kFloat32;
}

// The gradient of an operand that rows share. It adds up its terms over the blocks of backward.
struct SummedGradient {
  // A block's column sum, times (factor + offset) if there is a factor.
  struct Term {
    ColumnSum sum;
    const Operand* factor = nullptr;
    float offset = 0.f;

    bool has_factor() const { return factor && *factor; }
  };
  const Operand* out;
  Term terms[2];
  int count;
};

constexpr int count_shared_operands() {
  int count = 0;
  for (const OperandInfo& operand : kOperands) {
    count += operand.role >= Role::kParameter && operand.role <= Role::kFactor;
  }
  return count;
}

class SummedGradients {
 public:
  static constexpr int kCapacity = count_shared_operands();

  // This does nothing unless the gradient is wanted and rows share it. The kernels write the others
  // as they go. The operands must outlive the list.
  void add(const Operand& out, SummedGradient::Term first,
           std::optional<SummedGradient::Term> second = {}) {
    if (out.placement != Placement::kShared) return;
    list_[size_++] = {&out, {first, second.value_or(first)}, second ? 2 : 1};
  }

  bool needs(int sum) const {
    for (const SummedGradient& gradient : *this) {
      if (gradient.terms[0].sum == sum || gradient.terms[1].sum == sum) return true;
    }
    return false;
  }

  int size() const { return size_; }
  SummedGradient* begin() { return list_; }
  SummedGradient* end() { return list_ + size_; }
  const SummedGradient* begin() const { return list_; }
  const SummedGradient* end() const { return list_ + size_; }

 private:
  SummedGradient list_[kCapacity];
  int size_ = 0;
};

struct HostHooks {
  // The stage's bits in `kCombinations`, or 0 if the call does not have the stage.
  static unsigned used_by(const Outline&) { return 0; }

  // What is wrong with the stage's options, or null. The operator can be called directly, so this
  // refuses whatever the kernels could misread.
  static const char* fault(const Outline&) { return nullptr; }

  // These derive the stage's members and rounding points from the bound operands, and say what it
  // needs. They run only if the call has the stage.
  void set_up_forward(const Outline&, ForwardBase&, Needs&) {}
  void set_up_backward(const Outline&, BackwardBase&, Needs&) {}

  // Lists the stage's gradients that are made of column sums.
  static void list_gradients(const BackwardBase&, SummedGradients&) {}

  // These visit the full-size tensors among the stage's members.
  template <class Visit>
  void for_each_input(Visit) {}
  template <class Visit>
  void for_each_output(Visit) {}
};

}  // namespace fusednorm
