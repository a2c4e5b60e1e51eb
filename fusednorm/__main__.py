"""`python -m fusednorm` checks an installation.

It prints the versions, the GPUs and how the kernels were loaded, compares the kernels with PyTorch,
and times both.
"""

import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer

import fusednorm

from ._build import extension, toolchain

_Norm = Callable[..., torch.Tensor]
# Each name has our function, and then torch's.
_NORMS: dict[str, tuple[_Norm, _Norm]] = {
    "layer_norm": (fusednorm.layer_norm, F.layer_norm),
    "rms_norm": (fusednorm.rms_norm, F.rms_norm),
}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_TIMED_SHAPE = (8192, 4096)


def _report(label: str, text: object) -> None:
    print(f"{label:<12}{text}", flush=True)


class _Operands(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    grad_out: torch.Tensor


def _random_operands(shape: tuple[int, int], dtype: torch.dtype, device: str) -> _Operands:
    return _Operands(
        x=torch.randn(shape, dtype=dtype, device=device),
        weight=torch.randn(shape[1], dtype=dtype, device=device),
        grad_out=torch.randn(shape, dtype=dtype, device=device),
    )


def _forward_and_backward(norm: _Norm, operands: _Operands) -> list[torch.Tensor]:
    """Returns the output, the input's gradient and the weight's gradient."""
    x, weight = operands.x.requires_grad_(), operands.weight.requires_grad_()
    out = norm(x, weight.shape, weight, eps=1e-5)
    return [out, *torch.autograd.grad(out, (x, weight), operands.grad_out)]


def _self_check(device: str) -> list[str]:
    """Names the cases whose output or gradients are too far from PyTorch's in float64."""
    failures = []
    for name, (ours, theirs) in _NORMS.items():
        for dtype in _DTYPES:
            for width in (1024, 1001):
                operands = _random_operands((64, width), dtype, device)
                in_float64 = _Operands(*(operand.double() for operand in operands))
                exact = _forward_and_backward(theirs, in_float64)
                # This bounds the relative error of a whole tensor. It has a floor because in
                # float32 the sums lose more than one rounding does.
                allowed = max(torch.finfo(dtype).eps, 1e-6)
                pairs = zip(_forward_and_backward(ours, operands), exact, strict=True)
                if not all((got - want).norm() <= allowed * want.norm() for got, want in pairs):
                    failures.append(f"{name} in {dtype} at width {width}")
    return failures


def _microseconds(norm: _Norm, operands: _Operands) -> float:
    timer = Timer("step()", globals={"step": lambda: _forward_and_backward(norm, operands)})
    return timer.blocked_autorange().median * 1e6


def _main() -> int:
    """Returns the exit status: 1 if the self-check fails, or strict mode finds an unserved GPU."""
    _report("fusednorm", f"{fusednorm.__version__} ({Path(__file__).parent})")
    _report("Python", platform.python_version())
    _report("torch", f"{torch.__version__} (CUDA {torch.version.cuda or 'not supported'})")
    nvcc = toolchain.nvcc_version()
    _report("nvcc", f"{nvcc} ({toolchain.cuda_home()})" if nvcc else "not found")
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    for index in gpus:
        major, minor = torch.cuda.get_device_capability(index)
        _report(f"GPU {index}", f"{torch.cuda.get_device_name(index)} (sm_{major}{minor})")
    if not gpus:
        _report("GPU", "none")
    _report("prebuilt", extension.prebuilt_status())

    problem = extension.why_not(torch.device("cuda"))
    _report("kernels", f"not in use: {problem}" if problem else extension.origin())
    device = "cpu" if problem else "cuda"
    failures = _self_check(device)
    verdict = f"FAILED: {'; '.join(failures)}" if failures else "passed"
    _report("self-check", f"{verdict} ({'plain PyTorch on the CPU' if problem else 'kernels'})")

    if problem:
        _report("timing", "skipped without the kernels")
        return 1 if failures or (gpus and extension.strict()) else 0
    _report("timing", "forward and backward, bf16, {} x {}".format(*_TIMED_SHAPE))
    operands = _random_operands(_TIMED_SHAPE, torch.bfloat16, device)
    for name, norms in _NORMS.items():
        ours, theirs = (_microseconds(norm, operands) for norm in norms)
        _report("", f"{name:<12}{ours:6.0f} us, PyTorch {theirs:.0f} us")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(_main())
