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
import zlib
from pathlib import Path

import torch

from fusednorm._build import toolchain

_HERE = Path(__file__).resolve().parent
_BUILD = _HERE.parent.parent / "build" / "emulator"
_NAME = "fusednorm_emulator"
_COMPILER = os.environ.get("CXX") or "g++"
# Fibers switch stacks behind ASan's back, so it must leave the stack alone.
_SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all --param=asan-stack=0 -g1"


@functools.cache
def _cuda_headers():
    """include_dirs has the toolkit's. Without one, torch's own wheels may do."""
    wheels = (Path(torch.__file__).parent.parent / "nvidia").glob("*/include")
    for folder in [*map(Path, toolchain.include_dirs()), *wheels]:
        if (folder / "cuda_bf16.h").exists() and (folder / "crt").is_dir():
            return folder
    raise RuntimeError("the emulator needs the CUDA toolkit's headers: put nvcc on PATH")


def _compile(folder, jobs):
    """Brings the objects of `jobs`, which maps sources to their flags, up to date. Returns them."""
    includes = shlex.join([f"-I{_HERE}", f"-I{toolchain.CSRC}", f"-isystem{_cuda_headers()}"])
    lines = [
        "rule compile",
        f"  command = {_COMPILER} -MMD -MF $out.d -fPIC -fvisibility=hidden {includes} $flags"
        " -x c++ -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
    ]
    for source, flags in jobs.items():
        lines += [f"build {source.stem}.o: compile {_escaped(source)}", f"  flags = {flags}"]
    _run_ninja(folder, lines)
    return {source: folder / f"{source.stem}.o" for source in jobs}


def _escaped(path):
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _run_ninja(folder, lines):
    folder.mkdir(parents=True, exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = ["ninja", "-C", folder, "-j", os.environ.get("MAX_JOBS") or str(os.cpu_count())]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the emulator did not build:\n{done.stdout}{done.stderr}")


def _kernel_objects(sources, sanitize):
    """These see no header of torch's, so every release of torch shares them."""
    folder = _BUILD / f"kernels-{zlib.crc32(bytes(_cuda_headers())):x}"
    # Products round on their own, as the kernels ask of nvcc where it matters.
    flags = "-std=c++17 -ffp-contract=off -fno-strict-aliasing -Wall -Wno-unknown-pragmas"
    objects = _compile(folder / "plain", dict.fromkeys(sources, f"{flags} -O1"))
    if sanitize:
        # The fp16 kernels have the addresses of the bf16 ones, which come from the same templates.
        checked = [source for source in sources if not source.stem.startswith("float16_")]
        objects |= _compile(
            folder / "sanitized", dict.fromkeys(checked, f"{flags} -Og {_SANITIZE}")
        )
    return objects


def _binding_objects(sources, folder):
    """These are slow to compile, so the plain and sanitized builds share them."""
    with toolchain.torch_builder() as cpp_extension:
        theirs = [*cpp_extension.include_paths(), *toolchain.include_dirs()[1:]]
    theirs.append(sysconfig.get_path("include", scheme="posix_prefix"))
    includes = shlex.join(f"-isystem{path}" for path in theirs)
    flags = f"-std=c++20 -O0 -DTORCH_EXTENSION_NAME={_NAME} {includes}"
    return _compile(folder, dict.fromkeys(sources, flags))


def build(sanitize=False):
    """The path of the emulator's library, compiled first if its sources have changed."""
    folder = _BUILD / f"{sys.implementation.cache_tag}-torch{torch.__version__}"
    sources = [path for path in toolchain.sources() if path.name != "runtime.cpp"]
    binding = [path for path in sources if path.parent.parent.name == "binding"]
    kernels = [path for path in sources if path not in binding] + sorted(_HERE.glob("*.cpp"))
    objects = _binding_objects(binding, folder / "binding") | _kernel_objects(kernels, sanitize)
    torch_lib = shlex.quote(f"-L{Path(torch.__file__).parent / 'lib'}")
    lines = [
        "rule link",
        f"  command = {_COMPILER} -shared {_SANITIZE * sanitize} $in -o $out {torch_lib}"
        " -lc10 -ltorch_cpu -ltorch_python",
        f"build {_NAME}.so: link {' '.join(map(_escaped, objects.values()))}",
    ]
    folder /= "sanitized" if sanitize else "plain"
    _run_ninja(folder, lines)
    return folder / f"{_NAME}.so"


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
