"""Finds the compiled extension at first use: the prebuilt one if it fits, else a JIT build."""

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

# The extension, once it is known to serve every device of its type. The hot path reads only this.
# It stays None on a machine with GPUs of several architectures, where get() decides for each.
loaded: ModuleType | None = None

# What each extension's autograd node calls when it cannot run the kernels itself.
backward_fallback: Callable | None = None

_lock = threading.RLock()
_verdicts: dict[int, ModuleType | str] = {}  # GPU index -> its extension, or why it has none
_warned = False


def get(device: torch.device) -> ModuleType | None:
    """The extension that serves `device`, or None if PyTorch must.

    A CUDA device without one warns once, or raises under FUSEDNORM_STRICT=1.
    """
    global _warned
    verdict = _verdict(device)
    if not isinstance(verdict, str):
        return verdict
    if device.type == "cuda" and not is_disabled():
        if strict():
            raise RuntimeError(
                f"fusednorm cannot run its kernels on {device}, and FUSEDNORM_STRICT=1 forbids "
                f"falling back to PyTorch: {verdict}"
            )
        if not _warned:
            _warned = True
            warnings.warn(
                f"fusednorm is using plain PyTorch on {device}: {verdict}",
                RuntimeWarning,
                stacklevel=2,
            )
    return None


def why_not(device: torch.device) -> str | None:
    """Why the kernels cannot serve `device`; None if they can. Never warns or raises."""
    try:
        verdict = _verdict(device)
    except RuntimeError as error:  # It is not remembered, so the next call tries again.
        return f"CUDA failed just now: {error}"
    return verdict if isinstance(verdict, str) else None


def is_available() -> bool:
    """Whether the kernels can run on this machine's current GPU.

    The first call loads them, and compiles them if no build fits this torch and GPU.
    """
    return loaded is not None or why_not(torch.device("cuda")) is None


def origin() -> str:
    """How the extension in use was loaded, and from which file."""
    in_use = (verdict for verdict in _verdicts.values() if not isinstance(verdict, str))
    module = loaded or next(in_use, None)
    if module is None:
        return "not loaded"
    if module.__name__ == "fusednorm._C":
        kind = "prebuilt"
    else:
        kind = "JIT" if module.__name__.startswith("fusednorm_jit") else module.__name__
    return f"{kind} ({getattr(module, '__file__', 'no file')})"


def prebuilt_status() -> str:
    """The path of the prebuilt extension that fits this torch, or why there is none."""
    prebuilt = _prebuilt()
    return prebuilt if isinstance(prebuilt, str) else str(prebuilt.__file__)


def strict() -> bool:
    return toolchain.flag("FUSEDNORM_STRICT")


def install(module: ModuleType | None) -> None:
    """For tests: makes `module` the loaded extension. None returns to the state before any use."""
    global loaded, _warned
    with _lock:
        _verdicts.clear()
        _warned = False
        if module is not None:
            module.set_backward_fallback(backward_fallback)
        loaded = None if is_disabled() else module


def is_disabled() -> bool:
    return toolchain.flag("FUSEDNORM_DISABLE")


def _verdict(device: torch.device) -> ModuleType | str:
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
        if index not in _verdicts:
            verdict = _choose(index)
            if not isinstance(verdict, str):
                verdict.set_backward_fallback(backward_fallback)
                if loaded is None and len(toolchain.visible_gpus()) == 1:
                    loaded = verdict
            _verdicts[index] = verdict
        return _verdicts[index]


def _choose(index: int) -> ModuleType | str:
    if index >= torch.cuda.device_count():
        return f"there is no GPU {index}"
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
    """fusednorm._C, or why there is none to use.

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
            # Checked first: a binary for another torch fails with "undefined symbol", or crashes.
            if problem := _mismatch(json.loads(toolchain.stamp_path(binary).read_text())):
                problems.append(f"the prebuilt extension was built {problem}")
            else:
                return jit.import_binary("fusednorm._C", binary)
        except (ImportError, OSError, ValueError) as error:
            problems.append(f"the prebuilt extension does not load ({error})")
    return problems[0] if problems else "no prebuilt extension is installed"


def _mismatch(built: dict[str, str]) -> str | None:
    for key, value in toolchain.stamp().items():
        if built.get(key) != value:
            if key == "sources":
                return "from other sources"
            return f"for {key} {built.get(key)}, not {value}"
    return None


@functools.cache
def _compiled(reason: str) -> ModuleType | str:
    try:
        return jit.load(toolchain.visible_gpus(), reason)
    except Exception as error:  # Whatever stopped the build, PyTorch can still do the work.
        return str(error) or repr(error)
