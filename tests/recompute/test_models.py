"""`patch` and `fuse` with `recompute=True`, on whole models and beside other tools."""

import copy
import functools
import gc
import io
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusednorm
from fusednorm._torch import private
from tests.fuse import models
from tests.fuse.checks import Block
from tests.fuse.test_random_blocks import random_block
from tests.recompute.checks import (
    Stack,
    assert_changes_nothing,
    assert_same_bits,
    forward_launches,
    memory_growth,
    scope,
)
from tests.support.calls import BF16, FP32

SWITCHES = pytest.mark.parametrize("switch", [fusednorm.patch, fusednorm.fuse])


def step(model, x, forward=None):
    """Returns the gradients, how many norms' outputs were freed, and how many were made again."""
    loss = (model if forward is None else forward)(x).float().square().sum()
    freed = model.count_freed()
    with forward_launches() as launched:
        loss.backward()
    grads = [p.grad for p in model.parameters()]
    model.zero_grad()
    return grads, freed, len(launched)


def count_freed(model, x):
    _result = model(x)
    return model.count_freed()


@SWITCHES
@pytest.mark.parametrize("width", [768, 1152, 5120])
def test_each_step_frees_every_output_and_has_the_same_bits(device, switch, width):
    def story(recomputes):
        model, x = Stack.with_input(device, width, BF16)
        switch(model, recompute=recomputes)
        steps = [step(model, x) for _ in range(3)]
        assert [counts for _, *counts in steps] == [[5 * recomputes] * 2] * 3
        return [grads for grads, _, _ in steps]

    assert_changes_nothing(story)


@SWITCHES
def test_the_formula_frees_them_too(formula, switch):
    def story(recomputes):
        model, x = Stack.with_input(formula, dtype=BF16)
        switch(model, recompute=recomputes)
        loss = model(x).sum()
        assert model.count_freed() == 5 * recomputes
        return torch.autograd.grad(loss, [*model.parameters()])

    assert_changes_nothing(story)


def test_the_context_serves_a_fused_model_whose_shortcuts_stay_on(device, monkeypatch):
    from fusednorm._fuse.capture.tape import Tape

    model, x = Stack.with_input(device)
    fusednorm.fuse(model)
    decided, decide, counts = [], Tape.decide, []
    monkeypatch.setattr(Tape, "decide", lambda *args: decided.append(1) or decide(*args))
    for recomputes in (False, False, False, False, True):
        decided.clear()
        with scope(recomputes):
            assert count_freed(model, x) == 5 * recomputes
        counts.append(len(decided))
    assert counts[-1] == counts[-2] < counts[0]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@SWITCHES
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_the_option_survives_copying_and_is_undone_by_unpatch(device, switch, duplicate):
    model, x = Stack.with_input(device)
    attributes = [set(vars(module)) for module in model.modules()]
    switch(model, recompute=True)
    twin = duplicate(duplicate(model))
    fusednorm.unpatch(model)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert b"fusednorm._" not in pickle.dumps(model)
    assert count_freed(model, x) == 0 and count_freed(twin, x) == 5
    switch(twin)
    assert count_freed(twin, x) == 0


@SWITCHES
def test_a_part_that_is_called_alone_recomputes(device, switch):
    model, x = Stack.with_input(device)
    switch(model, recompute=True)
    _result = model.layers[0](x)
    assert model.count_freed() == 2


