"""Finds the compiled extension at first use: the prebuilt one if it fits, else a JIT build."""

import contextlib
import functools
import json
import os
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from . import jit, toolchain

# This is set once one extension is known to serve every device of its type, and the hot path reads
# nothing else. It stays None on a machine with GPUs of several architectures, where get() decides
# for each GPU.
loaded: ModuleType | None = None

# An extension's C++ autograd node calls this when it cannot run the kernels itself, as under double
# backward. _op/derivatives.py sets it, because this folder may not import that one.
backward_fallback: Callable | None = None

_lock = threading.RLock()
# This maps a GPU's index to its extension, or to the reason why it has none.
_by_gpu: dict[int, ModuleType | str] = {}
_warned = False


def get(device: torch.device) -> ModuleType | None:
    """Returns the extension that serves `device`, or None if plain PyTorch must do the work.

    A CUDA device without one warns once, or raises under FUSEDNORM_STRICT=1.
    """
    global _warned
    found = _extension_or_reason(device)
    if not isinstance(found, str):
        return found
    if device.type == "cuda" and not is_disabled():
        if strict():
            raise RuntimeError(
                f"fusednorm cannot run its kernels on {device}, and FUSEDNORM_STRICT=1 forbids "
                f"falling back to PyTorch: {found}"
            )
        if not _warned:
            _warned = True
            warnings.warn(
                f"fusednorm is using plain PyTorch on {device}: {found}",
                RuntimeWarning,
                stacklevel=2,
            )
    return None


def why_not(device: torch.device) -> str | None:
    """Says why the kernels cannot serve `device`, or returns None. It never warns or raises."""
    try:
        found = _extension_or_reason(device)
    except RuntimeError as error:  # This failure is not cached, so the next call tries again.
        return f"CUDA failed just now: {error}"
    return found if isinstance(found, str) else None


def is_available() -> bool:
    """Whether the kernels can run on this machine's current GPU.

    The first call loads them, and compiles them if no build fits this torch and GPU.
    """
    return loaded is not None or why_not(torch.device("cuda")) is None


def origin() -> str:
    """Says how the extension in use was loaded, and from which file."""
    in_use = (found for found in _by_gpu.values() if not isinstance(found, str))
    module = loaded or next(in_use, None)
    if module is None:
        return "not loaded"
    if module.__name__ == "fusednorm._C":
        kind = "prebuilt"
    elif module.__name__.startswith("fusednorm_jit"):
        kind = "JIT"
    else:
        kind = module.__name__
    return f"{kind} ({getattr(module, '__file__', 'no file')})"


def prebuilt_status() -> str:
    """Returns the path of the prebuilt extension that fits this torch, or why there is none."""
    prebuilt = _prebuilt()
    return prebuilt if isinstance(prebuilt, str) else str(prebuilt.__file__)


def strict() -> bool:
    """Whether a GPU without kernels is an error, instead of a reason to use plain PyTorch."""
    return toolchain.flag("FUSEDNORM_STRICT")


def install(module: ModuleType | None) -> None:
    """Lets a test choose the loaded extension. Passing None restores the state before any use."""
    global loaded, _warned
    with _lock:
        _by_gpu.clear()
        _warned = False
        if module is not None:
            module.set_backward_fallback(backward_fallback)
        loaded = None if is_disabled() else module


def is_disabled() -> bool:
    return toolchain.flag("FUSEDNORM_DISABLE")


def _extension_or_reason(device: torch.device) -> ModuleType | str:
    """Returns the device's extension, or why it has none. Each GPU is decided only once."""
    global loaded
    module, device_type = loaded, device.type
    if module is not None and module.device_type == device_type:
        return module
    if is_disabled():
        return "FUSEDNORM_DISABLE=1 is set"
    if device_type != "cuda":
        return f"the kernels run on CUDA tensors, not on {device_type}"
    if torch.version.cuda is None or not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no CUDA GPU"
    index = torch.cuda.current_device() if device.index is None else device.index
    with _lock:
        if index not in _by_gpu:
            found = _load_for_gpu(index)
            if not isinstance(found, str):
                found.set_backward_fallback(backward_fallback)
                if loaded is None and len(toolchain.visible_gpus()) == 1:
                    loaded = found
            _by_gpu[index] = found
        return _by_gpu[index]


def _load_for_gpu(index: int) -> ModuleType | str:
    """Tries the prebuilt extension and then a JIT build. A string says why both failed."""
    if index >= torch.cuda.device_count():
        return f"there is no GPU {index}"
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor < toolchain.OLDEST_ARCHITECTURE:
        return (
            f"the kernels need a GPU of sm_{toolchain.OLDEST_ARCHITECTURE} or newer, "
            f"and this one is sm_{major}{minor}"
        )
    prebuilt = _prebuilt()
    if isinstance(prebuilt, str):
        reason = prebuilt
    elif problem := prebuilt.probe(index):
        reason = f"the prebuilt extension does not run on this GPU ({problem})"
    else:
        return prebuilt
    compiled = _compiled(reason)
    problem = compiled if isinstance(compiled, str) else compiled.probe(index)
    return f"{reason}, and building one now did not work: {problem}" if problem else compiled


@functools.cache
def _prebuilt() -> ModuleType | str:
    """Returns the module fusednorm._C, or why there is none to use.

    Python started in a checkout imports the source folder, which hides the installed package. So
    all of sys.path is searched; the stamp shows whether a binary was built from these sources.
    """
    name = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    packages = [Path(__file__).parents[1], *(Path(entry, "fusednorm") for entry in sys.path)]
    problems = []
    for binary in (package.absolute() / name for package in packages):
        if not os.path.isfile(binary):
            continue
        try:
            # The stamp is checked before the import, because importing a binary for another torch
            # fails with "undefined symbol", or crashes.
            if problem := _mismatch(json.loads(toolchain.stamp_path(binary).read_text())):
                problems.append(f"the prebuilt extension was built {problem}")
            else:
                return jit.import_binary("fusednorm._C", binary)
        except (ImportError, OSError, ValueError) as error:
            problems.append(f"the prebuilt extension does not load ({error})")
    return problems[0] if problems else _why_none_is_installed(packages)


def _why_none_is_installed(packages: list[Path]) -> str:
    """Repeats what setup.py said, because installers hide the messages of a build that succeeds."""
    for package in packages:
        with contextlib.suppress(OSError):
            reason = toolchain.skipped_path(package).read_text(encoding="utf-8")
            return f"no prebuilt extension is installed (at installation, {reason})"
    return "no prebuilt extension is installed"


def _mismatch(built: dict[str, str]) -> str | None:
    """Completes the sentence "it was built ..." if a binary's stamp differs from this process's."""
    for key, value in toolchain.stamp().items():
        if built.get(key) != value:
            if key == "sources":
                return "from other sources"
            return f"for {key} {built.get(key)}, not {value}"
    return None


@functools.cache
def _compiled(reason: str) -> ModuleType | str:
    """Returns a JIT build for all visible GPUs, or the error that stopped it."""
    try:
        return jit.load(toolchain.visible_gpus(), reason)
    except Exception as error:  # Whatever stopped the build, PyTorch can still do the work.
        return str(error) or repr(error)
