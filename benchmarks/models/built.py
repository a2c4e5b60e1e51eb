"""A model that is ready to run."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn


class Size(enum.Enum):
    FULL = enum.auto()
    SHALLOW = enum.auto()  # Few blocks of the full shapes: all the compiling, in little memory.
    TINY = enum.auto()


@dataclass
class Built:
    model: nn.Module
    blocks: Sequence[nn.Module]  # What is compiled. Blocks of one shape share their code.
    run: Callable[[], Tensor]  # The loss; the logits if the model is not in training mode.
