"""Watches what memory a graph keeps, and compares a step with and without recomputing."""

import contextlib
import dataclasses
from typing import ClassVar

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

import fusednorm
from tests.support.launches import kernels, recorded_launches


def memory_of(tensor):
    """Its method `expired` tells whether the tensor's memory has been freed."""
    return StorageWeakRef(tensor.untyped_storage())


def scope(recomputes):
    return fusednorm.recompute() if recomputes else contextlib.nullcontext()


def assert_same_bits(found, expected):
    found, expected = tree_leaves(found), tree_leaves(expected)
    assert expected and len(found) == len(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_changes_nothing(story):
    """`story(recomputes)` returns tensors, which must have the same bits either way."""
    results = []
    for recomputes in (True, False):
        torch.manual_seed(1)
        results.append(story(recomputes))
    assert_same_bits(*results)


@contextlib.contextmanager
def forward_launches():
    """Yields a list which, after the block, has the forward kernels that were launched in it."""
    found = []
    with recorded_launches() as names:
        yield found
    found.extend(kernel for kernel in kernels(names) if kernel.is_forward)


@dataclasses.dataclass
class Growth:
    bytes: int = 0


@contextlib.contextmanager
def memory_growth(device):
    """Yields a `Growth`, which afterwards has the bytes that the block allocated and left."""
    growth = Growth()
    if device == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        yield growth
        growth.bytes = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
        return
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as record:
        yield growth
    events = record.kineto_results.events()
    growth.bytes = sum(event.nbytes() for event in events if event.name() == "[memory]")


class Layer(nn.Module):
    """It has a norm after an add. With `norms_last`, its output is a norm's too, as in BERT."""

    def __init__(self, width, norms_last):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.RMSNorm(width)
        self.up, self.down = Reader(width, 8), nn.Linear(8, width)
        self.up_again, self.down_again = Reader(width, 8), nn.Linear(8, width)
        self.norms_last = norms_last

    def forward(self, x):
        if self.norms_last:
            x = self.first(x + self.down(self.up(x)))
            return self.second(x + self.down_again(self.up_again(x)))
        x = x + self.down(self.up(self.first(x)))
        return x + self.down_again(self.up_again(self.second(x)))


class Reader(nn.Linear):
    """A product that lists the memory of the inputs that it is given."""

    inputs: ClassVar[list] = []

    def forward(self, x):
        result = super().forward(x)
        if not torch.compiler.is_compiling():
            Reader.inputs.append(memory_of(x))
        return result


class Stack(nn.Module):
    """Two layers and a head, in which five products read five norms."""

    def __init__(self, width, norms_last=False):
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, norms_last) for _ in range(2))
        self.last, self.head = nn.LayerNorm(width), Reader(width, 8)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1)

    @classmethod
    def with_input(cls, device, width=64, dtype=torch.float32, **options):
        Reader.inputs.clear()
        x = torch.randn(2, 4, width, device=device, dtype=dtype, requires_grad=True)
        return cls(width, **options).to(device, dtype), x

    def run_first(self, layer, x):
        return layer(x)

    def forward(self, x):
        return self.head(self.last(self.layers[1](self.run_first(self.layers[0], x))))

    @staticmethod
    def count_freed():
        """Counts the products' latest five inputs that have been freed, and forgets them all."""
        count = sum(memory.expired() for memory in Reader.inputs[-5:])
        Reader.inputs.clear()
        return count
