"""The functions. In their formulas, `n(x)` is x normalised in float32:

LayerNorm: n(x) = (x - mean(x)) / sqrt(var(x) + eps)
RMSNorm:   n(x) = x / sqrt(mean(x * x) + eps)
"""

from .adaln import adaln_modulate, add_adaln_modulate
from .add import add_layer_norm, add_rms_norm
from .fp8 import layer_norm_fp8, rms_norm_fp8
from .gated import gated_layer_norm, gated_rms_norm
from .group import group_norm, instance_norm
from .l2 import l2_norm
from .plain import layer_norm, rms_norm
from .rope import layer_norm_rope, rms_norm_rope

__all__ = [
    "adaln_modulate",
    "add_adaln_modulate",
    "add_layer_norm",
    "add_rms_norm",
    "gated_layer_norm",
    "gated_rms_norm",
    "group_norm",
    "instance_norm",
    "l2_norm",
    "layer_norm",
    "layer_norm_fp8",
    "layer_norm_rope",
    "rms_norm",
    "rms_norm_fp8",
    "rms_norm_rope",
]
