"""Recognises GroupNorm and InstanceNorm: one call of torch's, between casts and an activation.

Nobody writes these norms out by hand, so the formula is read from the arguments of that call and
need not be guessed. Numbers are compared only if `forward` also rearranges the tensor, as video
models do to normalise each frame on its own.
"""

import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._op import reference
from .._op.signature import KERNEL_DTYPES, Call
from .._torch.modes import Modes, all_modes
from .findings import CallKind, Findings, Roles
from .formula import Formula, evaluate
from .guards import compile_guards
from .samples import MAX_WIDTH, Placement, Samples
from .snapshot import Snapshot
from .stand_in import StandIn
from .trace import CASTS, GROUP_OPERATIONS, REARRANGEMENTS, Refusal, Trace

_RANKS = (4, 5, 3, 2)  # The commonest comes first, because the first failure is reported.
_TOO_MUCH = "its forward is more than a group norm, casts and one activation"
# Every argument of an operation must be one of these. That excludes a symbolic size of the input.
_PLAIN_ARGUMENT = Tensor | torch.dtype | int | float | str | None


class _Normalised(NamedTuple):
    """Describes a tensor that holds the norm's result."""

    formula: Formula
    # These are the probe's own tensors that reached the norm, through any casts and views.
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    rounded_to: frozenset[torch.dtype]  # The result has passed through these 16-bit dtypes.


class _Reading(NamedTuple):
    """What one call of `forward` was seen to compute."""

    formula: Formula
    roles: Roles
    # If `forward` takes views or permutes, this is its whole `Trace.expression`, and else None.
    rearrangement: Any


class GroupNormTrace(Trace):
    """A trace that also follows what each tensor holds: an input's exact values, or their norm."""

    operations = CASTS | GROUP_OPERATIONS | REARRANGEMENTS

    def __init__(self, inputs: Iterable[Tensor], fixed_sizes: Iterable[int], grad: bool) -> None:
        inputs = list(inputs)
        super().__init__(inputs, fixed_sizes, grad)
        # This maps a tensor's id to the input whose values it holds, or to a `_Normalised`.
        self.contents: dict[int, Tensor | _Normalised] = {id(tensor): tensor for tensor in inputs}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, steps_before = kwargs or {}, len(self.steps)
        result = super().__torch_function__(func, types, args, kwargs)
        if len(self.steps) == steps_before:  # That was a query, such as `x.dtype`.
            return result
        name = self.steps[-1].name
        if name in REARRANGEMENTS:
            self.contents[id(result)] = self.contents[id(args[0])]
            return result
        if not args or not all(isinstance(a, _PLAIN_ARGUMENT) for a in (*args, *kwargs.values())):
            self.refuse(_TOO_MUCH)
        content = self.contents[id(args[0])]
        if name.endswith("_norm"):
            content = self._after_norm(name, inspect.signature(func).bind(*args, **kwargs))
        elif name not in CASTS:
            content = self._after_activation(content, name, args[1:], kwargs)
        if isinstance(content, _Normalised):
            rounded_to = (content.rounded_to | {result.dtype}) - {torch.float32}
            content = content._replace(rounded_to=rounded_to)
        elif result.dtype not in (content.dtype, torch.float32):
            self.refuse("its forward rounds an input of the norm")
        self.contents[id(result)] = content
        return result

    def _after_norm(self, name: str, bound: inspect.BoundArguments) -> _Normalised:
        self.reduces = True
        bound.apply_defaults()
        given = bound.arguments
        x, eps = given["input"], given["eps"]
        sources: dict[str, Any] = {
            "x": self.contents.get(id(x)),
            "weight": self.contents.get(id(given["weight"])),
            "bias": self.contents.get(id(given["bias"])),
        }
        is_second_norm = any(isinstance(source, _Normalised) for source in sources.values())
        if is_second_norm or given.get("running_mean") is not None:
            self.refuse(_TOO_MUCH)
        channels = x.shape[1]
        groups = given.get("num_groups", channels)
        formula = Formula(
            Call(cast(Tensor, None), eps=float(eps), centre=True, dim=1 - x.dim(), groups=groups),
            shape=(channels,),
            group_size=None,
            layout="input" if name == "group_norm" else "contiguous",
            layout_sensitive_ops=frozenset(),
            same_bits=False,  # In 16 bits, torch's group norm rounds its statistics.
        )
        return _Normalised(formula, **sources, rounded_to=frozenset())

    def _after_activation(self, content: Any, name: str, args: tuple, kwargs: dict) -> _Normalised:
        if not isinstance(content, _Normalised) or content.formula.spec.out_activation != "none":
            self.refuse(_TOO_MUCH)
        spec = content.formula.spec._replace(
            out_activation="gelu_tanh" if kwargs.get("approximate") == "tanh" else name,
            step_dtype=next(iter(content.rounded_to), None),
        )
        if name == "leaky_relu":
            slope = args[0] if args else kwargs.get("negative_slope", spec.negative_slope)
            spec = spec._replace(negative_slope=float(slope))
        return content._replace(formula=content.formula._replace(spec=spec))


