"""The operands and options of the operation, declared once. csrc/core/call.h has the same table.

    x -> (residual + dropout(x) * branch_scale) -> (gate | pre_bias) -> normalise -> weight, bias
      -> (modulate | gate | activate | rotate | quantise)

The schemas, fakes, batching, sharding, saving and gradient slots all follow from `Call`. Exported
programs store the schemas, so fields are only ever added at its end.
"""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_GROUP = 128  # The columns of a span, which share an FP8 scale.
MAX_WIDTH = 2**30
MAX_WIDTH_WITHOUT_NORM = 2**25
MAX_ROWS = 2**31 - 1


class ArgumentError(ValueError, RuntimeError):
    """Also a RuntimeError, which is what code written for torch's norms catches."""


class Operand(NamedTuple):
    """Marks a field of `Call` as a tensor, which broadcasts against `x.movedim(dim, -1)`."""

    full_size: bool = False  # It has x's shape.
    kept: str | None = None  # The operand that backward keeps instead, and its gradient's shape.
    by_formula: bool = False  # The kernels give it no gradient; only the formula can.


class Call(NamedTuple):
    """One call of the operation. Its tensors are *operands*, and its other fields *options*."""

    x: Annotated[Tensor, Operand(full_size=True)]
    weight: Annotated[Tensor | None, Operand()] = None
    bias: Annotated[Tensor | None, Operand()] = None
    residual: Annotated[Tensor | None, Operand(full_size=True, kept="x")] = None
    # These three vary along adjacent leading dimensions only.
    branch_scale: Annotated[Tensor | None, Operand()] = None
    gate: Annotated[Tensor | None, Operand(full_size=True)] = None
    scale: Annotated[Tensor | None, Operand()] = None
    shift: Annotated[Tensor | None, Operand(kept="scale")] = None
    # These end in one entry for each rotated column, unless `pair_tables` is set.
    cos: Annotated[Tensor | None, Operand(by_formula=True)] = None
    sin: Annotated[Tensor | None, Operand(by_formula=True)] = None
    centre: bool = False  # LayerNorm if set, else RMSNorm
    eps: float = 0.0
    dim: int = -1  # The normalised dimension, always counted from the end.
    weight_offset: float = 0.0
    scale_offset: float = 0.0
    step_dtype: torch.dtype | None = None  # Stepwise rounding rounds to this. None rounds once.
    out_dtype: torch.dtype = torch.float32
    summed_dtype: torch.dtype | None = None
    activation: str = "silu"  # This is the gate's. The output's is `out_activation`.
    gate_first: bool = False
    interleaved: bool = False
    fp8_scale: Annotated[Tensor | None, Operand(by_formula=True)] = None  # one float32 element
    fp8_group: int = 0  # How many columns share a scale that the kernel finds; 0 for a whole row.
    out_activation: str = "none"
    negative_slope: float = 0.0
    pre_bias: Annotated[Tensor | None, Operand()] = None
    # If set, this is a GroupNorm. `dim` is then x's channels, and each statistic spans one of this
    # many groups of them, with all the later dimensions.
    groups: int = 0
    biased_dtype: torch.dtype | None = None  # x's, if x + pre_bias is rounded to it
    l2: bool = False  # Normalise as x / max(length, eps) * gain. The statistic is 1 / length.
    gain: float = 1.0
    seed: Annotated[Tensor | None, Operand(by_formula=True)] = None  # Dropout's, as one int64.
    dropout_p: float = 0.0
    branch_gain: float = 1.0  # It takes the place of a branch_scale that is a Python number.
    head_size: int = 0  # The rotation starts again after this many columns; 0 if it does not.
    # If set, the scales are column-major, with their count of rows padded to a multiple of this.
    fp8_column_multiple: int = 0
    fp8_power_of_two: bool = False
    exact_sum: bool = False  # For inference: normalise residual + x before that is rounded.
    pair_tables: bool = False  # cos and sin have one entry for each pair of rotated columns.
    # Integers that end in a size of 1. They pick rows of cos and sin, which are then matrices.
    positions: Annotated[Tensor | None, Operand(by_formula=True)] = None
    # If this is off, there are no statistics: the stages act on x, and a shift has its shape.
    normalises: bool = True


OPERANDS: dict[str, Operand] = {
    name: hint.__metadata__[0]
    for name, hint in Call.__annotations__.items()
    if hasattr(hint, "__metadata__")
}
KEPT = [name for name, operand in OPERANDS.items() if operand.kept is None]
# `uses_only` ignores these fields, because setting them adds no stage.
_COMMON = ("x", "centre", "eps", "weight_offset", "step_dtype", "out_dtype", "summed_dtype")


