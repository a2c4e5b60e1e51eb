"""Finds out what a module computes, by calling its `forward` and comparing with our formulas.

For each rank of input, fp32 calls give the axis, centring, eps, offset, second input and layout.
Then each mix of dtypes, with and without autocast, gives its rounding order and output dtype.
"""

import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, cast, get_args

import torch
from torch import Tensor

from .._op import reference
from .._op.signature import KERNEL_DTYPES, Call
from .._torch.modes import Modes, all_modes
from . import samples
from .findings import Findings, Kind, Roles
from .formula import Formula, Layout, evaluate
from .groups import Chain, probe_groups
from .guards import all_hold
from .samples import Placement
from .subject import StandIn, Subject, named_arguments
from .trace import Refusal, Trace, Unconfirmed

_RANKS = (3, 2, 4, 5, 6)  # The commonest first: the first failure is the one reported.
_FP32_TOLERANCE = 2e-6  # An unbiased variance differs by more at every width probed.
# Another rounding order changes a fifth of the elements or more; the order of a sum, very few.
_MIN_AGREEMENT = 0.99
_ROUNDING_ELEMENTS = 2048
_STANCE_LOCK = threading.Lock()


def probe(subject: Subject) -> Findings:
    """Runs in a new thread, which has none of the caller's modes, tracers or hooks."""
    found: list[Findings] = []
    thread = threading.Thread(target=lambda: found.append(_probe(subject)))
    thread.start()
    thread.join()
    return found[0] if found else Findings({}, reason="its forward exits")


def _probe(subject: Subject) -> Findings:
    stand_in = None

    @functools.cache
    def stop_compiling() -> None:
        # Torch has no such switch for one thread, so it waits until compiled code is met.
        stack.enter_context(_STANCE_LOCK)
        stack.enter_context(torch.compiler.set_stance("force_eager"))

    try:
        with ExitStack() as stack, torch.no_grad():
            try:
                shapes = samples.candidate_shapes(subject)
                stand_in = StandIn(subject, stop_compiling)
                return _Probe(stand_in).run(shapes)
            except Refusal:
                if findings := probe_groups(StandIn(subject, stop_compiling, Chain)):
                    return findings
                raise
    except Refusal as refusal:
        reason = str(refusal)
    except Exception as error:  # Someone else's class may fail in any way, even to be subclassed.
        reason = f"probing it raised {type(error).__name__}: {error}"
    return Findings({}, reason=reason, reduces=stand_in is not None and stand_in.reduces)


class _Example(NamedTuple):
    """One call of the original `forward`."""

    inputs: Sequence[Tensor]  # x, and the gate or residual if any.
    parameters: dict[str, Tensor]
    output: Tensor
    trace: Trace

    def expected(self, formula: Formula, roles: Roles) -> Any:
        """As `evaluate`: None if the inputs are not contiguous and the call would not be fused."""
        weight, bias = (self.parameters[name] if name else None for name in roles)
        second = self.inputs[1] if len(self.inputs) > 1 else None
        return evaluate(reference.forward, formula, self.inputs[0], weight, bias, second)

    def sums(self, spec: Call) -> list[Call]:
        """`spec` with each way of rounding the sum that may be the original's, the exact first."""
        if not spec.summed_dtype:
            return [spec]
        (x, residual), summed = self.inputs, self.trace.summed
        dtype = torch.result_type(x, residual) if summed is None else summed.dtype
        exact = (x.float() + residual).to(dtype)
        if summed is not None and not (summed.is_contiguous() and torch.equal(summed, exact)):
            return []
        flags = [False] if dtype == torch.float32 else [True, False]
        return [spec._replace(summed_dtype=dtype, exact_sum=flag) for flag in flags]


