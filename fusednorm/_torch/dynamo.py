"""What `fuse` needs of Dynamo and its graphs beyond their public names. A slow import."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.checkpoint import checkpoint, noop_context_fn

__all__ = ["FakeTensor", "tree_leaves"]

without_compiling = torch._dynamo.run
_settings_lock = threading.RLock()  # Else one thread would restore what another had set.


@contextmanager
def guarding_everything() -> Iterator[None]:
    with _settings_lock, torch._dynamo.config.patch(skip_fsdp_guards=False, suppress_errors=False):
        yield


def inductor(module: GraphModule, inputs: list, keeps_layouts: bool) -> Any:
    """Inductor's own choice of layouts would undo the graph's in 3-D convolutions."""
    settings = {"layout_optimization": False} if keeps_layouts else None
    backend: Any = torch._dynamo.lookup_backend("inductor")
    return backend(module, inputs, config_patches=settings)


def may_compile(function: Callable) -> bool:
    return (
        len(_debug_get_cache_entry_list(function.__code__)) < torch._dynamo.config.recompile_limit
    )


def value(node: Any) -> Any:
    """A node's fake result, whose sizes may be symbolic. Anything else is its own value."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def hints(sizes: Any) -> list[int]:
    """The sizes, or other numbers, of the call that is being captured."""
    return [n if isinstance(n, int) else n.node.pytype(n.node.hint) for n in sizes]


def varying(tensor: Tensor) -> tuple:
    """Those of its sizes that a later call may change."""
    shape: Any = tensor.shape
    sizes = (size.node.expr for size in shape if isinstance(size, torch.SymInt))
    return tuple(size for size in sizes if not size.is_number)


def always_equal(a: Any, b: Any) -> bool:
    """Sizes or shapes."""
    is_comparable = not isinstance(a, tuple) or len(a) == len(b)
    return is_comparable and statically_known_true(sym_eq(a, b))


def counts_as_channels_last(tensor: Tensor) -> bool:
    """To torch's own operators, which look at the strides of dimensions of size 1 too."""
    return suggest_memory_format(tensor) != torch.contiguous_format


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def computed(size: Any, before: Node) -> Any:
    """A size as a number, or as arithmetic on the graph's inputs."""
    if isinstance(size, int):
        return size
    if size.node.expr.is_number:
        return int(size.node.expr)
    graph, tracer = before.graph, torch.fx.proxy.GraphAppendingTracer(before.graph)
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    symbols = {
        value(node).node.expr: Proxy(node, tracer)
        for node in inputs
        if isinstance(value(node), torch.SymInt)
    }
    with graph.inserting_before(before):
        node = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr).node
    node.meta.setdefault("example_value", size)
    return node


def restore_subgraphs(module: GraphModule) -> None:
    """Without a compiler, operators on subgraphs do not do what the code behind them did.

    A checkpoint saves everything or draws new masks, an autograd.Function loses its second
    derivative, and flex attention holds all its scores.
    """
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            meta: Any = module.get_submodule(node.args[0].target).meta
            context = meta.get("_checkpoint_context_fn", noop_context_fn)
            node.target, node.kwargs = _checkpoint_with(context), {}
        elif isinstance(node.target, torch._ops.HigherOrderOperator):
            raise NotImplementedError(f"it needs `{node.target.name()}`")


def _checkpoint_with(context: Callable) -> Callable:
    def checkpointed(*args: Any) -> Any:
        return checkpoint(*args, use_reentrant=False, context_fn=context)

    return checkpointed


class Recorder(TorchDispatchMode):
    """Notes the ATen calls of code that runs on fake tensors, and the memory that they write."""

    def __init__(self) -> None:
        super().__init__()
        self.fakes = FakeTensorMode()
        self.calls: list[tuple[str, tuple, dict]] = []
        self.written: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, op._schema
        given = (
            dict(zip([argument.name for argument in schema.arguments], args, strict=False)) | kwargs
        )
        for argument in schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                tensors = tree_leaves(given.get(argument.name))
                self.written |= {memory_of(t) for t in tensors if isinstance(t, Tensor)}
        if op.namespace != "prim":  # Queries, such as for the device.
            name = op.overloadpacket.__name__
            self.calls.append(
                (name if torch.Tag.inplace_view in op.tags else name.strip("_"), args, kwargs)
            )
        return op(*args, **kwargs)


@contextmanager
def without_logging() -> Iterator[None]:
    """An operation that fails on fake tensors logs its traceback, even if the error is caught."""
    logger, thread = logging.getLogger(FakeTensor.__module__), threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)


def has_hooks(module: Any, harmless: Callable) -> Any:
    return (
        module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or (module._forward_pre_hooks and [*module._forward_pre_hooks.values()] != [harmless])
    )


has_global_hooks = torch.nn.modules.module._has_any_global_hook
