"""Seeded calls of the two elementwise kernels, each compared with its formula in float64."""

import itertools
import random

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support.launches import kernels_must_run

ACTIVATIONS = {
    "none": lambda y: y,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "relu": F.relu,
    "leaky_relu": lambda y: F.leaky_relu(y, 0.25),
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
}


def check_epilogues(extension, dtype):
    """Returns the names of the kernels launched."""
    choose, device = random.Random(0), extension.device_type
    with kernels_must_run() as names:
        for name, half in itertools.product(ACTIVATIONS, (None, 0, 1)):
            sizes = choose.choice([(8,), (5, 8), (3, 7, 8)])
            shape = (choose.randint(1, 3), 16 * choose.randint(1, 5), *sizes)
            x, bias, residual = (torch.randn(s).to(dtype) for s in (shape, shape[1], shape))
            if choose.random() < 0.5:
                x, residual = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, residual))
            y = x.double() + bias.double().view(-1, *[1] * len(sizes))
            if half is None:
                expected = ACTIVATIONS[name](y) + residual
            else:
                expected = y.chunk(2, 1)[1 - half] * ACTIVATIONS[name](y.chunk(2, 1)[half])
            addend = residual.to(device) if half is None else None
            found = extension.finish_convolution(
                x.to(device), bias.to(device), addend, name, 0.25, half
            )
            assert_close(found.cpu(), expected.to(dtype))
    return names


def wide_sum(extension, terms):
    """The gradient that the fp32 source of a shared cast gets, if its aliases get `terms`."""
    source = torch.zeros_like(terms[0], dtype=torch.float32).requires_grad_()
    aliases = extension.share(source.to(terms[0].dtype), len(terms))
    return torch.autograd.grad(aliases, source, terms)[0]


def check_wide_sums(extension, dtype):
    with kernels_must_run() as names:
        for count in range(2, 9):
            terms = [torch.randn(3 * count, 31, 12).to(dtype).mT for _ in range(count)]
            found = wide_sum(extension, [term.to(extension.device_type) for term in terms])
            assert_close(found.cpu(), sum(term.double() for term in terms).float())
    return names
