"""What torch.compile needs from us, put off until it runs: importing Inductor takes seconds."""

import functools
import hashlib
import importlib
import sys
import warnings
from pathlib import Path

from .._build import toolchain
from .._torch import private


def prepare() -> None:
    # A cached graph holds our derivatives, shapes and rewrites, which an upgrade may change.
    private.key_compile_caches("fusednorm", _source_digest())
    _register_rewrites()


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{sys.modules['fusednorm'].__version__} {digest} {toolchain.stamp()['sources']}"


@functools.cache
def _register_rewrites() -> None:
    try:
        if private.without_dispatch_modes:
            with private.without_dispatch_modes():
                importlib.import_module(".inductor", __package__)
    except ImportError as error:
        message = f"fusednorm cannot fuse neighbouring adds under this torch's Inductor: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
