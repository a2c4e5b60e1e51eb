"""Builds the extension's real source for the CPU, with each CUDA thread as a fiber.

Only device/arch.cuh and binding/runtime.cpp are replaced. The emulator checks the kernels' logic,
addresses and barriers; it says nothing about speed or about the PTX in arch.cuh.
"""

import ctypes
import fcntl
import functools
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from fusednorm._build import toolchain

_HERE = Path(__file__).resolve().parent
_NAME = "fusednorm_emulator"
_COMPILER = os.environ.get("CXX") or "g++"
# Fibers switch stacks behind ASan's back, so it must leave the stack alone.
_SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all --param=asan-stack=0 -g1"


def _cuda_headers():
    """include_dirs has the toolkit's. Without one, torch's own wheels may do."""
    wheels = (Path(torch.__file__).parent.parent / "nvidia").glob("*/include")
    for folder in [*map(Path, toolchain.include_dirs()), *wheels]:
        if (folder / "cuda_bf16.h").exists() and (folder / "crt").is_dir():
            return folder
    raise RuntimeError("the emulator needs the CUDA toolkit's headers: put nvcc on PATH")


def _ninja_file(cpp_extension):
    sources = [path for path in toolchain.sources() if path.name != "runtime.cpp"]
    sources += sorted(_HERE.glob("*.cpp"))
    ours = [f"-I{folder}" for folder in (_HERE, *toolchain.include_dirs())]
    theirs = [*cpp_extension.include_paths(), sysconfig.get_path("include", scheme="posix_prefix")]
    theirs = [f"-isystem{folder}" for folder in (*theirs, _cuda_headers())]
    torch_lib = Path(torch.__file__).parent / "lib"
    lines = [
        f"common = -fPIC -fvisibility=hidden {shlex.join(ours + theirs)}",
        "rule compile",
        f"  command = {_COMPILER} -MMD -MF $out.d $common $flags -x c++ -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {_COMPILER} -shared $flags $in -o $out {shlex.quote(f'-L{torch_lib}')}"
        " -lc10 -ltorch_cpu -ltorch_python",
    ]
    # Products round on their own, as the kernels ask of nvcc where it matters.
    own = "-std=c++17 -ffp-contract=off -fno-strict-aliasing -Wall -Wno-unknown-pragmas"
    objects = {"plain": [], "sanitized": []}

    def compile_(source, output, flags):
        escaped = str(source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        lines.extend([f"build {output}: compile {escaped}", f"  flags = {flags}"])
        return output

    for source in sources:
        # These are slow to compile, so the plain and sanitized builds share them.
        sees_torch = source.parent.parent.name == "binding"
        if sees_torch:
            flags = f"-std=c++20 -O0 -DTORCH_EXTENSION_NAME={_NAME}"
            shared = compile_(source, f"{source.stem}.o", flags)
        for kind, flags in (("plain", "-O1"), ("sanitized", f"-Og {_SANITIZE}")):
            objects[kind].append(
                shared
                if sees_torch
                else compile_(source, f"{kind}/{source.stem}.o", f"{own} {flags}")
            )
    for kind, flags in (("plain", ""), ("sanitized", _SANITIZE)):
        lines += [f"build {kind}/{_NAME}.so: link {' '.join(objects[kind])}", f"  flags = {flags}"]
    return "\n".join(lines) + "\n"


def build(sanitize=False):
    """The path of the emulator's library, compiled first if its sources have changed."""
    versions = f"{sys.implementation.cache_tag}-torch{torch.__version__}"
    folder = _HERE.parent.parent / "build" / f"emulator-{versions}"
    folder.mkdir(parents=True, exist_ok=True)
    target = f"{'sanitized' if sanitize else 'plain'}/{_NAME}.so"
    with toolchain.torch_builder() as cpp_extension, open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "build.ninja").write_text(_ninja_file(cpp_extension))
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count())
        command = ["ninja", "-C", folder, "-j", jobs, target]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the emulator did not build:\n{done.stdout}{done.stderr}")
    return folder / target


@functools.cache
def _load(sanitize):
    path = build(sanitize)
    spec = importlib.util.spec_from_file_location(_NAME, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    library = ctypes.CDLL(path)
    module.reverse_threads = library.fusednorm_reverse_threads
    module.reverse_threads.argtypes = [ctypes.c_bool]

    def take_hinted():
        """The addresses that hints to L2 have spanned since the last call."""
        span = (ctypes.c_size_t * 2)()
        library.fusednorm_take_hinted(span)
        return range(*span)

    module.take_hinted = take_hinted
    return module


def load(sanitize=False):
    """The extension module, serving CPU tensors. `sanitize` needs sanitizer_environment()."""
    return _load(bool(sanitize))


def sanitizer_environment():
    """The environment variables that a process needs in order to load the sanitized emulator."""
    # ASan must be the first library, and needs the C++ runtime beside it to intercept exceptions.
    libraries = [
        subprocess.check_output([_COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_odr_violation=0:alloc_dealloc_mismatch=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