def operands(call: Call) -> dict[str, Tensor]:
    """Returns the operands that the call has, by name."""
    return {name: getattr(call, name) for name in OPERANDS if getattr(call, name) is not None}


def like(call: Call, name: str) -> Tensor:
    """The kept tensor whose shape an operand's gradient has."""
    if name == "shift" and not call.normalises:
        return call.x
    return getattr(call, OPERANDS[name].kept or name)


def replaced(call: Call, **changes: Any) -> Call:
    """Returns a copy with some fields changed, like `_replace`, which Dynamo cannot trace."""
    values: list[Any] = [changes.get(name, call[index]) for index, name in enumerate(Call._fields)]
    return Call(*values)


def mapped(call: Call, change: Any) -> Call:
    """Returns the call with `change` applied to each of its operands."""
    return replaced(call, **{name: change(tensor) for name, tensor in operands(call).items()})


def uses_only(call: Call, *names: str) -> bool:
    """Whether every field has its default, but for `names` and the common ones.

    Code that handles only some stages asks this, so that it cannot drop a stage that is added
    later.
    """
    for name, default in Call._field_defaults.items():
        value = getattr(call, name)
        is_used = value is not None if name in OPERANDS else value != default
        if is_used and name not in names and name not in _COMMON:
            return False
    return True


class Outputs(NamedTuple):
    out: Tensor
    stats: Any  # Per row: (mean, rstd), or (rstd,) without centring; or FP8 output's scales.
    summed: Any  # None without a residual.


class Backward(NamedTuple):
    """The arguments of the backward operator."""

    call: Call  # With the operands that are kept. Its x is the sum if there was a residual.
    grad_out: Any
    grad_summed: Tensor | None
    stats: Tensor
    branch: Tensor | None  # Forward's x, needed only for branch_scale's gradient.
    wanted: dict[str, torch.dtype]  # The gradients' dtypes, by operand.


_TYPES: dict[Any, str] = {Tensor: "Tensor", torch.dtype: "ScalarType"}
_TYPES |= {kind | None: f"{name}?" for kind, name in _TYPES.items()}
# The fields of the first schema that was released, which have no defaults there. Later fields need
# them, so that a program that was exported earlier still loads.
_FIRST = Call._fields[: Call._fields.index("interleaved") + 1]
_LATER = Call._fields[len(_FIRST) :]


def _declared(name: str) -> str:
    """Returns the field as an argument in an operator's schema."""
    hint = Call.__annotations__[name]
    default = f"={Call._field_defaults[name]!r}" if name in _LATER else ""
    return f"{_TYPES.get(getattr(hint, '__origin__', hint)) or hint.__name__} {name}{default}"


FORWARD_SCHEMA = [_declared(name) for name in Call._fields]
BACKWARD_SCHEMA = [
    *("Tensor grad_out", "Tensor? grad_summed", "Tensor saved", "Tensor stats"),
    *(*map(_declared, ("weight", "bias")), "Tensor? branch"),
    *(_declared(name) for name in _FIRST[4:] if name != "shift" and not name.endswith("_dtype")),
    *(f"ScalarType? grad_{name}" for name in _FIRST if name in OPERANDS),
]
for _name in _LATER:
    BACKWARD_SCHEMA += [_declared(_name), f"ScalarType? grad_{_name}=None"][
        : 1 + (_name in OPERANDS)
    ]
    if _name == "groups":  # From here on an activation may follow the shift, and then needs it.
        BACKWARD_SCHEMA.append("Tensor? shift=None")
_BACKWARD_NAMES = [argument.split()[1].partition("=")[0] for argument in BACKWARD_SCHEMA]


def backward_arguments(backward: Backward) -> list[Any]:
    """Flattens a `Backward` into the order of `BACKWARD_SCHEMA`."""
    values: dict[str, Any] = dict(zip(Call._fields, backward.call, strict=True))
    values |= dict(zip(Backward._fields, backward, strict=True)) | {"saved": backward.call.x}
    values |= {f"grad_{name}": backward.wanted.get(name) for name in OPERANDS}
    return [values[name] for name in _BACKWARD_NAMES]


def as_backward(*arguments: Any) -> Backward:
    """Undoes `backward_arguments`. The dispatcher may have left out trailing defaults."""
    values = dict(zip(_BACKWARD_NAMES, arguments, strict=False))
    call = Call(values["saved"], **{name: values[name] for name in Call._fields if name in values})
    wanted = {name: values[f"grad_{name}"] for name in OPERANDS if values.get(f"grad_{name}")}
    incoming = (values[name] for name in ("grad_out", "grad_summed", "stats", "branch"))
    return Backward(call, *incoming, wanted)  # type: ignore[call-arg, arg-type]
