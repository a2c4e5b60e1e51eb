"""Evidence that our kernels ran, and not the PyTorch fallback."""

import contextlib

from fusednorm._build import extension as build
from tests.support import oracle
from tests.support.memory import pytorch_activity


@contextlib.contextmanager
def recorded_launches():
    """Yields a list which, after the block, names the kernels launched inside it."""
    extension = build.loaded
    assert extension is not None, "no extension is loaded: the test needs the `device` fixture"
    extension.take_launches()
    names = []
    try:
        yield names
    finally:
        names.extend(extension.take_launches())


@contextlib.contextmanager
def kernels_must_run():
    """Like `recorded_launches`, and fails if the block launches none of our kernels."""
    with recorded_launches() as names:
        yield names
    assert names, "no fusednorm kernel was launched: the call fell back to PyTorch"


def copies(call, upstream):
    """PyTorch's operators and our transposing kernels that forward and backward run."""
    call = call.requiring_grad()
    with kernels_must_run() as names, pytorch_activity(call.x.device.type) as activity:
        oracle.gradients(call(), upstream, call.tensors)
    return activity.work + [name for name in names if name.startswith("transpose")]
