"""Recognises GroupNorm and InstanceNorm: one call of torch's, between casts and an activation.

That is read from the operations themselves. Numbers are compared only if the tensor is also
rearranged, as video models do to normalise each frame on its own.
"""

import inspect
import itertools
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._op import reference
from .._op.signature import KERNEL_DTYPES, Call
from .._torch.modes import Modes, all_modes
from . import samples
from .findings import Findings, Kind, Roles
from .formula import Formula, evaluate
from .guards import all_hold
from .subject import StandIn, Subject
from .trace import CASTS, GROUP_OPERATIONS, REARRANGEMENTS, Refusal, Trace

_RANKS = (4, 5, 3, 2)
_TOO_MUCH = "its forward is more than a group norm, casts and one activation"


class _Norm(NamedTuple):
    """The value of a tensor that comes from the norm."""

    formula: Formula
    operands: tuple[Tensor | None, ...]  # The caller's own x, weight and bias.
    narrowed: frozenset[torch.dtype]  # The 16-bit dtypes that it has been rounded to.


class _Followed(NamedTuple):
    formula: Formula
    roles: Roles
    rearranges: Any  # The whole expression, if it has views or moves.


class Chain(Trace):
    """Follows what each tensor holds: an input's exact value, or a norm of the inputs."""

    operations = CASTS | GROUP_OPERATIONS | REARRANGEMENTS

    def __init__(self, inputs: Iterable[Tensor], fixed_sizes: Iterable[int], grad: bool) -> None:
        inputs = list(inputs)
        super().__init__(inputs, fixed_sizes, grad)
        self.values: dict[int, Tensor | _Norm] = {id(tensor): tensor for tensor in inputs}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, before = kwargs or {}, len(self.steps)
        result = super().__torch_function__(func, types, args, kwargs)
        if len(self.steps) == before:
            return result
        if self.steps[-1][0] in REARRANGEMENTS:
            self.values[id(result)] = self.values[id(args[0])]
            return result
        plain = Tensor | torch.dtype | int | float | str | None  # No size of the input's.
        if not args or not all(isinstance(a, plain) for a in (*args, *kwargs.values())):
            self.refuse(_TOO_MUCH)
        name, value = self.steps[-1][0], self.values[id(args[0])]
        if name.endswith("_norm"):
            value = self._norm(name, inspect.signature(func).bind(*args, **kwargs))
        elif name not in CASTS:
            value = self._activated(value, name, args[1:], kwargs)
        if isinstance(value, _Norm):
            value = value._replace(narrowed=(value.narrowed | {result.dtype}) - {torch.float32})
        elif result.dtype not in (value.dtype, torch.float32):
            self.refuse("its forward rounds an input of the norm")
        self.values[id(result)] = value
        return result

    def _norm(self, name: str, bound: inspect.BoundArguments) -> _Norm:
        self.reduces = True
        bound.apply_defaults()
        given = bound.arguments
        operands: Any = tuple(self.values.get(id(given[n])) for n in ("input", "weight", "bias"))
        if given.get("running_mean") is not None or any(isinstance(t, _Norm) for t in operands):
            self.refuse(_TOO_MUCH)
        x, eps = given["input"], float(given["eps"])
        groups = given.get("num_groups", x.shape[1])
        spec = Call(cast(Tensor, None), eps=eps, centre=True, dim=1 - x.dim(), groups=groups)
        layout: Any = "input" if name == "group_norm" else "contiguous"
        return _Norm(
            Formula(spec, (x.shape[1],), None, layout, frozenset(), False), operands, frozenset()
        )

    def _activated(self, value: Any, name: str, args: tuple, kwargs: dict) -> _Norm:
        if not isinstance(value, _Norm) or value.formula.spec.out_activation != "none":
            self.refuse(_TOO_MUCH)
        spec = value.formula.spec._replace(
            out_activation="gelu_tanh" if kwargs.get("approximate") == "tanh" else name,
            step_dtype=next(iter(value.narrowed), None),
        )
        if name == "leaky_relu":
            slope = args[0] if args else kwargs.get("negative_slope", spec.negative_slope)
            spec = spec._replace(negative_slope=float(slope))
        return value._replace(formula=value.formula._replace(spec=spec))


