"""Compiles the shipped sources at first use, once for all processes that share a cache."""

import contextlib
import hashlib
import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from . import toolchain

_SCRATCH_PREFIX = "unfinished-"


def load(targets: Sequence[int], reason: str) -> ModuleType:
    """Returns the extension for GPUs of these compute capabilities (90 for sm_90).

    If the cache has none, this builds it, and prints `reason` to tell the user why.
    """
    folder = _cache_folder(targets)
    if module := _cached(folder):
        return module
    if obstacle := toolchain.obstacle():
        raise RuntimeError(obstacle)
    folder.mkdir(parents=True, exist_ok=True)
    with _build_lock(folder):
        return _cached(folder) or _build(folder, targets, reason)


def import_binary(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cache_folder(targets: Sequence[int]) -> Path:
    """The folder's name covers all that the binary depends on, so a cached one is never stale."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache_home / "torch_extensions")
    stamp = toolchain.stamp()
    key = hashlib.sha256(repr((stamp, targets, sysconfig.get_config_var("SOABI"))).encode())
    return root.absolute() / "fusednorm" / f"torch-{stamp['torch']}-{key.hexdigest()[:16]}"


def _cached(folder: Path) -> ModuleType | None:
    binary = next(folder.glob("*.so"), None)
    if binary is None:
        return None
    try:
        return import_binary(binary.stem, binary)
    except ImportError as error:
        raise RuntimeError(f"{error}; delete {folder} to build it again") from error


@contextlib.contextmanager
def _build_lock(folder: Path) -> Iterator[None]:
    """Lets one process at a time build in `folder`, and clears what killed builds left there.

    The lock is the operating system's, which is released when its holder dies. Torch's own lock
    file would outlive a killed build.
    """
    import fcntl  # Windows lacks this module, and the package must still import there.

    with open(folder / "build.lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say(f"waiting for another process that is compiling the CUDA kernels in {folder}")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            # The file system has no locks, so each process builds its own copy, slowly but safely.
            yield
            return
        for leftover in folder.glob(f"{_SCRATCH_PREFIX}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        yield


def _build(folder: Path, targets: Sequence[int], reason: str) -> ModuleType:
    """Builds in a private folder, so neither a killed build nor its orphans can spoil another."""
    gencode = toolchain.gencode_flags(targets)
    architectures = toolchain.architectures_in(gencode)
    if not gencode:
        raise RuntimeError(
            f"nvcc {toolchain.nvcc_version()} cannot compile for {_names(targets)}; "
            "install an older CUDA toolkit and a torch built with it"
        )
    _say(
        f"compiling the CUDA kernels for {_names(architectures)}, because {reason}. "
        f"This can take a few minutes, once; the result is kept in {folder}"
    )
    scratch = tempfile.TemporaryDirectory(
        prefix=_SCRATCH_PREFIX, dir=folder, ignore_cleanup_errors=True
    )
    with scratch, toolchain.torch_builder(architectures) as builder:
        try:
            module: ModuleType = builder.load(
                name="fusednorm_jit",
                sources=[str(path) for path in toolchain.sources()],
                extra_cflags=list(toolchain.CXX_FLAGS),
                extra_cuda_cflags=[*toolchain.NVCC_FLAGS, *gencode],
                extra_include_paths=toolchain.include_dirs(),
                build_directory=scratch.name,
            )
        except RuntimeError as error:
            log = folder / "build.log"
            log.write_text(str(error))
            first_error = toolchain.first_error(str(error))
            summary = f" ({first_error})" if first_error else ""
            raise RuntimeError(f"the compiler failed{summary}; its output is in {log}") from error
        # The rename is atomic, so another process finds either a whole binary or none.
        built = Path(str(module.__file__))
        module.__file__ = str(built.replace(folder / built.name))
    return module


def _names(architectures: Sequence[int]) -> str:
    return ", ".join(f"sm_{arch}" for arch in architectures)


def _say(message: str) -> None:
    print(f"fusednorm: {message}", file=sys.stderr, flush=True)
