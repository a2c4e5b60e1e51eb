"""Norms written as model authors write them, and look-alikes that must not be patched."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 48


def rms(x, eps, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


class Weighted(nn.Module):
    """`compute(self, x)` as a module. The class's name says nothing of what it computes."""

    def __init__(self, shape=(WIDTH,), eps=1e-6, **attributes):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))
        self.variance_epsilon = eps
        vars(self).update(attributes)

    def normed(self, x, dim=-1):
        return rms(x.float(), self.variance_epsilon, dim)


class Llama(Weighted):
    def forward(self, hidden_states):
        return self.weight * self.normed(hidden_states).to(hidden_states.dtype)


class Gemma(Weighted):
    def forward(self, x):
        return (self.normed(x) * (1 + self.weight.float())).type_as(x)


class T5(Weighted):
    def forward(self, x):
        return self.weight * self.normed(x).to(self.weight.dtype)


class OddNames(nn.Module):
    """The bias comes first, and eps is a literal."""

    def __init__(self):
        super().__init__()
        self.b = nn.Parameter(torch.zeros(WIDTH))
        self.g = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
        return self.g * ((x - mean) / (variance + 3e-12).sqrt()).to(x.dtype) + self.b


class Weightless(nn.Module):
    def forward(self, x):
        return rms(x.float(), 1e-5).type_as(x)


class SizedByInput(nn.Module):
    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:], eps=1e-4)


class PerHead(Weighted):
    def forward(self, x):
        return (self.weight * self.normed(x)).to(x.dtype)


class Channels(Weighted):
    def forward(self, x):
        return (self.weight * self.normed(x, 1)).to(x.dtype)


class Permuting(nn.LayerNorm):
    """The axis depends on an attribute."""

    def __init__(self, channels_first, contiguous=False):
        super().__init__(WIDTH)
        self.channels_first, self.contiguous = channels_first, contiguous

    def forward(self, x):
        if not self.channels_first:
            return super().forward(x)
        out = super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return out.contiguous() if self.contiguous else out


class ByRank(nn.LayerNorm):
    """The axis depends on the rank."""

    def forward(self, x):
        if x.dim() == 4:
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)
        return super().forward(x)


class GateAfter(Weighted):
    def forward(self, x, gate):
        return (self.weight * self.normed(x).to(x.dtype) * F.silu(gate.float())).to(x.dtype)


class SigmoidGate(Weighted):
    def forward(self, x, gate):
        return (self.weight * self.normed(x) * gate.float().sigmoid()).to(x.dtype)


