"""The `activation=` option of the plain, L2 and group norms, which is applied last."""

from typing import Any, Literal, get_args

from torch import Tensor

from .._op.reference import Stage, activated
from .._op.signature import Call
from . import _checks

Activation = Literal["silu", "relu", "leaky_relu", "gelu", "gelu_tanh"]


def activation_fields(caller: str, activation: Any, negative_slope: Any) -> dict[str, Any]:
    """Checks the two arguments, and returns the fields of `Call` that they set."""
    if activation is None:
        return {}
    _checks.choice(caller, "activation", activation, get_args(Activation))
    slope = _checks.number(caller, "negative_slope", negative_slope)
    return {"out_activation": activation, "negative_slope": slope}


class _Activate(Stage):
    position = 3

    def applies(self, call: Call) -> bool:
        return call.out_activation != "none"

    def after(self, call: Call, y: Tensor) -> Tensor:
        return activated(y, call.out_activation, call.negative_slope)