def test_a_deleted_model_is_freed_at_once(device):
    model, x = Stack.with_input(device)
    fusednorm.patch(model, recompute=True)
    step(model, x)
    gc.disable()
    try:
        weight = weakref.ref(model.layers[0].first.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@SWITCHES
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_is_left_to_its_checkpoint(device, switch, reentrant):
    def story(recomputes):
        model, x = Stack.with_input(device)
        switch(model, recompute=recomputes)
        model.run_first = lambda layer, h: checkpoint(layer, h, use_reentrant=reentrant)
        steps = [step(model, x) for _ in range(2)]
        assert [counts for _, *counts in steps] == [[2 + 3 * recomputes] * 2] * 2
        return [grads for grads, _, _ in steps]

    assert_changes_nothing(story)


def rounding_hooks():
    return torch.autograd.graph.saved_tensors_hooks(
        lambda t: (t.bfloat16(), t.dtype), lambda packed: packed[0].to(packed[1])
    )


@SWITCHES
@pytest.mark.parametrize("hooks", [torch.autograd.graph.save_on_cpu, rounding_hooks])
@pytest.mark.parametrize("around", ["the model", "a layer"])
def test_other_hooks_get_all_that_is_saved_under_them(device, switch, hooks, around):
    def under_hooks(module, h):
        with hooks():
            return module(h)

    def story(recomputes):
        model, x = Stack.with_input(device)
        switch(model, recompute=recomputes)
        if around == "a layer":
            model.run_first = under_hooks
        forward = functools.partial(under_hooks, model) if around == "the model" else model
        grads, _, repeated = step(model, x, forward)
        assert repeated == (3 * recomputes if around == "a layer" else 0)
        return grads

    assert_changes_nothing(story)


@SWITCHES
@pytest.mark.parametrize("compiled", ["the model", "a layer", "a product"])
def test_a_compiler_is_not_disturbed(device, switch, compiled):
    def story(recomputes):
        torch.compiler.reset()
        model, x = Stack.with_input(device)
        switch(model, recompute=recomputes)
        parts = {"a layer": model.layers[0], "a product": model.layers[0].up}
        if compiled == "the model":
            return step(model, x, torch.compile(model, backend="eager", fullgraph=True))[0]
        parts[compiled].compile(backend="aot_eager")
        grads, _, repeated = step(model, x)
        assert repeated == recomputes * (3 if compiled == "a layer" else 4)
        return grads

    assert_changes_nothing(story)


@pytest.mark.parametrize("breaks", [False, True])
def test_the_context_may_be_compiled(device, breaks):
    torch.compiler.reset()
    x = torch.randn(8, 64, device=device, requires_grad=True)

    def function(x):
        with fusednorm.recompute():
            out = fusednorm.rms_norm(x, 64)
            if breaks:
                torch._dynamo.graph_break()
            return out.sin().sum()

    compiled = torch.compile(function, backend="eager", fullgraph=not breaks)
    assert_same_bits(torch.autograd.grad(compiled(x), x), torch.autograd.grad(function(x), x))
    assert private.innermost_hooks(True) is None


def test_transforms_and_torchscript_still_take_the_model(device):
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 8)).to(device)
    x = torch.randn(8, 64, device=device)
    expected = torch.func.grad(lambda x: model(x).sum())(x), model(x)
    fusednorm.patch(model, recompute=True)
    found = torch.func.grad(lambda x: model(x).sum())(x), torch.jit.script(model)(x)
    torch.testing.assert_close(found, expected)


def test_an_input_that_fuse_copies_may_still_be_overwritten(kernels):
    """The original saves a widened copy of x, so its caller is free to write to x."""

    def block(m, x, scale):
        normed = F.layer_norm(x.float(), x.shape[-1:]) * (1 + scale)
        return m.linear(normed.to(x.dtype))

    def story(recomputes):
        model = Block(block).to(kernels, BF16)
        fusednorm.fuse(model, recompute=recomputes)
        width, grads = model.linear.in_features, []
        for _ in range(3):
            leaf = torch.randn(2, 32, width, device=kernels, dtype=BF16, requires_grad=True)
            x = leaf * 2
            x += model(x, torch.randn(2, 1, width, device=kernels))
            with forward_launches() as launched:
                grads += torch.autograd.grad(x.square().sum(), [leaf, model.linear.weight])
            assert len(launched) == recomputes
        return grads

    assert_changes_nothing(story)


