"""Whatever autograd is asked about a fused block, it answers as for the stock one."""

import pytest
import torch
import torch.nn.functional as F

from fusednorm._build import extension as build
from tests.fuse.checks import (
    WIDTH,
    Block,
    adds,
    assert_same_story,
    count_fused,
    fused_and_original,
    parameter_gradients,
    stack,
)
from tests.fuse.spellings import rms
from tests.support.calls import BF16
from tests.support.launches import kernels_must_run, recorded_launches


def test_dropout_has_the_stock_mask(device):
    fused, original, _ = fused_and_original(
        Block(lambda m, x: m.ln(x + F.dropout(m.linear(x)))), device
    )
    x = torch.randn(5, WIDTH, device=device)
    assert_same_story(fused, original, lambda model: (model(x), torch.rand(3, device=device)))
    assert adds(fused, x) == 1


def test_parameters_may_be_unfrozen_and_cast(device):
    fused, original, _, x = stack(device)

    def story(model):
        (out := model(x)).square().sum().backward()
        return out, parameter_gradients(model)

    for model in (fused, original):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("norm" in name)
    assert_same_story(fused, original, story)
    for model in (fused, original):
        model.requires_grad_(True)
    assert_same_story(fused, original, story)
    for model in (fused, original):
        model[2].norm.weight.data = model[2].norm.weight.data.double()
        model[2].out.double()
    assert_same_story(fused, original, story)


def with_intermediates(m, x):
    """It stores the one that `m.stores` names, after the rewrite has run."""
    branch = m.linear(x) * m.gamma
    total = x + branch
    normed = m.bare(total)
    out = total + m.linear(normed * (1 + x[:, :1])).tanh()
    m.stored = {"branch": branch, "sum": total, "norm": normed}.get(m.stores)
    return out


@pytest.mark.parametrize("inductor", [False, True])
@pytest.mark.parametrize("name", ["branch", "sum", "norm"])
def test_an_intermediate_that_escapes_has_its_whole_gradient(device, name, inductor):
    check_escape(device, name, inductor)


@pytest.mark.parametrize("name", ["branch", "sum", "norm"])
def test_so_it_has_without_the_extension(monkeypatch, name):
    monkeypatch.setattr(build, "loaded", None)
    check_escape("cpu", name, inductor=False)


def check_escape(device, name, inductor):
    fused, original, _ = fused_and_original(Block(with_intermediates), device, inductor=inductor)
    x = torch.randn(2, 5, WIDTH, device=device)
    fused.stores = None
    for _ in range(3):  # The block has long stopped exploring when the first one escapes.
        fused(x).sum().backward()

    def story(model):
        model.stores = name
        loss = model(x).square().sum() + model.stored.sin().sum()
        [asked] = torch.autograd.grad(loss, model.stored, retain_graph=True)
        model.stored.retain_grad()
        loss.backward()
        return model.stored, asked, model.stored.grad, parameter_gradients(model)

    assert_same_story(fused, original, story)


def test_a_sum_that_is_returned_keeps_its_one_forward_kernel(device):
    fused, original, _ = fused_and_original(
        Block(lambda m, x: (m.ln(h := x + m.linear(x)), h)), device
    )
    x = torch.randn(5, WIDTH, device=device)

    def story(model):
        out, h = model(x)
        return torch.autograd.grad(out.sin().sum() + h.cos().sum(), [h, model.linear.weight])

    assert_same_story(fused, original, story)
    assert adds(fused, x) == 1


def test_a_sum_that_stays_inside_has_one_backward_kernel(device):
    fused, _, _, x = stack(device, 1)
    for _ in range(2):
        out = fused(x)
        with kernels_must_run() as names:
            out.sum().backward()
        assert ["add" in name for name in names if "backward" in name] == [True]


