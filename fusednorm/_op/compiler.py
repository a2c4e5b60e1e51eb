"""Prepares torch.compile for our operators, by keying its caches and registering inductor.py.

Both need Inductor, whose import takes seconds. So `prepare` runs only when the compiler traces one
of our calls, and not when the package is imported.
"""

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
    """Returns a string that changes with the package's version, its Python or its C++."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{sys.modules['fusednorm'].__version__} {digest} {toolchain.stamp()['sources']}"


@functools.cache
def _register_rewrites() -> None:
    try:
        # We are inside a fake implementation, and the import must not run under its fake mode.
        if private.without_dispatch_modes:
            with private.without_dispatch_modes():
                importlib.import_module(".inductor", __package__)
    except ImportError as error:
        message = f"fusednorm cannot fuse neighbouring adds under this torch's Inductor: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