@pytest.mark.parametrize("exposes", [False, True], ids=["read later", "returned"])
def test_a_norm_is_dropped_when_python_still_holds_its_sum(kernels, exposes):
    def block(m, x, other):
        branch = other * m.gamma
        summed = x + branch
        result = m.linear(m.ln(summed))
        return (result, summed) if exposes else (result + summed,)

    def story(recomputes):
        model, grads = Block(block).to(kernels), []
        fusednorm.fuse(model, recompute=recomputes)
        for _ in range(3):
            shape = 2, 8, model.linear.in_features
            inputs = [torch.randn(shape, device=kernels, requires_grad=True) for _ in range(2)]
            outputs = model(*inputs)
            with forward_launches() as launched:
                loss = sum(out.square().sum() for out in outputs)
                grads += torch.autograd.grad(loss, [*inputs, *outputs, model.linear.weight])
            assert len(launched) == recomputes
        return grads

    assert_changes_nothing(story)


@SWITCHES
@pytest.mark.parametrize("readers", [1, 3])
def test_under_autocast_the_products_keep_no_copy(kernels, switch, readers):
    def block(m, x, other):
        normed = m.ln(x + other)
        return sum(m.linear(normed) * (1 + index) for index in range(readers))

    kept = {}

    def story(recomputes):
        model, grads = Block(block).to(kernels), []
        switch(model, recompute=recomputes)
        shape = 2, 32, model.linear.in_features
        for _ in range(3):
            inputs = [torch.randn(shape, device=kernels, requires_grad=True) for _ in range(2)]
            with memory_growth(kernels) as growth, torch.autocast(kernels, BF16):
                loss = model(*inputs).sum()
            with forward_launches() as launched:
                grads += torch.autograd.grad(loss, [*inputs, model.linear.weight])
            assert len(launched) == recomputes
            del loss
        kept[recomputes] = growth.bytes / (2 * inputs[0].numel())  # In 16-bit copies of the result.
        return grads

    assert_changes_nothing(story)
    assert kept[False] - kept[True] > 0.9 * (readers if switch is fusednorm.patch else 1)


def test_a_modules_backward_hook_does_not_keep_the_output(kernels):
    model, x = Stack.with_input(kernels)
    fusednorm.patch(model, recompute=True)
    seen = []
    model.head.register_full_backward_hook(lambda *arguments: seen.append(arguments))
    assert step(model, x)[1:] == (5, 5) and len(seen) == 1


def test_random_blocks_have_the_same_bits(device):
    repeated = 0

    def story(seed, recomputes):
        nonlocal repeated
        choose = random.Random(seed)
        block, shapes = random_block(choose)
        dtype, switch = (
            choose.choice([BF16, FP32]),
            choose.choice([fusednorm.patch, fusednorm.fuse]),
        )
        autocasts, results = dtype is FP32 and choose.random() < 0.5, []
        model = Block(block).to(device, dtype)
        switch(model, recompute=recomputes)
        for _ in range(2):
            inputs = [
                torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes
            ]
            with torch.autocast(device, BF16, enabled=autocasts):
                loss = sum(out.float().cos().sum() for out in model(*inputs))
            with forward_launches() as launched:
                wanted = [*inputs, *model.parameters()]
                results += torch.autograd.grad(loss, wanted, allow_unused=True)
            repeated += len(launched)
        return results

    for seed in range(30):
        assert_changes_nothing(functools.partial(story, seed))
    assert repeated >= 30


def with_lora(build):
    model, inputs = build()
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config), inputs


LIBRARY_MODELS = {
    "qwen3": functools.partial(models.language, "qwen3"),
    "qwen3 with LoRA": functools.partial(with_lora, functools.partial(models.language, "qwen3")),
    "unet": models.unet,
    "wan": models.wan,
}


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_libraries_models_keep_less_and_have_the_same_bits(device, name):
    kept = {}

    def story(recomputes):
        model, inputs = models.on_device(LIBRARY_MODELS[name], device)
        fusednorm.fuse(model, recompute=recomputes)
        for _ in range(2):
            model.zero_grad()
            with memory_growth(device) as growth:
                out = models.output_of(model, inputs)
            models.backward(out)
            del out
        kept[recomputes] = growth.bytes
        return models.gradients(model)

    assert_changes_nothing(story)
    assert kept[True] < 0.95 * kept[False]
