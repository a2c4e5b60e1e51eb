"""The calls that have no norm, each beside its formula in plain PyTorch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import fusednorm
from fusednorm._op import route
from fusednorm._op.signature import Call
from tests.support.launches import kernels, kernels_must_run

ACTIVATIONS = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class Problem(NamedTuple):
    ours: Callable
    formula: Callable
    tensors: list  # These get gradients.
    constants: tuple = ()


def gate(shape, dtype, activation="silu", **options):
    return Problem(
        functools.partial(fusednorm.gated_activation, activation=activation, **options),
        lambda x, gate: x * ACTIVATIONS[activation](gate),
        [*torch.randn(2, *shape).to(dtype)],
    )


def rotation(shape, dtype, interleaved=False, rotary_dim=None, by_pair=False, **options):
    """Each of the first dimension's indices has its own angles."""
    width = rotary_dim or shape[-1] // 2 * 2

    def formula(x, cos, sin):
        y = x[..., :width]
        if interleaved:
            turned = torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)
        else:
            turned = torch.cat([-y[..., width // 2 :], y[..., : width // 2]], -1)
        if by_pair:
            cos, sin = (
                t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1)
                for t in (cos, sin)
            )
        return torch.cat([y * cos + turned * sin, x[..., width:]], -1)

    tables = torch.randn(2, shape[0], *[1] * (len(shape) - 2), width // (1 + by_pair)).to(dtype)
    ours = functools.partial(fusednorm.rope, interleaved=interleaved, rotary_dim=width, **options)
    return Problem(ours, formula, [torch.randn(shape).to(dtype)], (*tables,))


def scaled_add(shape, dtype, scale_shape=None):
    """Only `fuse` makes this call, so it has no public function."""

    def ours(x, scale, residual):
        call = Call(x, scale=scale, shift=residual, normalises=False, out_dtype=x.dtype)
        return route.run(call)[0]

    shapes = shape, scale_shape or (shape[0], 1, shape[-1]), shape
    return Problem(ours, lambda x, s, r: r + x * s, [torch.randn(s).to(dtype) for s in shapes])


def check(problem, device, lay_out=lambda tensor: tensor):
    """Compares each element of the output and the gradients. Returns the kernels that ran."""
    upstream = torch.randn(problem.tensors[0].shape).bfloat16()

    def results(function, tensors, constants):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        out = function(*leaves, *constants)
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out))]

    given = [lay_out(tensor.to(device)) for tensor in problem.tensors]
    with kernels_must_run() as names:
        ours = results(problem.ours, given, [t.to(device) for t in problem.constants])
    wide = [[t.cpu().double() for t in each] for each in (given, problem.constants)]
    for got, exact in zip(ours, results(problem.formula, *wide), strict=True):
        # One rounding, and fp32's noise on terms that may cancel.
        noise = 16 * torch.finfo(torch.float32).eps * exact.abs().max().clamp(min=1)
        allowed = torch.finfo(got.dtype).eps / 2 * exact.abs() + noise
        assert ((got.cpu() - exact).abs() <= allowed).all()
    launched = kernels(names)
    assert any(k.is_forward for k in launched)
    assert any(k.is_backward for k in launched)
    return launched
