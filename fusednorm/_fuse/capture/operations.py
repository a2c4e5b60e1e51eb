"""What the tape knows about each torch function, from its name alone."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Kind(enum.Enum):
    """How an operation's result relates to its inputs."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and the tape asks often.

    QUERY = enum.auto()  # It reads a shape, a dtype or a device.
    NORM = enum.auto()
    POINTWISE = enum.auto()
    COPY = enum.auto()  # The same values, perhaps in another dtype or layout.
    RESHAPE = enum.auto()
    PERMUTE = enum.auto()
    MOVE = enum.auto()  # It cuts, joins or reorders along some dimensions.
    REDUCE = enum.auto()
    CONVOLUTION = enum.auto()
    COMPILABLE = enum.auto()  # No rewrite of ours takes it, but Inductor gains from seeing it.
    PRODUCT = enum.auto()  # Likewise, for a matrix product.
    OTHER = enum.auto()  # It always runs at once.


_NAMES = {
    Kind.QUERY: "shape size ndim dim ndimension numel nelement len dtype device layout is_cuda "
    "is_cpu is_meta is_nested is_sparse is_floating_point is_complex is_contiguous element_size "
    "get_device requires_grad",
    Kind.NORM: "layer_norm rms_norm group_norm instance_norm",
    Kind.POINTWISE: "add sub rsub mul div rdiv neg addcmul pow square sqrt rsqrt reciprocal silu "
    "sigmoid relu leaky_relu gelu complex real imag copy empty_like zeros_like",
    Kind.COPY: "to type type_as float half bfloat16 double contiguous clone dropout",
    Kind.RESHAPE: "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze",
    Kind.PERMUTE: "permute transpose swapaxes swapdims movedim moveaxis t T mT",
    Kind.MOVE: "getitem setitem select narrow chunk split unbind cat stack flip roll pad "
    "view_as_complex view_as_real",
    Kind.REDUCE: "mean sum var var_mean",
    Kind.CONVOLUTION: "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    Kind.COMPILABLE: "tanh exp log sin cos erf abs clamp where masked_fill maximum minimum lerp "
    "softmax log_softmax softplus mish hardswish hardsigmoid elu glu amax normalize expand "
    "expand_as repeat repeat_interleave interpolate pixel_shuffle pixel_unshuffle",
    Kind.PRODUCT: "linear matmul mm bmm addmm baddbmm einsum",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
FOR_INDUCTOR = {Kind.COMPILABLE, Kind.PRODUCT}
GATE_ACTIVATIONS = {"silu", "sigmoid", "gelu", "relu"}
_VIEWS = {Kind.RESHAPE, Kind.PERMUTE, Kind.MOVE}
_NEVER_FIRST = {"dropout", "expand", "expand_as", "real", "imag"}
_TAKE_EXAMPLES = {"to", "type_as", "view_as", "reshape_as"}
_SYNONYMS = {
    "radd": "add", "subtract": "sub", "rmul": "mul", "multiply": "mul", "truediv": "div",
    "true_divide": "div", "divide": "div", "rtruediv": "rdiv", "negative": "neg", "concat": "cat",
    "concatenate": "cat",
}  # fmt: skip
_AUGMENTED = [
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
# These hand out a tensor's memory, which anything may then write.
_POINTERS = [
    "data_ptr",
    "untyped_storage",
    "storage",
    "numpy",
    "array",
    "dlpack",
    "cuda_array_interface",
]
# Functions with these in their names write to an argument, although their names do not say so.
_QUIET_WRITERS = ("batch_norm", "instance_norm", "embedding", "moving_avg", "rrelu")
# These depend on which tensor they are given, and not only on its values.
_BY_IDENTITY = {"retain_grad", "register_hook", "record_stream", "reduce_ex", "deepcopy", "detach"}
_DATA_DEPENDENT = {"item", "tolist", "nonzero", "argwhere", "masked_select", "unique"}


class Operation(NamedTuple):
    name: str  # Without the marks of an operator or an in-place variant: `__iadd__` is "add".
    kind: Kind
    is_in_place: bool = False  # It writes to its first argument.
    may_write_any: bool = False  # It may write to any of its arguments.
    needs_identity: bool = False
    reads_values: bool = False  # Later shapes may depend on the values that it reads.
    runs_backward: bool = False
    is_special: bool = False  # Whether any of the above holds.
    takes_example: bool = False  # A second tensor may only lend it a dtype or a shape.

    def starts_bundle(self, compiles: bool) -> bool:
        """Whether the operation may be put off even if it joins no bundle.

        A view of an ordinary tensor is not, unless it may begin a rotation (`Form.cuts_heads`).
        """
        if self.kind in _VIEWS:
            return compiles and self.name in ("cat", "stack", "pad")
        return self.name not in _NEVER_FIRST


NORM = Operation("norm", Kind.NORM)
SHARED_CAST = Operation("shared_cast", Kind.OTHER)  # See narrowing.py.


@functools.lru_cache(maxsize=4096)
def describe(func: Any) -> Operation:
    operation = _describe(func)
    return operation._replace(
        is_special=any(operation[2:]), takes_example=operation.name in _TAKE_EXAMPLES
    )


def _describe(func: Any) -> Operation:
    if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        overloads = (getattr(func, name) for name in getattr(func, "overloads", tuple)())
        schemas = [each._schema for each in [*overloads] or [func]]
        return Operation(str(func), Kind.OTHER, may_write_any=any(s.is_mutable for s in schemas))
    spelt, is_attribute = getattr(func, "__name__", ""), False
    if spelt in ("__get__", "__set__", "__delete__"):
        owner = getattr(func.__self__, "fget", func.__self__)
        if spelt != "__get__":
            return Operation(f"set {owner.__name__}", Kind.OTHER, True, needs_identity=True)
        spelt, is_attribute = owner.__name__, True
    elif not _is_torchs(func):
        return Operation(spelt, Kind.OTHER, may_write_any=True, needs_identity=True)

    name = spelt.strip("_")
    is_augmented = spelt.startswith("__i") and name[1:] in _AUGMENTED
    has_mark = spelt.endswith("_") and not spelt.endswith("__")
    is_in_place = is_augmented or has_mark or name == "setitem"
    name = name[1:] if is_augmented else name
    name = _SYNONYMS.get(name, name)
    kind = _KINDS.get(name, Kind.OTHER)
    if is_in_place and kind is not Kind.POINTWISE and name != "setitem":
        kind = Kind.OTHER  # Such as `transpose_` and `requires_grad_`.
    return Operation(
        name,
        kind,
        is_in_place,
        may_write_any=name in _POINTERS or any(part in name for part in _QUIET_WRITERS),
        needs_identity=name in _BY_IDENTITY or (is_attribute and kind is Kind.OTHER),
        reads_values=name in _DATA_DEPENDENT,
        runs_backward=name in ("backward", "grad") and not is_attribute,
    )


def _is_torchs(func: Any) -> bool:
    """Whether its name follows torch's conventions. A collective's does not say what it writes."""
    home = getattr(getattr(func, "__objclass__", func), "__module__", None) or ""
    is_opaque = home.startswith("torch.distributed") or isinstance(func, torch._ops.OperatorBase)
    return home.partition(".")[0] == "torch" and not is_opaque


def without_example(name: str, func: Callable, args: tuple) -> tuple[Callable, tuple]:
    """Rewrites a call such as `x.type_as(y)` to take y's dtype or shape, and not y itself."""
    x, example = args
    if x.device != example.device:
        return func, args
    if name in ("to", "type_as"):
        return Tensor.to, (x, example.dtype)
    return (Tensor.view if name == "view_as" else Tensor.reshape), (x, example.shape)
