"""Evidence that our kernels ran, and not the PyTorch fallback."""

import contextlib

from fusednorm._build import extension as build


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
