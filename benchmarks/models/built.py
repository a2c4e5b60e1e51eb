"""A model that is ready to run."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from examples.training import DEVICE, DTYPE


class Size(enum.Enum):
    FULL = enum.auto()
    TINY = enum.auto()  # For tests, which have no GPU.


@dataclass
class Built:
    model: nn.Module
    inputs: dict[str, Any]
    compiled_parts: Sequence[nn.Module]  # What torch.compile is given.
    uses_autocast: bool

    def step(self) -> Tensor:
        """Runs forward, and backward too if the model is in training mode."""
        autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=self.uses_autocast)
        with torch.set_grad_enabled(self.model.training), autocast:
            out = self.model(**self.inputs)
        out = out if isinstance(out, Tensor) else out[0]
        if self.model.training:
            self.model.zero_grad()
            out.backward(out.detach().roll(1, -1))
        return out.detach()


def ready(
    model: nn.Module, inputs: dict, *, trains: bool, autocast: bool = False, parts: Any = None
) -> Built:
    """Under autocast the weights stay in fp32. Buffers always do, as in a loaded model."""
    for parameter in model.train(trains).parameters():
        parameter.data = parameter.data.to(torch.float32 if autocast else DTYPE)
    return Built(model, inputs, [model] if parts is None else parts, autocast)


def random(*shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
    return torch.randn(shape, dtype=dtype)