def test_a_hook_on_a_sum_sees_its_whole_gradient(device):
    def block(m, x):
        out = m.linear(m.ln(h := x + m.linear(x)))
        h.register_hook(m.seen.append)
        return h + out

    fused, original, _ = fused_and_original(Block(block), device)
    x = torch.randn(5, WIDTH, device=device)

    def story(model):
        model.seen = []
        model(x).square().sum().backward()
        return model.seen

    assert_same_story(fused, original, story)


def test_a_second_derivative_through_a_late_escape(device):
    fused, original, _ = fused_and_original(Block(with_intermediates), device)
    x = torch.randn(2, 5, WIDTH, device=device, requires_grad=True)

    def story(model):
        model.stores = "sum"
        [grad] = torch.autograd.grad(model(x).sin().sum(), model.stored, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, model.gamma])

    assert_same_story(fused, original, story)


SAVE_WHAT_STOCK_DOES_NOT = {
    "widening cast": lambda m, x: m.bare(x.float()).to(x.dtype),
    "widening norm": lambda m, x: F.silu(m.llama(x)),
    "written out": lambda m, x: rms(x.float()).to(x.dtype),
    "pre_bias": lambda m, x: m.ln(x + m.gamma),
    "modulation": lambda m, x: m.ln(m.gamma.expand_as(x) * 1) * (1 + x),
    "gate": lambda m, x: m.ln(m.gamma.expand_as(x) * 1) * x.sigmoid(),
}


@pytest.mark.parametrize("hooks", [None, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("name", SAVE_WHAT_STOCK_DOES_NOT)
def test_the_caller_may_add_to_the_blocks_input(device, name, hooks):
    fused, original, report = fused_and_original(
        Block(SAVE_WHAT_STOCK_DOES_NOT[name]), device, BF16
    )
    start = torch.randn(2, 5, WIDTH, device=device).to(BF16)

    def gradient(model):
        leaf = start.clone().requires_grad_()
        x = leaf * 1
        with hooks() if hooks else torch.enable_grad():
            x += model(x)
        return torch.autograd.grad(x.float().square().sum(), leaf)[0].float()

    wanted = gradient(original)
    for _ in range(3):
        with kernels_must_run():
            assert (gradient(fused) - wanted).norm() <= 0.02 * wanted.norm()
    assert report.fused


def test_a_write_that_stock_refuses_is_refused(device):
    fused, original, _ = fused_and_original(Block(lambda m, x: F.silu(m.ln(x))), device)
    for model in (original, fused, fused, fused):
        x = torch.randn(5, WIDTH, device=device, requires_grad=True) * 1
        x += model(x)
        with pytest.raises(RuntimeError, match="in.?place"):
            x.sum().backward()


def test_a_hook_may_keep_the_tensors_that_are_saved(device):
    fused, original, _, x = stack(device)

    def story(model):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            out = model(x)
        out.square().sum().backward()
        return parameter_gradients(model)

    assert_same_story(fused, original, story)


def test_compiled_autograd(device):
    def function(m, x):
        scaled = x * m.gamma  # Its gradient comes only from within the fused steps.
        total = m.linear(x) + scaled * x
        return m.linear(m.ln(total))

    fused, original, _ = fused_and_original(Block(function), device)
    x = torch.randn(2, 5, WIDTH, device=device)

    def story(model):
        with torch._dynamo.config.patch(compiled_autograd=True), recorded_launches() as names:
            loss = model(x).square().sum()
            torch.compile(loss.backward, backend="eager")()
        assert count_fused(names) == (model is fused)
        return parameter_gradients(model)

    assert_same_story(fused, original, story)
    torch.compiler.reset()


def test_an_input_that_needs_no_gradient_may_be_overwritten_after_its_norm(device):
    def block(m, x):
        x = x.cos()
        out = m.linear(F.silu(m.llama(x)))
        x.zero_()
        return out

    fused, original, _ = fused_and_original(Block(block), device)
    x = torch.randn(5, WIDTH, device=device)

    def story(model):
        model(x).square().sum().backward()
        return parameter_gradients(model)

    assert_same_story(fused, original, story)
