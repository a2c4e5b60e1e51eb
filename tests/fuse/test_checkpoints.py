"""A recomputation saves what its forward pass saved, and both run fused."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

from tests.fuse.checks import (
    WIDTH,
    Block,
    adds,
    assert_no_worse,
    assert_same_story,
    check,
    count_fused,
    fused_and_original,
    parameter_gradients,
    stack,
)
from tests.fuse.spellings import rotated
from tests.patch.checks import patched_and_original
from tests.patch.norms import Llama
from tests.support.launches import recorded_launches

both_kinds = pytest.mark.parametrize("reentrant", [False, True])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_a_block(device, reentrant):
    fused, original, _, x = stack(device, 1)
    grads = []
    for model in (fused, original):
        leaf = x.clone().requires_grad_()
        checkpoint(model, leaf, use_reentrant=reentrant).sum().backward()
        grads.append([leaf.grad, *(p.grad for p in model.parameters())])
    assert_close(*grads, rtol=1e-3, atol=1e-3)
    assert adds(fused, x.requires_grad_()) == 1


def test_a_signed_sine_inside_a_selective_checkpoint(device):
    def saves_everything():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    def block(m, *inputs):
        def rotate(x, cos, sin):
            return (y := m.llama(x)) * cos + y.roll(WIDTH // 2, -1) * sin

        return checkpoint(rotate, *inputs, use_reentrant=False, context_fn=saves_everything)

    report = check(block, [(2, 6, WIDTH), (6, WIDTH), (6, WIDTH)], device)
    assert report.fused == {"rms_norm_rope": 1}


def test_checkpointing_inside_a_block(device):
    def block(m, x):
        return checkpoint(lambda x: m.llama(x + m.linear(x)), x, use_reentrant=False)

    fused, original, report = fused_and_original(Block(block), device)
    assert_no_worse(fused, original, [torch.randn(2, 5, WIDTH, device=device)])
    assert report.fused == {"add_rms_norm": 1}


def test_a_checkpoint_inside_a_block_saves_little_and_keeps_its_mask(device):
    def block(m, x):
        return m.ln(x), checkpoint(lambda x: nn.functional.dropout(x).sin(), x, use_reentrant=False)

    fused, original, report = fused_and_original(Block(block), device)
    x, found = torch.randn(5, WIDTH, device=device, requires_grad=True), []
    for model in (fused, original):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(model(x)[1].sum(), x))
    assert_close(*found)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fused(x)
    assert all(t is x for t in saved if t.shape == x.shape)
    assert not report.missed


def attention_like(m, x, scale=0.5):
    """Its rotation begins before another product and ends after it, and its sum is read again."""
    q = m.llama(m.linear(x))
    k = m.linear(x.sin())
    h = x + scale * F.dropout(rotated(q, x.cos(), x.sin()) @ k.mT @ k / WIDTH, 0.1, m.training)
    return h + m.linear(m.ln(h)).tanh()


def blocks(device):
    model = nn.ModuleList(Block(attention_like) for _ in range(3))
    return *fused_and_original(model, device)[:2], torch.randn(2, 5, WIDTH, device=device) / 8


def through(model, x, inside=False, scales=(0.5,) * 3, **options):
    """With `inside`, the checkpoint begins within the block's own call."""
    for block, scale in zip(model, scales, strict=True):
        if inside:
            block.function = lambda m, *a: checkpoint(
                functools.partial(attention_like, m), *a, **options
            )
            x = block(x, scale)
        else:
            x = checkpoint(block, x, scale, **options)
    return x


@both_kinds
@pytest.mark.parametrize("inside", [False, True])
def test_both_passes_run_fused_with_the_stock_mask(device, reentrant, inside):
    fused, original, x = blocks(device)

    def story(model):
        leaf = x.clone().requires_grad_()
        with recorded_launches() as forward:
            out = through(model, leaf, inside, use_reentrant=reentrant)
        with recorded_launches() as backward:
            out.square().sum().backward()
        if model is fused:
            for names in (forward, backward):
                assert (count_fused(names), count_fused(names, "rotate")) == (3, 3)
        return out, leaf.grad, parameter_gradients(model)

    assert_same_story(fused, original, story)


@contextlib.contextmanager
def hooks(model, name, hook, before=False):
    modules = [block.get_submodule(name) for block in model]
    handles = [
        (m.register_forward_pre_hook if before else m.register_forward_hook)(hook) for m in modules
    ]
    yield
    for handle in handles:
        handle.remove()


def nothing(value):
    return None


