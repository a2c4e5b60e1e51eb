"""Random runs of norms and their neighbours give the original's results."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.fuse.checks import WIDTH, Block, assert_same_story, check, fused_and_original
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
    lambda m, h, t: F.gelu(h) * t["other"],
    lambda m, h, t: h.sigmoid() * t["earlier"],
    lambda m, h, t: t["earlier"] + m.gamma * h,
    lambda m, h, t: (h * 1).add_(t["other"]),
    lambda m, h, t: h.float().to(h.dtype),
    lambda m, h, t: h.transpose(0, 1).contiguous().transpose(0, 1),
    lambda m, h, t: rotated(h, t["cos"], t["sin"]),
    lambda m, h, t: rotated(h, t["sin"], t["cos"], neighbours),
    lambda m, h, t: h + t["earlier"],
    lambda m, h, t: m.linear(h).add_(t["other"]),
    lambda m, h, t: h.flatten(0, 1).unflatten(0, h.shape[:2]),
    *NORMS,
]


def random_block(choose):
    """A block and its inputs' shapes. It returns some intermediates, and reads others late."""
    steps = [*choose.choices(STEPS, k=3), choose.choice(NORMS), *choose.choices(STEPS, k=4)]
    kept, earlier = choose.sample(range(8), choose.randint(0, 2)), choose.randrange(8)
    is_flushed_first = choose.random() < 0.5

    def block(m, h, *others):
        tensors = dict(zip(("other", "sample", "cos", "sin"), others, strict=True), earlier=h)
        history = []  # Python holds every intermediate, as it does in variables that are dead.
        for index, step in enumerate(steps):
            history.append(h := step(m, h, tensors))
            tensors["earlier"] = h if index == earlier else tensors["earlier"]
        return h.sin() if is_flushed_first else h, *(history[index] for index in kept)

    batch, length = choose.choice([(1, 6), (6, 6), (3, 5)])
    return block, [(batch, length, WIDTH)] * 2 + [(batch, 1, WIDTH)] + [(length, WIDTH)] * 2


@pytest.mark.parametrize("seed", range(40))
def test_random_blocks(device, seed):
    choose = random.Random(seed)
    check(*random_block(choose), device, choose.choice([BF16, FP32]))


@pytest.mark.parametrize("seed", range(40, 70))
def test_random_blocks_give_the_gradients_of_what_they_return(device, seed):
    choose = random.Random(seed)
    block, shapes = random_block(choose)
    fused, original, _ = fused_and_original(Block(block), device)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    is_checkpointed = choose.random() < 0.5

    def story(model):
        outputs = (
            checkpoint(model, *inputs, use_reentrant=False) if is_checkpointed else model(*inputs)
        )
        loss = sum((out * torch.randn(out.shape, device=device)).sum() for out in outputs)
        with torch.no_grad():
            inferred = model(*inputs)
        return outputs, inferred, torch.autograd.grad(loss, [*outputs, *inputs], allow_unused=True)

    assert_same_story(fused, original, story)


@pytest.mark.parametrize("seed", range(70, 85))
def test_random_blocks_whose_results_products_read_under_autocast(device, seed):
    choose = random.Random(seed)
    block, shapes = random_block(choose)
    norm, count = choose.choice(NORMS), choose.randint(1, 3)

    def read(m, *inputs):
        with torch.autocast(device, torch.bfloat16, enabled=inputs[0].dtype == FP32):
            first, *kept = block(m, *inputs)
            h = norm(m, first.to(inputs[0].dtype) + inputs[1], None)
            return *(m.linear(h) for _ in range(count)), *kept

    check(read, shapes, device)