def probe_groups(stand_in: StandIn) -> Findings | None:
    """None if `forward` calls no group norm."""
    subject, source = stand_in.subject, samples.Samples(stand_in.subject)
    found: dict[Kind, tuple[Formula, Roles]] = {}
    reasons: list[str] = []
    for channels, rank in itertools.product(_channel_counts(subject), _RANKS):
        if any(formula.shape != (channels,) for formula, _ in found.values()):
            break
        placement = samples.Placement(rank, 1 - rank, (channels,))
        x = source.input(placement, placement.batch_shape(), [1.0])
        try:
            wide = _follow(stand_in, x, source.parameters(torch.float32), all_modes(None))
            by_frame = wide.rearranges and _is_by_frame(stand_in, source, placement)
        except Refusal as refusal:
            reasons += [str(refusal)] * stand_in.reduces
            continue
        for autocast, dtype, parameter_dtype in itertools.product(
            (None, "cuda", "cpu"), KERNEL_DTYPES, KERNEL_DTYPES
        ):
            with suppress(Refusal):
                parameters = source.parameters(parameter_dtype)
                formula, roles, rearranges = _follow(
                    stand_in, x.to(dtype), parameters, all_modes(autocast)
                )
                weight, bias = (parameter_dtype if name else None for name in roles)
                if rearranges == wide.rearranges:
                    kind = Kind(rank, autocast, dtype, weight, bias, None)
                    found[kind] = formula._replace(by_frame=bool(by_frame)), roles
    if not found:
        return Findings({}, reason=reasons[0], reduces=True) if reasons else None
    first, roles = next(iter(found.values()))
    if not any(roles):  # Then only an attribute tells this module from one of another width.
        stand_in.reads |= {n: v for n, v in subject.attributes.items() if (v,) == first.shape}
    stand_in.check_roles(roles)
    formulas = {kind: formula for kind, (formula, own) in found.items() if own == roles}
    shapes = tuple(subject.shapes[name] if name else None for name in roles)
    return Findings(formulas, roles, shapes, all_hold(stand_in.guards()))


def _channel_counts(subject: Subject) -> list[int]:
    """The parameters' size, or else each attribute that may be one, the largest first."""
    if len(subject.shapes) > 2 or any(len(shape) != 1 for shape in subject.shapes.values()):
        return []
    sizes = [size for (size,) in subject.shapes.values()] or subject.attributes.values()
    return sorted({n for n in sizes if type(n) is int and 0 < n <= samples.MAX_WIDTH}, reverse=True)


def _follow(
    stand_in: StandIn, x: Tensor, parameters: dict[str, Tensor], settings: list[Modes]
) -> _Followed:
    x = x.detach().requires_grad_()
    output, chain = stand_in.call([x], parameters, x.shape[1:2], settings[0])
    norm = cast(Chain, chain).values[id(output)]
    names = {id(tensor): name for name, tensor in parameters.items()}
    if not isinstance(norm, _Norm) or norm.operands[0] is not x or norm.narrowed - {output.dtype}:
        raise Refusal(_TOO_MUCH)
    rearranges = chain.expression(output) if chain.uses(REARRANGEMENTS) else None
    formula = norm.formula._replace(
        spec=norm.formula.spec._replace(out_dtype=output.dtype, dim=1 - x.dim()),
        reorders=frozenset(["view"] if rearranges else []),
    )
    roles = Roles(*(names.get(id(tensor)) for tensor in norm.operands[1:]))
    result = _Followed(formula, roles, rearranges)
    for other in settings[1:] if stand_in.sees_ambient else ():
        if _follow(stand_in, x, parameters, [other]) != result:
            raise Refusal("its forward depends on the training, gradient or autocast mode")
    return result


def _is_by_frame(stand_in: StandIn, source: samples.Samples, placement: samples.Placement) -> bool:
    """Refuses a rearrangement that neither amounts to that nor to nothing."""
    sizes = [size for size in (2, 3, 5, 7, 11) if (size,) != placement.shape]
    x = source.input(placement, tuple(sizes[: placement.rank - 1]), [1.0, 3.0, 0.2, 7.0, 0.5])
    parameters, setting = source.parameters(torch.float32), Modes()
    formula, roles, _ = _follow(stand_in, x, parameters, [setting])
    output = stand_in.call([x], parameters, placement.shape, setting)[0]
    weight, bias = (parameters[name] if name else None for name in roles)
    if formula.shape == placement.shape and output.shape == x.shape and output.is_contiguous():
        for by_frame in [False, True][: placement.rank - 1]:
            ours = evaluate(
                reference.forward, formula._replace(by_frame=by_frame), x, weight, bias, None
            )
            if ours is not None and torch.allclose(ours, output, rtol=1e-4, atol=1e-4):
                return by_frame
    raise Refusal(_TOO_MUCH)