def probe_groups(stand_in: StandIn) -> Findings | None:
    """Returns the findings, or None if `forward` calls no group norm at all.

    The stand-in must use `GroupNormTrace`.
    """
    snapshot, samples = stand_in.snapshot, Samples(stand_in.snapshot)
    found: dict[CallKind, _Reading] = {}
    reasons: list[str] = []
    for channels, rank in itertools.product(_channel_counts(snapshot), _RANKS):
        if any(reading.formula.shape != (channels,) for reading in found.values()):
            break  # An earlier count of channels has matched.
        placement = Placement(rank, dim=1 - rank, shape=(channels,))
        x = samples.input(placement, placement.batch_shape(), [1.0])
        try:
            in_float32 = _read(stand_in, x, samples.parameters(torch.float32), all_modes(None))
            by_frame = bool(in_float32.rearrangement) and _is_by_frame(stand_in, samples, placement)
        except Refusal as refusal:
            if stand_in.reduces:
                reasons.append(str(refusal))
            continue
        for kind, reading in _for_each_dtype(stand_in, samples, x):
            if reading.rearrangement == in_float32.rearrangement:
                found[kind] = reading._replace(formula=reading.formula._replace(by_frame=by_frame))
    if not found:
        return Findings({}, reason=reasons[0], reduces=True) if reasons else None

    first = next(iter(found.values()))
    roles = first.roles
    if roles.weight is None and roles.bias is None:
        # With no parameter, only an attribute tells this module from one of another width. So each
        # that holds the number of channels is guarded, as if `forward` had read it.
        for name, value in snapshot.attributes.items():
            if (value,) == first.formula.shape:
                stand_in.reads[name] = value
    stand_in.check_roles(roles)
    return Findings(
        {kind: reading.formula for kind, reading in found.items() if reading.roles == roles},
        roles,
        weight_shape=snapshot.shapes[roles.weight] if roles.weight else None,
        bias_shape=snapshot.shapes[roles.bias] if roles.bias else None,
        guards_hold=compile_guards(stand_in.guards()),
    )


def _channel_counts(snapshot: Snapshot) -> list[int]:
    """Lists what the number of channels may be: a parameter's size, or else any int attribute.

    The largest comes first, because the number of groups is such an attribute too.
    """
    shapes = snapshot.shapes.values()
    if len(shapes) > 2 or any(len(shape) != 1 for shape in shapes):
        return []
    sizes = [shape[0] for shape in shapes] or snapshot.attributes.values()
    return sorted({n for n in sizes if type(n) is int and 0 < n <= MAX_WIDTH}, reverse=True)


def _for_each_dtype(
    stand_in: StandIn, samples: Samples, x: Tensor
) -> Iterator[tuple[CallKind, _Reading]]:
    """Reads `forward` in each mix of dtypes, with and without autocast, and skips any failure."""
    for autocast, dtype, parameter_dtype in itertools.product(
        (None, "cuda", "cpu"), KERNEL_DTYPES, KERNEL_DTYPES
    ):
        parameters = samples.parameters(parameter_dtype)
        try:
            reading = _read(stand_in, x.to(dtype), parameters, all_modes(autocast))
        except Refusal:
            continue
        kind = CallKind(
            rank=x.dim(),
            autocast=autocast,
            x=dtype,
            weight=parameter_dtype if reading.roles.weight else None,
            bias=parameter_dtype if reading.roles.bias else None,
            second=None,
        )
        yield kind, reading


def _read(
    stand_in: StandIn, x: Tensor, parameters: dict[str, Tensor], modes: list[Modes]
) -> _Reading:
    """Calls `forward`, and checks that it computes the same under each of `modes`."""
    x = x.detach().requires_grad_()
    output, trace = stand_in.call([x], parameters, fixed_sizes=[x.shape[1]], modes=modes[0])
    norm = cast(GroupNormTrace, trace).contents[id(output)]
    if not isinstance(norm, _Normalised) or norm.x is not x:
        raise Refusal(_TOO_MUCH)
    if norm.rounded_to - {output.dtype}:  # The kernels round only to the output's dtype.
        raise Refusal(_TOO_MUCH)
    rearrangement = trace.expression(output) if trace.uses(REARRANGEMENTS) else None
    formula = norm.formula._replace(
        spec=norm.formula.spec._replace(out_dtype=output.dtype, dim=1 - x.dim()),
        layout_sensitive_ops=frozenset(["view"] if rearrangement else []),
    )
    names = {id(tensor): name for name, tensor in parameters.items()}
    roles = Roles(weight=names.get(id(norm.weight)), bias=names.get(id(norm.bias)))
    reading = _Reading(formula, roles, rearrangement)
    if stand_in.reads_modes:
        for other in modes[1:]:
            if _read(stand_in, x, parameters, [other]) != reading:
                raise Refusal("its forward depends on the training, gradient or autocast mode")
    return reading


def _is_by_frame(stand_in: StandIn, samples: Samples, placement: Placement) -> bool:
    """Tells by numbers what a `forward` that rearranges its input computes.

    It returns True if each frame is normalised on its own, and False if the rearrangement makes no
    difference. It refuses any other.
    """
    # With distinct prime sizes and rows of unequal magnitudes, any other grouping of the elements
    # gives other statistics.
    sizes = [size for size in (2, 3, 5, 7, 11) if (size,) != placement.shape]
    batch_shape = tuple(sizes[: placement.rank - 1])
    x = samples.input(placement, batch_shape, magnitudes=[1.0, 3.0, 0.2, 7.0, 0.5])
    parameters = samples.parameters(torch.float32)
    formula, roles, _ = _read(stand_in, x, parameters, [Modes()])
    output, _ = stand_in.call([x], parameters, fixed_sizes=placement.shape, modes=Modes())
    weight = parameters[roles.weight] if roles.weight else None
    bias = parameters[roles.bias] if roles.bias else None
    if formula.shape == placement.shape and output.shape == x.shape and output.is_contiguous():
        can_have_frames = placement.rank > 2
        for by_frame in (False, True) if can_have_frames else (False,):
            candidate = formula._replace(by_frame=by_frame)
            ours = evaluate(reference.forward, candidate, x, weight, bias, second=None)
            if ours is not None and torch.allclose(ours, output, rtol=1e-4, atol=1e-4):
                return by_frame
    raise Refusal(_TOO_MUCH)