ONE_PASS_ONLY = {
    "reads a norm": lambda m: hooks(m, "llama", lambda _, a, out: nothing(out.detach().norm())),
    "casts a norm": lambda m: hooks(m, "ln", lambda _, a, out: nothing(out.half().sum().item())),
    "reads a sum": lambda m: hooks(m, "ln", lambda _, a: nothing(a[0].tolist()), before=True),
    "keeps a sum": lambda m: hooks(
        m, "ln", lambda module, a: setattr(module, "kept", a), before=True
    ),
    "keeps a norm": lambda m: hooks(
        m, "llama", lambda module, a, out: setattr(module, "kept", out)
    ),
    "counts flops": lambda m: FlopCounterMode(display=False),
    "function mode": lambda m: BaseTorchFunctionMode(),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("watcher", ONE_PASS_ONLY)
def test_something_watches_one_pass_only(device, watcher, watched, inside):
    fused, original, x = blocks(device)

    def story(model):
        def during(name):
            is_on = name == watched and model is fused
            return ONE_PASS_ONLY[watcher](model) if is_on else contextlib.nullcontext()

        leaf = x.clone().requires_grad_()
        with during("forward"):
            out = through(model, leaf, inside, use_reentrant=False)
        with during("backward"):
            out.square().sum().backward()
        return out, leaf.grad, parameter_gradients(model)

    assert_same_story(fused, original, story)


def test_a_scale_for_each_layer_and_two_lengths_before_one_backward(device):
    fused, original, x = blocks(device)

    def story(model):
        outputs = [
            through(
                model,
                x[:, :length].clone().requires_grad_(),
                scales=(0.3, 0.7, 1.9),
                use_reentrant=False,
            )
            for length in (5, 3)
        ]
        sum(out.square().sum() for out in outputs).backward()
        return outputs, parameter_gradients(model)

    assert_same_story(fused, original, story)


@pytest.mark.parametrize(
    "saves", [lambda op: True, lambda op: "mm" in str(op), lambda op: "mul" in str(op)]
)
def test_selective_checkpointing_stays_fused(device, saves):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    fused, original, x = blocks(device)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def story(model):
        with recorded_launches() as names:
            out = through(
                model.eval(), x.clone().requires_grad_(), use_reentrant=False, context_fn=contexts
            )
            out.square().sum().backward()
        assert count_fused(names) == 6 * (model is fused)
        return out, parameter_gradients(model)

    assert_same_story(fused, original, story)


@both_kinds
def test_a_checkpoint_within_a_checkpoint(device, reentrant):
    fused, original, x = blocks(device)

    def story(model):
        inner = functools.partial(through, model, use_reentrant=reentrant)
        checkpoint(inner, x.clone().requires_grad_(), use_reentrant=False).square().sum().backward()
        return parameter_gradients(model)

    assert_same_story(fused, original, story)


def modified_after_its_norm(m, x):
    h = m.linear(x).bfloat16().cos()
    y = m.ln(h.float()).sin()
    h += 1
    return y * h


def added_in_place(m, x):
    h = m.linear(x)
    h += x
    return m.ln(h).sin()


@pytest.mark.parametrize("block", [modified_after_its_norm, added_in_place])
def test_a_recomputation_that_writes_in_place(device, block):
    fused, original, _ = fused_and_original(Block(block), device)
    x = torch.randn(5, WIDTH, device=device)

    def story(model):
        checkpoint(model, x, use_reentrant=False).square().sum().backward()
        return model.ln.weight.grad, model.ln.bias.grad

    assert_same_story(fused, original, story)


@pytest.mark.parametrize("watcher", [lambda: FlopCounterMode(display=False), BaseTorchFunctionMode])
@pytest.mark.parametrize("kind", [nn.LayerNorm, Llama])
def test_a_patched_norm_that_is_watched_in_forward_only(device, kind, watcher):
    patched, original = patched_and_original(kind(WIDTH), device)
    x = torch.randn(5, WIDTH, device=device, requires_grad=True)

    def story(model):
        with watcher():
            out = checkpoint(model, x, use_reentrant=False)
        return torch.autograd.grad(out.sin().sum(), [x, model.weight])

    assert_same_story(patched, original, story, times=1)


@pytest.mark.parametrize("is_inside_block", [False, True])
def test_a_checkpoint_inside_a_selective_one(device, is_inside_block):
    def saves_everything():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    def run(function, x, is_checkpointed):
        return checkpoint(function, x, use_reentrant=False) if is_checkpointed else function(x)

    def block(m, x):
        return run(lambda t: m.linear(m.ln(t + t.sin())) * t, x, is_inside_block).sin()

    fused, original, _ = fused_and_original(Block(block), device)
    x = torch.randn(2, 5, WIDTH, device=device, requires_grad=True)

    def story(model):
        inner = functools.partial(run, model, is_checkpointed=not is_inside_block)
        checkpoint(inner, x, use_reentrant=False, context_fn=saves_everything).sum().backward()
        return parameter_gradients(model)

    assert_same_story(fused, original, story)
