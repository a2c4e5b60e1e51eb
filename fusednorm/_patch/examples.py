"""One call of a module's original `forward`, and the ways of comparing it with a formula."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._op import reference
from .._op.signature import Call
from .findings import Roles
from .formula import Formula, evaluate
from .samples import Placement, as_rows
from .trace import Trace

# This is tight enough to tell an unbiased variance from a biased one, at every width that we probe.
_FP32_TOLERANCE = 2e-6
# A formula has the original's rounding order if more than this share of the elements are equal.
# Another rounding order changes a fifth of them or more, and another order of summation very few.
_MIN_AGREEMENT = 0.99
# A later candidate replaces an earlier one that agrees only if it is better by more than this.
_AGREEMENT_MARGIN = 0.01


class Example(NamedTuple):
    inputs: Sequence[Tensor]  # These are x, and then the gate or the residual if there is one.
    parameters: dict[str, Tensor]
    output: Tensor
    trace: Trace

    def by_formula(self, formula: Formula, roles: Roles) -> Any:
        """Returns what a module patched with this formula would, or None if it would not fuse."""
        weight = self.parameters[roles.weight] if roles.weight else None
        bias = self.parameters[roles.bias] if roles.bias else None
        second = self.inputs[1] if len(self.inputs) > 1 else None
        return evaluate(reference.forward, formula, self.inputs[0], weight, bias, second)

    def matches(self, formula: Formula, roles: Roles, placement: Placement) -> bool:
        """Compares a float32 example row by row, because the rows' magnitudes differ widely."""
        actual = as_rows(self.output, placement).double()
        expected = as_rows(self.by_formula(formula, roles), placement).double()
        errors = (actual - expected).norm(dim=1)
        return bool((errors <= _FP32_TOLERANCE * expected.norm(dim=1)).all())

    def ways_to_sum(self, spec: Call) -> list[Call]:
        """Lists `spec` with each way in which the original may have rounded x + residual.

        The norm of the unrounded sum comes first. The list is empty if the original returned a sum
        that the kernels would not, and is just `spec` if there is no residual.
        """
        if not spec.summed_dtype:
            return [spec]
        x, residual = self.inputs
        summed = self.trace.summed
        dtype = torch.result_type(x, residual) if summed is None else summed.dtype
        ours = (x.float() + residual).to(dtype)
        if summed is not None and not (summed.is_contiguous() and torch.equal(summed, ours)):
            return []
        rounded = spec._replace(summed_dtype=dtype, exact_sum=False)
        return [rounded] if dtype == torch.float32 else [rounded._replace(exact_sum=True), rounded]

    def find_rounding(
        self, formula: Formula, specs: list[Call], roles: Roles, parameter_dtype: torch.dtype
    ) -> Call | None:
        """Returns one of `specs` with the `step_dtype` that gives this example's bits, or None.

        A norm rounds once, or before its weight to the input's dtype (Llama) or the weight's (T5).
        """
        actual = self.output.float()
        best, to_beat = None, _MIN_AGREEMENT
        for step_dtype in dict.fromkeys([None, self.inputs[0].dtype, parameter_dtype]):
            for spec in specs:
                candidate = spec._replace(step_dtype=step_dtype)
                out = self.by_formula(formula._replace(spec=candidate, returns_sum=False), roles)
                # The tolerance is far below a 16-bit step, and allows only for float32's noise.
                is_equal = torch.isclose(actual, out.float(), rtol=4e-6, atol=1e-6)
                agreement = float(is_equal.float().mean())
                if agreement > to_beat:
                    best, to_beat = candidate, agreement + _AGREEMENT_MARGIN
        return best

    def differs_only_in_rounding(self, in_float32: "Example", placement: Placement) -> bool:
        """Whether the calls differ in their casts alone, and those lose no more than 16 bits do."""
        if self.trace.expression(self.output) != in_float32.trace.expression(in_float32.output):
            return False
        # Every second row is tiny, and its squares may underflow in 16 bits, so it is left out.
        actual = as_rows(self.output, placement)[::2]
        expected = as_rows(in_float32.output, placement)[::2]
        allowed = 4 * torch.finfo(torch.bfloat16).eps * expected.norm()
        return bool((actual - expected).norm() <= allowed)
