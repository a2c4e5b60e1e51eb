"""The public functions. In their formulas, `n(x)` is x normalised in float32:

    LayerNorm: n(x) = (x - mean(x)) / sqrt(var(x) + eps)
    RMSNorm:   n(x) = x / sqrt(mean(x * x) + eps)

Every function takes the same three steps. It checks its arguments, describes its work as a `Call`,
and gives that to `route.run`. The kernels normalise one dimension and broadcast every operand in
one way, so a function also takes whatever views turn its arguments into that form. That Python
runs only for the first call of each kind, and _op/replay.py repeats it for the later ones.

Each feature has one file: plain.py, add.py, adaln.py, gated.py, rotary.py, fp8.py, l2.py and
group.py. It holds the feature's functions, their own checks, and its `Stage`, which is its step of
the formula in plain PyTorch. diagnosis.py has `explain`.

The files with an underscore are shared. _checks.py and _common.py check arguments and build the
`Call`. _activation.py, _dropout.py and _modulation.py handle options that several functions have.
_tracers.py makes each function one node for torch.fx and TorchScript, and has it replayed.

Throughout, `caller` is the name of the public function, for error messages.
"""

from .adaln import adaln_modulate, add_adaln_modulate
from .add import add_layer_norm, add_rms_norm
from .fp8 import layer_norm_fp8, rms_norm_fp8
from .gated import gated_activation, gated_layer_norm, gated_rms_norm
from .group import group_norm, instance_norm
from .l2 import l2_norm
from .plain import layer_norm, rms_norm
from .rotary import layer_norm_rope, qk_norm_rope, rms_norm_rope, rope

__all__ = [
    "adaln_modulate",
    "add_adaln_modulate",
    "add_layer_norm",
    "add_rms_norm",
    "gated_activation",
    "gated_layer_norm",
    "gated_rms_norm",
    "group_norm",
    "instance_norm",
    "l2_norm",
    "layer_norm",
    "layer_norm_fp8",
    "layer_norm_rope",
    "qk_norm_rope",
    "rms_norm",
    "rms_norm_fp8",
    "rms_norm_rope",
    "rope",
]
