"""Random runs of norms and their neighbours give the original's results."""

import random

import pytest
import torch.nn.functional as F

from tests.fuse.checks import WIDTH, check
from tests.fuse.spellings import centred, neighbours, rms, rotated
from tests.support.calls import BF16, FP32

NORMS = [
    lambda m, h, t: m.ln(h),
    lambda m, h, t: m.llama(h),
    lambda m, h, t: m.rms(h),
    lambda m, h, t: rms(h.float()).to(h.dtype),
    lambda m, h, t: centred(h),
]
STEPS = [
    lambda m, h, t: h + t["other"],
    lambda m, h, t: t["other"] + h * t["sample"],
    lambda m, h, t: h * 0.5 - t["other"],
    lambda m, h, t: h * (1 + t["sample"]),
    lambda m, h, t: h + t["sample"],
    lambda m, h, t: h * m.gamma,
    lambda m, h, t: h * F.silu(t["other"]),
    lambda m, h, t: F.silu(h),
    lambda m, h, t: (h * 1).add_(t["other"]),
    lambda m, h, t: h.float().to(h.dtype),
    lambda m, h, t: h.transpose(0, 1).contiguous().transpose(0, 1),
    lambda m, h, t: rotated(h, t["cos"], t["sin"]),
    lambda m, h, t: rotated(h, t["sin"], t["cos"], neighbours),
    lambda m, h, t: h + t["earlier"],
    *NORMS,
]


@pytest.mark.parametrize("seed", range(40))
def test_random_blocks(device, seed):
    choose = random.Random(seed)
    steps = [*choose.choices(STEPS, k=3), choose.choice(NORMS), *choose.choices(STEPS, k=4)]
    kept, earlier = choose.sample(range(8), choose.randint(0, 2)), choose.randrange(8)

    def block(m, h, *others):
        tensors, outputs = (
            dict(zip(("other", "sample", "cos", "sin"), others, strict=True), earlier=h),
            [],
        )
        for index, step in enumerate(steps):
            h = step(m, h, tensors)
            outputs += [h] * (index in kept)
            tensors["earlier"] = h if index == earlier else tensors["earlier"]
        return h, *outputs

    batch, length = choose.choice([(1, 6), (6, 6), (3, 5)])
    shapes = [(batch, length, WIDTH)] * 2 + [(batch, 1, WIDTH)] + [(length, WIDTH)] * 2
    check(block, shapes, device, choose.choice([BF16, FP32]))
