"""Makes the small CPU tensors that the probe calls a module with.

Their shapes and values are chosen so that formulas which differ at all give different outputs.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .snapshot import Snapshot
from .trace import Refusal

MIN_WIDTH = 4  # Narrower rows cannot tell the formulas apart.
# This limit keeps a probe short, and keeps a large matrix from being taken for a norm's weight.
MAX_WIDTH = 2**18

# These are the sizes of the dimensions that are not normalised, by the number of those. Each shape
# has a row for every magnitude below, and no size of 1, which would hide a mistaken axis.
_BATCH_SHAPES = {1: (23,), 2: (3, 7), 3: (2, 3, 5), 4: (2, 2, 2, 3), 5: (2, 2, 2, 2, 2)}
# There is a row for each power of ten, because eps shows only in a row near its square root.
MAGNITUDES = [10.0**exponent for exponent in range(-12, 9)]
# A module that seems to take any width is called with these. They are primes, so that a module
# which splits its input in some fixed way fails on them.
ANY_WIDTHS = (37, 41)


class Placement(NamedTuple):
    """A guess at which dimensions of an input the module normalises."""

    rank: int
    dim: int  # This is the last normalised dimension, counted from the end.
    shape: tuple[int, ...]  # These are the normalised sizes. () stands for one of any width.

    def batch_shape(self) -> tuple[int, ...]:
        """Returns sizes for the other dimensions, none of which equals a normalised size.

        The trace tells sizes apart by value, and lets `forward` branch only on the normalised ones.
        """
        sizes = []
        for size in _BATCH_SHAPES[self.rank - (len(self.shape) or 1)]:
            while size in self.shape:
                size += 1
            sizes.append(size)
        return tuple(sizes)


def candidate_shapes(snapshot: Snapshot) -> list[tuple[int, ...]]:
    """Lists what the module's normalised sizes may be.

    If it has parameters, they are those parameters' sizes other than 1. Otherwise it may take any
    width, or the sizes may be in any attribute that is an int or a sequence of ints.
    """
    shapes = {tuple(size for size in shape if size != 1) for shape in snapshot.shapes.values()}
    if len(snapshot.shapes) > 2 or len(shapes) > 1:
        raise Refusal("its parameters are more than a weight and a bias of one shape")
    if shapes:
        shape = shapes.pop()
        if not _can_probe(shape):
            raise Refusal(
                f"its parameters have {math.prod(shape)} elements, "
                f"and the probe handles {MIN_WIDTH} to {MAX_WIDTH}"
            )
        return [shape]
    candidates: list[tuple[int, ...]] = [()]
    for value in snapshot.attributes.values():
        shape = tuple(value) if isinstance(value, tuple | list) else (value,)
        is_shape = all(type(size) is int for size in shape)
        if is_shape and _can_probe(shape) and shape not in candidates:
            candidates.append(shape)
    return candidates


def _can_probe(shape: tuple[int, ...]) -> bool:
    return min(shape, default=0) > 0 and MIN_WIDTH <= math.prod(shape) <= MAX_WIDTH


def placements(rank: int, shapes: Sequence[tuple[int, ...]]) -> Iterator[Placement]:
    """Places each shape at the end, and a single size also in every dimension after the first."""
    for shape in shapes:
        if rank > len(shape):
            yield Placement(rank, -1, shape)
        if len(shape) <= 1:
            yield from (Placement(rank, dim, shape) for dim in range(1 - rank, -1))


class Samples:
    """Draws random tensors from a private generator, so that the user's is not disturbed.

    The parameters are random too, because weights of one would hide the rounding order.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)
        self._parameters = {name: self._normal(shape) for name, shape in snapshot.shapes.items()}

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
        """Returns a contiguous float32 tensor whose rows take the magnitudes in turn.

        The rows' means are far from zero, so that LayerNorm and RMSNorm differ.
        """
        shape, count = placement.shape or (any_width,), math.prod(batch_shape)
        scales = [[magnitudes[row % len(magnitudes)]] for row in range(count)]
        rows = self._normal((count, math.prod(shape))) + 0.5
        rows *= torch.tensor(scales, dtype=torch.float32, device="cpu")
        return rows.view(batch_shape + shape).movedim(-1, placement.dim).contiguous()

    def second(self, role: str, x: Tensor) -> Tensor:
        """Returns a gate, or a residual whose rows are as small as x's, so that eps still shows."""
        return self._normal(x.shape) * (2 if role == "gate" else x)

    def _normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")


def as_rows(tensor: Tensor, placement: Placement) -> Tensor:
    """Reshapes an input or an output to [rows, normalised elements]."""
    return tensor.movedim(placement.dim, -1).flatten(-(len(placement.shape) or 1)).flatten(0, -2)


def transposed_in_memory(tensor: Tensor) -> Tensor:
    """Returns the same values, with the last two dimensions swapped in memory."""
    return tensor.mT.contiguous().mT


def reversed_in_memory(tensor: Tensor) -> Tensor:
    """Returns the same values, with the first dimension innermost and the last outermost."""
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)
