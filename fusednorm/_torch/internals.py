"""The private parts of torch that `fuse` stands on. Importing this fails if a release lacks one."""

import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import (  # type: ignore[attr-defined]
    DisableTorchFunction,
    TensorBase,
    _autograd,
    _len_torch_dispatch_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
    _storage_address,
    _storage_Use_Count,
    _swap_tensor_impl,
)
from torch._C._dynamo.eval_frame import (  # type: ignore[attr-defined]
    _FrameAction,
    _FrameExecStrategy,
    get_eval_frame_callback,
    set_code_exec_strategy,
)
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

__all__ = ["FakeTensorMode", "TensorBase"]

pop_function_mode, push_function_mode = _pop_torch_function_stack, _push_on_torch_function_stack
without_function_modes = DisableTorchFunction
count_dispatch_modes, without_dispatch_modes = _len_torch_dispatch_stack, _disable_current_modes
push_saved_tensor_hooks = _autograd._push_saved_tensors_default_hooks  # type: ignore[attr-defined]
pop_saved_tensor_hooks = _autograd._pop_saved_tensors_default_hooks  # type: ignore[attr-defined]
without_transforms = temporarily_clear_interpreter_stack
storage_of = _storage_address  # A number that is equal for tensors that share their memory.
swap_contents = _swap_tensor_impl
use_count = TensorBase._use_count  # type: ignore[attr-defined]
make_subclass = Tensor._make_subclass
compiler_callback = get_eval_frame_callback  # None, unless torch.compile is running the caller.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # Only CUDA builds have it.
CALL_IMPL = torch.nn.Module._call_impl.__code__  # The frame whose `self` is the module that runs.


def never_compile(function: Any, nor_its_callees: bool = False) -> None:
    """Dynamo will not start a graph at this function."""
    for_callees = _FrameAction.SKIP if nor_its_callees else _FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, for_callees))


def has_only_checkpoint_modes() -> bool:
    """Whether every dispatch mode is one of selective checkpointing's."""
    names = {type(mode).__name__ for mode in _get_current_dispatch_mode_stack()}
    return names <= {"_CachingTorchDispatchMode", "_CachedTorchDispatchMode"}


def counts_as_channels_last(tensor: Tensor) -> bool:
    """To torch's own operators, which look at the strides of dimensions of size 1 too."""
    return has_channels_last_strides(tensor.shape, tensor.stride())


def has_channels_last_strides(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    if len(sizes) not in (4, 5) or not strides[1]:
        return False
    span = 0  # Of the dimensions so far. Each must lie outside the ones before it.
    for dim in (1, *range(len(sizes) - 1, 1, -1)):
        if strides[dim] < span:
            return False
        span = strides[dim] * sizes[dim]
    return strides[0] >= span != strides[1]


def _holders(tensor: Tensor) -> tuple:
    """How many references there are to the tensor's C++ object, its memory and its base."""
    base = tensor._base
    of_base = None if base is None else (use_count(base), sys.getrefcount(base))
    # Once a storage has had a Python object, that counts as a holder. So each is given one here.
    storage = tensor.untyped_storage()
    of_storage = _storage_Use_Count(storage._cdata), sys.getrefcount(storage)
    return use_count(tensor), of_storage, of_base


def owns_memory(tensor: Tensor) -> bool:
    return not torch._C._has_storage(tensor) or tensor.untyped_storage().resizable()


def is_unshared(tensor: Tensor) -> bool:
    """Whether no other tensor, and no autograd node, can see this tensor's memory."""
    return _holders(tensor) in _UNSHARED


with without_function_modes(), without_dispatch_modes(), torch.inference_mode(False):
    # Releases count differently, so the counts are taken from a fresh tensor and a fresh view.
    _UNSHARED = _holders(torch.empty(1, device="cpu")), _holders(torch.empty(1, device="cpu")[:])


@contextmanager
def without_logging() -> Iterator[None]:
    """Drops what torch logs from this thread, such as the traceback of an error that we catch."""
    thread, names = threading.get_ident(), list(logging.root.manager.loggerDict)
    loggers = [logging.getLogger(name) for name in names if name.startswith(_NOISY_LOGGERS)]

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    for logger in loggers:
        logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_from_elsewhere)


_NOISY_LOGGERS = ("torch._subclasses.fake_tensor", "torch._dynamo.convert_frame")


# Dynamo is given no Python of the user's, so what it would do for such code can only be in the way.
DYNAMO_SETTINGS = {
    "optimize_ddp": False,
    "compiled_autograd": False,
    "suppress_errors": False,
    "specialize_float": True,
}


def compiles_freely() -> bool:
    """Whether no `torch.compiler.set_stance` is in force, so that a failure would come again."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    return getattr(getattr(eval_frame, "_stance", None), "stance", "default") == "default"


def is_in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return torch.compiler.is_dynamo_compiling() or bool(
        module and module.in_compiled_autograd_region
    )