class Mamba(Weighted):
    def forward(self, x, gate=None):
        value = x.float() if gate is None else x.float() * F.silu(gate.float())
        *leading, width = x.shape
        value = self.normed(value.reshape(*leading, width // 16, 16)).flatten(-2)
        return self.weight * value.to(x.dtype)


class OptionalResidual(Llama):
    def forward(self, x, residual=None):
        if residual is None:
            return super().forward(x)
        return super().forward(x + residual), x + residual


class AllInInputDtype(Weighted):
    def forward(self, x):
        return self.weight * rms(x, self.variance_epsilon)


class EpsByDtype(Weighted):
    def forward(self, x):
        return self.weight * rms(x.float(), 1e-12 if x.dtype == torch.float32 else 1e-11).type_as(x)


class FixedDivisor(nn.Module):
    """A mean only at one width, which no parameter reveals."""

    def __init__(self):
        super().__init__()
        self.width = WIDTH

    def forward(self, x):
        squares = x.float().square().sum(-1, keepdim=True)
        return (x * torch.rsqrt(squares / self.width + 1e-6)).to(x.dtype)


class _HalveGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def _rstd(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def _counts_calls(self, x):
    self.calls = 1
    return self.weight * self.normed(x)


def _logs_calls(self, x):
    self.log.append(1)
    return self.weight * self.normed(x)


def _clamps_quietly(self, x):
    try:
        x = x.clamp(max=1e30)
    except Exception:
        x = x * 1
    return self.weight * self.normed(x)


_ALMOST_ONE = torch.ones(WIDTH)

# name: (forward, a part of the reason that patch must give)
LOOK_ALIKES = {
    "only rstd": (lambda s, x: _rstd(x), "shape"),
    "clamps far out": (lambda s, x: s.weight * s.normed(x.clamp(-1e30, 1e30)), "clamp"),
    "clamps in fp16": (
        lambda s, x: s.weight * s.normed(x.clamp(max=6e4) if x.dtype == torch.half else x),
        "clamp",
    ),
    "swallows the refusal": (_clamps_quietly, "clamp"),
    "dropout": (lambda s, x: F.dropout(s.weight * s.normed(x), 1e-9, s.training), "dropout"),
    "scales in eval": (lambda s, x: s.weight * s.normed(x) * (1 if s.training else 2), "training"),
    "scales without grad": (
        lambda s, x: s.weight * s.normed(x) * (1 if torch.is_grad_enabled() else 2),
        "gradient",
    ),
    "detached statistics": (lambda s, x: s.weight * x * _rstd(x.detach()), "detach"),
    "detached weight": (lambda s, x: s.weight.data * s.normed(x), "data"),
    "no_grad statistics": (lambda s, x: s.weight * x * torch.no_grad()(_rstd)(x), "autograd"),
    "own backward": (lambda s, x: _HalveGradient.apply(s.weight * s.normed(x)), "backward"),
    "eps outside the root": (
        lambda s, x: s.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-8),
        "no supported formula",
    ),
    "unbiased variance": (
        lambda s, x: s.weight * (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-6).sqrt(),
        "no supported formula",
    ),
    "centred variance only": (
        lambda s, x: s.weight * x / (x.var(-1, correction=0, keepdim=True) + 1e-6).sqrt(),
        "no supported formula",
    ),
    "slightly scaled": (lambda s, x: s.weight * s.normed(x) * 1.0001, "no supported formula"),
    "weight first": (lambda s, x: s.normed(s.weight * x), "no supported formula"),
    "over the batch": (lambda s, x: s.weight * s.normed(x, 0), "statistics"),
    "axis by size": (
        lambda s, x: s.weight * s.normed(x, 1 if x.shape[0] == 4096 else -1),
        "branches",
    ),
    "by token count": (
        lambda s, x: s.weight * s.normed(x) * (2 if x.size(0) * x.size(1) > 10**6 else 1),
        "branches",
    ),
    "by value": (lambda s, x: s.weight * s.normed(x) * (2 if x.sum() > 1e30 else 1), "`gt`"),
    "by device": (lambda s, x: s.weight * s.normed(x) * (2 if x.is_cuda else 1), "is_cuda"),
    "by device type": (
        lambda s, x: s.weight * s.normed(x) * (1 + (x.device.type == "cuda")),
        "device",
    ),
    "by device name": (
        lambda s, x: s.weight * s.normed(x) * (1 + ("cuda" in f"{x.device}")),
        "device",
    ),
    "clamps at another length": (
        lambda s, x: s.weight * F.normalize(x / 3, dim=-1),
        "no supported formula",
    ),
    "L1": (lambda s, x: s.weight * F.normalize(x, 1, -1), "no supported formula"),
    "moves to a device": (lambda s, x: s.weight * s.normed(x.to("cpu")), "device"),
    "truncates": (lambda s, x: s.weight * s.normed(x[:4096]), "part of a tensor"),
    "float64": (lambda s, x: (s.weight * rms(x.to(torch.float64), 1e-6)).to(x.dtype), "float64"),
    "in place": (lambda s, x: s.weight * s.normed((x * 1).view_as(x)) + 0 * x.mul_(1), "raised"),
    "global tensor": (lambda s, x: s.weight * s.normed(x) * _ALMOST_ONE, "neither an input"),
    "reads a config": (lambda s, x: s.weight * rms(x, s.config["eps"]), "config"),
    "counts calls": (_counts_calls, "assigns"),
    "logs calls": (_logs_calls, "changes"),
    "python random": (lambda s, x: s.weight * s.normed(x) * (random.random() < 2), "random"),
    "tuple": (lambda s, x: (s.weight * s.normed(x), None), "tuple"),
    "three inputs": (lambda s, x, a, b: s.weight * s.normed(x), "3 arguments"),
    "gelu gate": (lambda s, x, gate: s.weight * s.normed(x) * F.gelu(gate), "gelu"),
    "takes a product": (lambda s, x, r: s.weight * s.normed(x * r), "no supported formula"),
}


def look_alike(forward):
    return type("RMSNorm", (Weighted,), {"forward": forward})(config={"eps": 1e-6}, log=[])
