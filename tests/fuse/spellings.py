"""Shapes, and the ways in which models write a norm and a rotation."""

import torch

from tests.fuse.checks import WIDTH

X, SAMPLE, VECTOR = (2, 6, WIDTH), (2, 1, WIDTH), (2, WIDTH)
HEADS, TABLE, PAIRS = (2, 6, 3, WIDTH), (6, 1, WIDTH), (6, 1, WIDTH // 2)
IMAGE = (2, WIDTH, 4, 6)


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def rms(x, eps=1e-6):
    return x * torch.rsqrt(mean_square(x) + eps)


def centred(x):
    deviation = x - x.mean(-1, keepdim=True)
    return deviation / torch.sqrt(mean_square(deviation) + 1e-12)


def halves(y):
    first, second = y.chunk(2, -1)
    return torch.cat([-second, first], -1)


def neighbours(y):
    return torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)


def rotated(y, cos, sin, turn=halves):
    return y * cos + turn(y) * sin


def by_halves(y, cos, sin):
    a, b = y.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).type_as(y)


def by_assignment(y, cos, sin):
    a, b = y.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(y)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def by_complex(y, cos, sin):
    turns = torch.complex(cos.double(), sin.double())
    pairs = torch.view_as_complex(y.double().reshape(*y.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(y)


def by_matrices(y, matrices):
    pairs = y.float().reshape(*y.shape[:-1], -1, 1, 2)
    out = matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]
    return out.reshape(y.shape).type_as(y)


def partly(y, cos, sin):
    return torch.cat([rotated(y[..., :16], cos, sin), y[..., 16:]], -1)
