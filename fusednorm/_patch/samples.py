"""The small CPU tensors that a probe calls a module with."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .subject import Subject
from .trace import Refusal

MIN_WIDTH = 4  # Narrower rows cannot tell the formulas apart.
MAX_WIDTH = 2**18  # Keeps a probe short, and a large matrix from being taken for a norm's weight.

# The sizes of the dimensions that are not normalised, by their count. Each gives every magnitude
# a row, and none is 1, which would hide a mistaken axis.
_BATCH_SHAPES = {1: (23,), 2: (3, 7), 3: (2, 3, 5), 4: (2, 2, 2, 3), 5: (2, 2, 2, 2, 2)}
# One row to a decade: eps shows only in a row near its square root.
MAGNITUDES = [10.0**exponent for exponent in range(-12, 9)]
# Primes, so that a module that splits its input in a fixed way fails on them.
ANY_WIDTHS = (37, 41)


class Placement(NamedTuple):
    """A guess at where the normalised sizes lie in an input."""

    rank: int
    dim: int
    shape: tuple[int, ...]  # As `Formula.shape`.

    def batch_shape(self) -> tuple[int, ...]:
        """Avoids the normalised sizes, which are the only ones `forward` may compare."""
        sizes = _BATCH_SHAPES[self.rank - (len(self.shape) or 1)]
        return tuple(_unlike(size, self.shape) for size in sizes)


def _unlike(size: int, taken: Sequence[int]) -> int:
    return _unlike(size + 1, taken) if size in taken else size


def candidate_shapes(subject: Subject) -> list[tuple[int, ...]]:
    """What the module's normalised sizes may be: its parameters', else any, else an attribute's."""
    shapes = {tuple(size for size in shape if size != 1) for shape in subject.shapes.values()}
    if len(subject.shapes) > 2 or len(shapes) > 1:
        raise Refusal("its parameters are more than a weight and a bias of one shape")
    for shape in shapes:
        if not _is_probed(shape):
            raise Refusal(
                f"its parameters have {math.prod(shape)} elements, "
                f"and the probe handles {MIN_WIDTH} to {MAX_WIDTH}"
            )
        return [shape]
    values = [v if isinstance(v, tuple | list) else (v,) for v in subject.attributes.values()]
    sizes = [tuple(value) for value in values if all(type(size) is int for size in value)]
    return [(), *dict.fromkeys(filter(_is_probed, sizes))]


def _is_probed(shape: tuple[int, ...]) -> bool:
    return min(shape, default=0) > 0 and MIN_WIDTH <= math.prod(shape) <= MAX_WIDTH


def placements(rank: int, shapes: Sequence[tuple[int, ...]]) -> Iterator[Placement]:
    for shape in shapes:
        if rank > len(shape):
            yield Placement(rank, -1, shape)
        if len(shape) <= 1:
            yield from (Placement(rank, dim, shape) for dim in range(1 - rank, -1))


class Samples:
    """Random tensors from a private generator. Weights of one would hide the rounding order."""

    def __init__(self, subject: Subject) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)
        self._parameters = {name: self._normal(shape) for name, shape in subject.shapes.items()}

    def parameters(self, dtype: torch.dtype | None) -> dict[str, Tensor]:
        return {
            name: parameter.to(dtype, copy=True).requires_grad_()
            for name, parameter in self._parameters.items()
        }

    def input(
        self,
        placement: Placement,
        batch_shape: tuple[int, ...],
        magnitudes: Sequence[float],
        any_width: int = ANY_WIDTHS[0],
    ) -> Tensor:
        """A contiguous fp32 tensor whose rows take the magnitudes in turn, with non-zero means."""
        shape, count = placement.shape or (any_width,), math.prod(batch_shape)
        scales = [[magnitudes[row % len(magnitudes)]] for row in range(count)]
        rows = self._normal((count, math.prod(shape))) + 0.5
        rows *= torch.tensor(scales, dtype=torch.float32, device="cpu")
        return rows.view(batch_shape + shape).movedim(-1, placement.dim).contiguous()

    def second(self, role: str, x: Tensor) -> Tensor:
        """A residual is as small as x, so that eps still shows."""
        return self._normal(x.shape) * (2 if role == "gate" else x)

    def _normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")


def as_rows(tensor: Tensor, placement: Placement) -> Tensor:
    """[rows, normalised elements]."""
    return tensor.movedim(placement.dim, -1).flatten(-(len(placement.shape) or 1)).flatten(0, -2)


def reversed_in_memory(tensor: Tensor) -> Tensor:
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)
