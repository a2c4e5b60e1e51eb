"""Recognises LayerNorm, RMSNorm and the L2 norm, by comparing a module's outputs with formulas.

There are two steps for each rank of input. First, float32 calls identify the formula: its axis,
centring, eps, weight offset, second input and memory layout. The candidates for eps and the offset
are the constants that `forward` was seen to use. Then each mix of dtypes is called, with and
without autocast, to find its rounding order and its output's dtype.

Throughout, `second` is the role that we are trying for a second input: "gate", "residual" or None.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, cast, get_args

import torch
from torch import Tensor

from .._op.signature import KERNEL_DTYPES, Call
from .._torch.modes import Modes, all_modes
from . import samples
from .examples import Example
from .findings import CallKind, Findings, Roles
from .formula import Formula, Layout
from .guards import compile_guards
from .samples import Placement
from .snapshot import named_arguments
from .stand_in import StandIn
from .trace import Refusal, Unconfirmed

_RANKS = (3, 2, 4, 5, 6)  # The commonest comes first, because the first failure is reported.
_ROUNDING_ELEMENTS = 2048  # An input of about this size is enough to tell rounding orders apart.


class Matcher:
    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in
        self._samples = samples.Samples(stand_in.snapshot)
        self._parameters = {dtype: self._samples.parameters(dtype) for dtype in KERNEL_DTYPES}
        self._roles: Roles | None = None  # The first match fixes these for every kind of call.
        self._last_match: Call | None = None  # This is the first guess for the next rank.
        # Calls that run the same steps on the same dtypes round alike, so we search only once.
        self._roundings: dict[tuple, Call | None] = {}

    def run(self, shapes: Sequence[tuple[int, ...]]) -> Findings:
        """Finds a formula for each kind of call, trying `shapes` as the normalised sizes.

        It raises `Refusal` if there is none.
        """
        snapshot = self._stand_in.snapshot
        arguments = named_arguments(snapshot.cls.forward)
        required = len([argument for argument in arguments if argument.default is argument.empty])
        if not arguments or required > 2:
            raise Refusal(
                f"its forward takes {required} arguments, not an input and perhaps one more"
            )
        seconds: list[str | None] = [None] if required < 2 else []
        if len(arguments) > 1:
            seconds += ["gate", "residual"]

        formulas: dict[CallKind, Formula] = {}
        failures: list[Refusal] = []
        for second in seconds:
            try:
                formulas |= self._for_each_rank(shapes, second, failures)
            except Refusal as refusal:
                if second is None:
                    raise
                # Only the calls that pass a second input need to keep the original forward.
                failures.insert(0, refusal)
            if fuses_second := any(kind.second for kind in formulas):
                break
        if not formulas or self._roles is None:
            # An exception from `forward` often means just that we guessed the input's shape wrong,
            # so the first failure with no such cause makes a better reason.
            raise min(failures, key=lambda failure: failure.__cause__ is not None)
        # The report warns of changed bits only if calls in a single dtype have them. Without that
        # warning, a mix of dtypes must not change any either.
        if all(formula.same_bits for kind, formula in formulas.items() if kind.is_uniform()):
            formulas = {kind: formula for kind, formula in formulas.items() if formula.same_bits}
        roles = self._roles
        self._stand_in.check_roles(roles)
        has_unfused_second = len(arguments) > 1 and not fuses_second
        return Findings(
            formulas,
            roles,
            weight_shape=snapshot.shapes[roles.weight] if roles.weight else None,
            bias_shape=snapshot.shapes[roles.bias] if roles.bias else None,
            guards_hold=compile_guards(self._stand_in.guards()),
            reason=f"NOT fused if given `{arguments[1].name}`" if has_unfused_second else "",
        )

    def _for_each_rank(
        self, shapes: Sequence[tuple[int, ...]], second: str | None, failures: list[Refusal]
    ) -> dict[CallKind, Formula]:
        """Takes the first placement that matches at each rank. Mismatches go to `failures`."""
        formulas: dict[CallKind, Formula] = {}
        for rank in _RANKS:
            for placement in samples.placements(rank, shapes):
                try:
                    formula, constants = self._identify(placement, second)
                except Unconfirmed as failure:
                    failures.append(failure)
                    continue
                formulas.update(self._for_each_dtype(placement, second, formula, constants))
                break
        return formulas

    def _call(
        self,
        placement: Placement,
        inputs: Sequence[Tensor],
        modes: Sequence[Modes] = (Modes(),),
        parameter_dtype: torch.dtype = torch.float32,
    ) -> Example:
        """Calls `forward`, and checks that it does the same under each of `modes`."""
        parameters = self._parameters[parameter_dtype]
        call = functools.partial(self._stand_in.call, inputs, parameters, placement.shape)
        output, trace = call(modes[0])
        if self._stand_in.reads_modes:
            for other in modes[1:]:
                _, other_trace = call(other)
                if other_trace.steps != trace.steps:
                    raise Unconfirmed(
                        "its forward depends on the training, gradient or autocast mode"
                    )
        if not trace.reduces:
            raise Refusal("its forward takes no mean or variance")
        if output.shape != inputs[0].shape:
            raise Unconfirmed("its output does not have its input's shape")
        return Example(inputs, parameters, output, trace)

    def _inputs(self, x: Tensor, second: str | None) -> list[Tensor]:
        inputs = [x] if second is None else [x, self._samples.second(second, x)]
        return [tensor.requires_grad_() for tensor in inputs]

    def _identify(self, placement: Placement, second: str | None) -> tuple[Formula, set[float]]:
        """Returns the formula in float32, and the constants in the module's own arithmetic."""
        group_size = self._group_size(placement, second)
        examples = self._float32_examples(placement, second)
        first = examples[0]
        has_residual = second == "residual"
        returns_sum = first.trace.summed is not None
        is_one_last_dim = placement.dim == -1 and len(placement.shape) < 2 and not group_size
        if (returns_sum and not has_residual) or (has_residual and not is_one_last_dim):
            raise Unconfirmed("its second argument is neither a gate nor a row's residual")
        for roles, spec in self._guesses(first, placement.dim, second):
            spec = spec._replace(summed_dtype=torch.float32 if has_residual else None)
            formula = Formula(
                spec, placement.shape, group_size, layout="input", layout_sensitive_ops=frozenset()
            )
            if all(example.matches(formula, roles, placement) for example in examples):
                self._roles, self._last_match = roles, spec
                formula = self._with_layout(formula, roles, placement, first)
                return formula._replace(returns_sum=returns_sum), first.trace.constants
        raise Unconfirmed("its output matches no supported formula")

    def _float32_examples(self, placement: Placement, second: str | None) -> list[Example]:
        batch_shape = placement.batch_shape()
        # A module that seems to take any width must match at two, in case it assumes one.
        widths = samples.ANY_WIDTHS[:1] if placement.shape else samples.ANY_WIDTHS
        examples = []
        for width in widths:
            x = self._samples.input(placement, batch_shape, samples.MAGNITUDES, any_width=width)
            examples.append(self._call(placement, self._inputs(x, second), all_modes(None)))
        trace = examples[0].trace
        if trace.uses({"normalize"}):  # Its clamp shows only in rows that are shorter than its eps.
            magnitudes = [constant * 1e-4 for constant in trace.constants if constant > 0]
            x = self._samples.input(placement, batch_shape, magnitudes or [1.0])
            examples.append(self._call(placement, self._inputs(x, second)))
        return examples

    def _group_size(self, placement: Placement, second: str | None) -> int | None:
        """Returns how many adjacent columns share their statistics, or None if a whole row does.

        One NaN in the input spreads to exactly the elements that share its statistics.
        """
        x = self._samples.input(placement, placement.batch_shape(), [1.0])
        x.view(-1)[0] = math.nan
        output = self._call(placement, self._inputs(x, second)).output
        spread = samples.as_rows(output, placement).isnan()
        size, width = int(spread.sum()), spread.shape[1]
        if size >= samples.MIN_WIDTH and spread[0, :size].all():
            if size == width:
                return None
            if width % size == 0 and placement.shape and placement.dim == -1:
                return size
        raise Unconfirmed("its statistics are not taken over the last dimensions or over one axis")

    def _guesses(
        self, example: Example, dim: int, second: str | None
    ) -> Iterator[tuple[Roles, Call]]:
        """Yields every formula that the example might be, the likeliest first."""
        is_gated = second == "gate"
        if is_gated and dim != -1:
            return
        all_roles = [self._roles] if self._roles is not None else _possible_roles(example)
        if self._last_match is not None and not (second and self._last_match.l2):
            yield all_roles[0], self._last_match._replace(dim=dim)

        constants = sorted(example.trace.constants)
        spec = Call(cast(Tensor, None), dim=dim)
        if example.trace.uses({"normalize"}):
            if second is None:
                for roles, eps, gain in itertools.product(all_roles, constants, [1.0, *constants]):
                    yield roles, spec._replace(l2=True, eps=eps, gain=gain)
            return
        offsets = dict.fromkeys([0.0, 1.0, *constants])
        centres = (False,) if is_gated else (False, True)
        # Torch's rms_norm uses float32's epsilon if it is given none.
        epsilons = [c for c in constants if c > 0] + [torch.finfo(torch.float32).eps, 0.0]
        gates: list[dict[str, Any]] = [{}]
        if is_gated:
            gates = [
                {"activation": activation, "gate_first": gate_first}
                for activation in ("silu", "sigmoid")
                for gate_first in (False, True)
            ]
        for offset, roles, centre, eps, gate in itertools.product(
            offsets, all_roles, centres, epsilons, gates
        ):
            if roles.weight or not offset:
                yield roles, spec._replace(centre=centre, eps=eps, weight_offset=offset, **gate)

    def _with_layout(
        self, formula: Formula, roles: Roles, placement: Placement, contiguous: Example
    ) -> Formula:
        """Finds the `Layout` that gives the original's strides, for three orders of input."""
        examples = [contiguous]
        formula = formula._replace(
            layout_sensitive_ops=frozenset(contiguous.trace.layout_sensitive_ops)
        )
        for permute in (samples.reversed_in_memory, samples.transposed_in_memory):
            with suppress(Unconfirmed):  # If `forward` fails on this, there is no layout to keep.
                examples.append(self._call(placement, [permute(t) for t in contiguous.inputs]))
        for layout in get_args(Layout):
            candidate = formula._replace(layout=layout)
            pairs = [(example.by_formula(candidate, roles), example.output) for example in examples]
            if all(ours is None or ours.stride() == theirs.stride() for ours, theirs in pairs):
                return candidate
        raise Unconfirmed("its output has a memory layout that the kernels do not write")

    def _for_each_dtype(
        self, placement: Placement, second: str | None, formula: Formula, constants: set[float]
    ) -> Iterator[tuple[CallKind, Formula]]:
        """Yields the formula, with its rounding, for each mix of dtypes in which it still holds."""
        roles = self._roles
        assert roles is not None
        width = math.prod(placement.shape) if placement.shape else samples.ANY_WIDTHS[0]
        rows = max(2, _ROUNDING_ELEMENTS // width)
        batch_shape = (rows,) + (1,) * (len(placement.batch_shape()) - 1)
        # Every second row is small enough to show eps, unless float16 could not hold it then.
        magnitudes = [1.0, max(math.sqrt(formula.spec.eps), 1e-4)]
        wide_inputs = self._inputs(self._samples.input(placement, batch_shape, magnitudes), second)
        casts = [[t.to(dtype).requires_grad_() for dtype in KERNEL_DTYPES] for t in wide_inputs]
        in_float32 = self._call(placement, wide_inputs)

        parameter_dtypes = KERNEL_DTYPES if roles.weight or roles.bias else [torch.float32]
        for autocast, parameter_dtype, inputs in itertools.product(
            (None, "cuda", "cpu"), parameter_dtypes, itertools.product(*casts)
        ):
            try:
                example = self._call(placement, inputs, all_modes(autocast), parameter_dtype)
            except Unconfirmed:
                continue
            trace = example.trace
            specs = example.ways_to_sum(formula.spec._replace(out_dtype=example.output.dtype))
            returns_sum = trace.summed is not None
            if trace.constants != constants or not specs or returns_sum != formula.returns_sum:
                continue  # These dtypes get another formula, as when eps depends on the dtype.
            dtypes = [tensor.dtype for tensor in inputs]
            key = (formula, parameter_dtype, *dtypes, *trace.steps)
            if key not in self._roundings:
                self._roundings[key] = example.find_rounding(formula, specs, roles, parameter_dtype)
            spec = self._roundings[key]
            if spec is None and not example.differs_only_in_rounding(in_float32, placement):
                continue
            kind = CallKind(
                rank=placement.rank,
                autocast=autocast,
                x=dtypes[0],
                weight=parameter_dtype if roles.weight else None,
                bias=parameter_dtype if roles.bias else None,
                second=dtypes[1] if second else None,
            )
            confirmed = formula._replace(
                spec=specs[0] if spec is None else spec,
                same_bits=spec is not None,
                layout_sensitive_ops=frozenset(trace.layout_sensitive_ops),
                starts_with_layer_norm=trace.steps[0].name == "layer_norm",
            )
            yield kind, confirmed


def _possible_roles(example: Example) -> list[Roles]:
    """Names say nothing, so each parameter that `forward` used may be the weight or the bias."""
    used = [name for name, tensor in example.parameters.items() if id(tensor) in example.trace.used]
    if not used:
        return [Roles(weight=None, bias=None)]
    first, other = used[0], used[1] if len(used) > 1 else None
    return [Roles(weight=first, bias=other), Roles(weight=other, bias=first)]
