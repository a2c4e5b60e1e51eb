"""LayerNorm and RMSNorm CUDA kernels, and their fusions, for PyTorch."""

from ._build.extension import is_available
from ._fuse import FuseReport, fuse
from ._op.library import decompositions
from ._patch import PatchReport, patch, unpatch
from .autograd import LayerNormFunction, RMSNormFunction
from .functional import (
    adaln_modulate,
    add_adaln_modulate,
    add_layer_norm,
    add_rms_norm,
    gated_layer_norm,
    gated_rms_norm,
    group_norm,
    instance_norm,
    l2_norm,
    layer_norm,
    layer_norm_fp8,
    layer_norm_rope,
    rms_norm,
    rms_norm_fp8,
    rms_norm_rope,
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
    "rms_norm",
    "rms_norm_fp8",
    "rms_norm_rope",
    "unpatch",
]
