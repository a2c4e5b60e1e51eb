"""`python -m fusednorm`: versions, the GPU, how the kernels loaded, a self-check and a timing."""

import platform
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer

import fusednorm

from ._build import extension, toolchain

_Norm = Callable[..., torch.Tensor]
_NORMS: dict[str, tuple[_Norm, _Norm]] = {
    "layer_norm": (fusednorm.layer_norm, F.layer_norm),
    "rms_norm": (fusednorm.rms_norm, F.rms_norm),
}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_TIMED_SHAPE = (8192, 4096)


def _report(label: str, text: object) -> None:
    print(f"{label:<12}{text}", flush=True)


def _operands(shape: tuple[int, int], dtype: torch.dtype, device: str) -> list[torch.Tensor]:
    """The input, the weight and the output's gradient."""
    return [torch.randn(size, dtype=dtype, device=device) for size in (shape, shape[1:], shape)]


def _step(
    norm: _Norm, x: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor
) -> list[torch.Tensor]:
    out = norm(x.requires_grad_(), weight.shape, weight.requires_grad_(), eps=1e-5)
    return [out, *torch.autograd.grad(out, (x, weight), grad)]


def _self_check(device: str) -> list[str]:
    """The cases whose output or gradients are off from PyTorch's in float64."""
    failures = []
    for name, (ours, theirs) in _NORMS.items():
        for dtype in _DTYPES:
            for width in (1024, 1001):
                operands = _operands((64, width), dtype, device)
                exact = _step(theirs, *(operand.double() for operand in operands))
                # Relative, over the whole tensor. In fp32 the sums err more than one rounding.
                allowed = max(torch.finfo(dtype).eps, 1e-6)
                pairs = zip(_step(ours, *operands), exact, strict=True)
                if not all((got - want).norm() <= allowed * want.norm() for got, want in pairs):
                    failures.append(f"{name} in {dtype} at width {width}")
    return failures


def _microseconds(norm: _Norm, operands: list[torch.Tensor]) -> float:
    timer = Timer("step()", globals={"step": lambda: _step(norm, *operands)})
    return timer.blocked_autorange().median * 1e6


def _main() -> int:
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
        return int(bool(failures) or (bool(gpus) and extension.strict()))
    _report("timing", "forward and backward, bf16, {} x {}".format(*_TIMED_SHAPE))
    operands = _operands(_TIMED_SHAPE, torch.bfloat16, device)
    for name, norms in _NORMS.items():
        ours, theirs = (_microseconds(norm, operands) for norm in norms)
        _report("", f"{name:<12}{ours:6.0f} us, PyTorch {theirs:.0f} us")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(_main())