class _Probe:
    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in
        self._samples = samples.Samples(stand_in.subject)
        self._parameters = {dtype: self._samples.parameters(dtype) for dtype in KERNEL_DTYPES}
        self._roles: Roles | None = None
        self._last_match: list[Call] = []
        self._roundings: dict[tuple, Call | None] = {}

    def run(self, shapes: Sequence[tuple[int, ...]]) -> Findings:
        arguments = named_arguments(self._stand_in.subject.cls.forward)
        required = sum(argument.default is argument.empty for argument in arguments)
        if not arguments or required > 2:
            raise Refusal(
                f"its forward takes {required} arguments, not an input and perhaps one more"
            )

        formulas: dict[Kind, Formula] = {}
        failures: list[Refusal] = []
        for second in ["", "gate", "residual"][required // 2 : 3 if arguments[1:] else 1]:
            try:
                formulas |= self._for_each_rank(shapes, second, failures)
            except Refusal as refusal:
                if not second:
                    raise
                failures.insert(0, refusal)  # Calls that pass it keep the original forward.
            if takes_second := any(call.second for call in formulas):
                break
        if not formulas or self._roles is None:
            raise min(failures, key=lambda failure: failure.__cause__ is not None)
        # A mix of dtypes may lose the original's bits only where the report will say so.
        if all(found.same_bits for call, found in formulas.items() if call.is_uniform()):
            formulas = {call: found for call, found in formulas.items() if found.same_bits}
        known = self._stand_in.subject.shapes
        self._stand_in.check_roles(self._roles)
        role_shapes = tuple(known[name] if name else None for name in self._roles)
        reason = f"NOT fused if given `{arguments[1].name}`" if arguments[1:] else ""
        guards = all_hold(self._stand_in.guards())
        return Findings(formulas, self._roles, role_shapes, guards, "" if takes_second else reason)

    def _for_each_rank(
        self, shapes: Sequence[tuple[int, ...]], second: str, failures: list[Refusal]
    ) -> dict[Kind, Formula]:
        """`second` is the role of the second argument, or empty for calls without one."""
        formulas: dict[Kind, Formula] = {}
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
        settings: Sequence[Modes] = (Modes(),),
        parameter_dtype: torch.dtype = torch.float32,
    ) -> _Example:
        """Calls `forward` in each setting, which must make no difference."""
        parameters = self._parameters[parameter_dtype]
        call = functools.partial(self._stand_in.call, inputs, parameters, placement.shape)
        output, trace = call(settings[0])
        others = settings[1:] if self._stand_in.sees_ambient else ()
        if any(call(other)[1].steps != trace.steps for other in others):
            raise Unconfirmed("its forward depends on the training, gradient or autocast mode")
        if not trace.reduces:
            raise Refusal("its forward takes no mean or variance")
        if output.shape != inputs[0].shape:
            raise Unconfirmed("its output does not have its input's shape")
        return _Example(inputs, parameters, output, trace)

    def _inputs(self, x: Tensor, second: str) -> list[Tensor]:
        return [
            t.requires_grad_() for t in ([x, self._samples.second(second, x)] if second else [x])
        ]

    def _identify(self, placement: Placement, second: str) -> tuple[Formula, set[float]]:
        """The formula in fp32, and the constants in the module's own arithmetic."""
        group_size = self._group_size(placement, second)
        modes = all_modes(None)
        examples = []
        for width in samples.ANY_WIDTHS[: 1 if placement.shape else None]:
            x = self._samples.input(placement, placement.batch_shape(), samples.MAGNITUDES, width)
            examples.append(self._call(placement, self._inputs(x, second), modes))
        if examples[0].trace.uses({"normalize"}):  # Its clamp shows only in rows below its eps.
            short = [c * 1e-4 for c in examples[0].trace.constants if c > 0] or [1.0]
            x = self._samples.input(placement, placement.batch_shape(), short)
            examples.append(self._call(placement, self._inputs(x, second)))

        adds, is_pair = second == "residual", examples[0].trace.summed is not None
        is_simple = placement.dim == -1 and len(placement.shape) < 2 and not group_size
        if (is_pair and not adds) or (adds and not is_simple):
            raise Unconfirmed("its second argument is neither a gate nor a row's residual")
        for roles, spec in self._guesses(examples[0], placement.dim, second):
            spec = spec._replace(summed_dtype=torch.float32 if adds else None)
            formula = Formula(spec, placement.shape, group_size, "input", frozenset())
            if all(_is_close(e.output, e.expected(formula, roles), placement) for e in examples):
                self._roles, self._last_match = roles, [spec]
                formula = self._with_layout(formula, roles, placement, examples[0])
                return formula._replace(returns_sum=is_pair), examples[0].trace.constants
        raise Unconfirmed("its output matches no supported formula")

    def _group_size(self, placement: Placement, second: str) -> int | None:
        """One NaN in the input spreads to exactly the elements that share its statistics."""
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

    def _guesses(self, example: _Example, dim: int, second: str) -> Iterator[tuple[Roles, Call]]:
        trace, gated = example.trace, second == "gate"
        used = [name for name, tensor in example.parameters.items() if id(tensor) in trace.used]
        orders = dict.fromkeys(itertools.permutations([*used, None, None][:2]))
        all_roles = [self._roles] if self._roles else [Roles(*order) for order in orders]
        if gated and dim != -1:
            return
        yield from (
            (all_roles[0], spec._replace(dim=dim))
            for spec in self._last_match
            if not (second and spec.l2)
        )

        constants = sorted(trace.constants)
        epsilons = [c for c in constants if c > 0] + [torch.finfo(torch.float32).eps, 0.0]
        pairs = (
            itertools.product(("silu", "sigmoid"), (False, True)) if gated else [("silu", False)]
        )
        gates: list[Any] = [{"activation": name, "gate_first": first} for name, first in pairs]
        spec = Call(cast(Tensor, None), dim=dim)
        if trace.uses({"normalize"}):
            for roles, eps, gain in itertools.product(all_roles, constants, [1.0, *constants]):
                if not second:
                    yield roles, spec._replace(l2=True, eps=eps, gain=gain)
            return
        centres = (False,) if gated else (False, True)
        for offset, roles, centre, eps, gate in itertools.product(
            dict.fromkeys([0.0, 1.0, *constants]), all_roles, centres, epsilons, gates
        ):
            if roles.weight or not offset:
                yield roles, spec._replace(centre=centre, eps=eps, weight_offset=offset, **gate)

    def _with_layout(
        self, formula: Formula, roles: Roles, placement: Placement, contiguous: _Example
    ) -> Formula:
        examples = [contiguous]
        formula = formula._replace(reorders=frozenset(contiguous.trace.reorders))
        for permuted in (samples.reversed_in_memory, lambda t: t.mT.contiguous().mT):
            with suppress(Unconfirmed):  # A forward that fails on it has no layout to keep.
                examples.append(self._call(placement, [*map(permuted, contiguous.inputs)]))
        for layout in get_args(Layout):
            candidate = formula._replace(layout=layout)
            pairs = [(e.expected(candidate, roles), e.output) for e in examples]
            if all(ours is None or ours.stride() == theirs.stride() for ours, theirs in pairs):
                return candidate
        raise Unconfirmed("its output has a memory layout that the kernels do not write")

    def _for_each_dtype(
        self, placement: Placement, second: str, formula: Formula, constants: set[float]
    ) -> Iterator[tuple[Kind, Formula]]:
        roles = self._roles
        assert roles is not None
        width = math.prod(placement.shape or samples.ANY_WIDTHS[:1])
        rows = max(2, _ROUNDING_ELEMENTS // width)
        batch_shape = (rows,) + (1,) * (len(placement.batch_shape()) - 1)
        # Half of the rows are small enough to show eps, unless fp16 could not hold them.
        magnitudes = [1.0, max(math.sqrt(formula.spec.eps), 1e-4)]
        fp32 = self._inputs(self._samples.input(placement, batch_shape, magnitudes), second)
        versions = [{d: t.to(d).requires_grad_() for d in KERNEL_DTYPES} for t in fp32]
        unrounded = self._call(placement, fp32)

        parameter_dtypes = KERNEL_DTYPES if any(roles) else [torch.float32]
        for autocast, parameter_dtype, dtypes in itertools.product(
            (None, "cuda", "cpu"), parameter_dtypes, itertools.product(*versions)
        ):
            inputs = [version[dtype] for version, dtype in zip(versions, dtypes, strict=True)]
            try:
                example = self._call(placement, inputs, all_modes(autocast), parameter_dtype)
            except Unconfirmed:
                continue
            sums = example.sums(formula.spec._replace(out_dtype=example.output.dtype))
            is_pair = example.trace.summed is not None
            if example.trace.constants != constants or not sums or is_pair != formula.returns_sum:
                continue  # Such as an eps that depends on the dtype.
            computation = (formula, parameter_dtype, *dtypes, *example.trace.steps)
            if computation not in self._roundings:
                self._roundings[computation] = _rounding(
                    example, formula, sums, roles, parameter_dtype
                )
            spec = self._roundings[computation]
            if spec or _only_rounds(example, unrounded, placement):
                weight, bias = (parameter_dtype if name else None for name in roles)
                call = Kind(
                    placement.rank, autocast, dtypes[0], weight, bias, dtypes[1] if second else None
                )
                found = formula._replace(reorders=frozenset(example.trace.reorders))
                yield call, found._replace(spec=spec or sums[0], same_bits=spec is not None)


def _only_rounds(example: _Example, unrounded: _Example, placement: Placement) -> bool:
    """Whether the calls differ in their casts alone, and those lose no more than 16 bits do."""
    if example.trace.expression(example.output) != unrounded.trace.expression(unrounded.output):
        return False
    # The other rows are small, and their squares may underflow.
    actual, expected = (samples.as_rows(e.output, placement)[::2] for e in (example, unrounded))
    return bool((actual - expected).norm() <= 4 * torch.finfo(torch.bfloat16).eps * expected.norm())


def _is_close(actual: Tensor, expected: Tensor, placement: Placement) -> bool:
    """Row by row, as the rows' magnitudes differ."""
    actual, expected = (samples.as_rows(t, placement).double() for t in (actual, expected))
    return bool(((actual - expected).norm(dim=1) <= _FP32_TOLERANCE * expected.norm(dim=1)).all())


def _rounding(
    example: _Example,
    formula: Formula,
    specs: list[Call],
    roles: Roles,
    parameter_dtype: torch.dtype,
) -> Call | None:
    """One of `specs`, with the rounding order that gives the example's bits, if one does."""
    actual = example.output.float()
    best, best_agreement = None, _MIN_AGREEMENT
    steps = dict.fromkeys([None, example.inputs[0].dtype, parameter_dtype])
    for spec in (spec._replace(step_dtype=step) for step in steps for spec in specs):
        expected = example.expected(formula._replace(spec=spec, returns_sum=False), roles).float()
        # Far below a 16-bit step, so this is equality but for fp32's own noise.
        agreement = float(torch.isclose(actual, expected, rtol=4e-6, atol=1e-6).float().mean())
        if agreement > best_agreement + (0.01 if best else 0.0):
            best, best_agreement = spec, agreement
    return best
