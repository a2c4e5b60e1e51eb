"""LayerNorm and RMSNorm CUDA kernels, and their fusions, for PyTorch.

Every public function is a call of one operation, with some of its optional stages switched on. The
functions are in functional/. Each checks its arguments and describes its work as a `Call`, and _op/
then runs that on the kernels or in plain PyTorch. modules.py and autograd.py wrap the functions as
modules and autograd Functions, and compat/ wraps them in other libraries' interfaces.

Two entry points change an existing model. `patch` (_patch/) switches its norm modules to the
kernels, and `fuse` (_fuse/) also merges the operations around each norm into the same call.
`recompute` (_recompute/) trades the memory of our outputs for one more kernel in backward.

Beneath all of that, _build/ finds or compiles the C++ extension, and _torch/ holds what depends on
torch's private names.
"""

from ._build.extension import is_available
from ._fuse import FuseReport, fuse
from ._op.library import decompositions
from ._patch import PatchReport, patch, unpatch
from ._recompute import recompute
from .autograd import LayerNormFunction, RMSNormFunction
from .functional import (
    adaln_modulate,
    add_adaln_modulate,
    add_layer_norm,
    add_rms_norm,
    gated_activation,
    gated_layer_norm,
    gated_rms_norm,
    group_norm,
    instance_norm,
    l2_norm,
    layer_norm,
    layer_norm_fp8,
    layer_norm_rope,
    qk_norm_rope,
    rms_norm,
    rms_norm_fp8,
    rms_norm_rope,
    rope,
)
from .functional.diagnosis import TUNED_HIDDEN_SIZES, explain
from .modules import AdaLayerNorm, GatedRMSNorm, GroupNorm, LayerNorm, RMSNorm

__version__ = "0.1.0"

__all__ = [
    "TUNED_HIDDEN_SIZES",
    "AdaLayerNorm",
    "FuseReport",
    "GatedRMSNorm",
    "GroupNorm",
    "LayerNorm",
    "LayerNormFunction",
    "PatchReport",
    "RMSNorm",
    "RMSNormFunction",
    "adaln_modulate",
    "add_adaln_modulate",
    "add_layer_norm",
    "add_rms_norm",
    "decompositions",
    "explain",
    "fuse",
    "gated_activation",
    "gated_layer_norm",
    "gated_rms_norm",
    "group_norm",
    "instance_norm",
    "is_available",
    "l2_norm",
    "layer_norm",
    "layer_norm_fp8",
    "layer_norm_rope",
    "patch",
    "qk_norm_rope",
    "recompute",
    "rms_norm",
    "rms_norm_fp8",
    "rms_norm_rope",
    "rope",
    "unpatch",
]
