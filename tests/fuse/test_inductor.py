"""`inductor=True` compiles the cheap operations that no kernel of ours takes in."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.fuse.checks import (
    WIDTH,
    Block,
    assert_no_worse,
    assert_same_story,
    fused_and_original,
    parameter_gradients,
    results,
    stack,
)
from tests.support.memory import pytorch_activity


@pytest.fixture(autouse=True)
def _one_compiler_thread():
    from torch._inductor import config

    with config.patch(compile_threads=1):
        yield


def test_inductor_takes_the_rest(device):
    def block(m, x, scale, image):
        return m.llama(x + x.sin()), m.ln(x) * (1 + scale), m.gn(image).relu()

    fused, original, report = fused_and_original(Block(block), device, inductor=True)
    shapes = [(2, 5, WIDTH), (2, 1, WIDTH), (2, WIDTH, 3, 3)]
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    assert_no_worse(fused, original, inputs)
    assert (report.fused, report.missed) == ({"adaln_modulate": 1, "group_norm": 1}, {})
    with pytorch_activity(device) as activity:
        results(fused, inputs)
    assert {"aten::sin", "aten::cos"}.isdisjoint(activity.work)


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_lengths_with_dropout_before_one_backward(device, reentrant):
    def block(m, x):
        return m.llama(x + F.dropout(x.sin() * m.gamma)).cos()

    fused, original, report = fused_and_original(Block(block), device, inductor=True)
    inputs = [torch.randn(2, n, WIDTH, device=device, requires_grad=True) for n in (5, 3)]

    def story(model):
        outputs = [checkpoint(model, x, use_reentrant=reentrant) for x in inputs]
        sum(out.square().sum() for out in outputs).backward()
        return outputs, parameter_gradients(model)

    assert_same_story(fused, original, story)
    assert not report.missed


def test_a_call_that_may_not_compile_spoils_no_later_one(device):
    fused, original, report, x = stack(device, 1, inductor=True)

    def story(model):
        with torch.no_grad():
            return model(x)

    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_story(fused, original, story)
    assert_same_story(fused, original, story)
    with pytorch_activity(device) as activity:
        story(fused)
    assert "aten::tanh" not in activity.work and not report.missed


def test_nothing_is_compiled_where_our_kernels_leave_no_passes_to_merge(device, monkeypatch):
    from fusednorm._fuse import inductor

    def block(m, x, scale):
        x = x + m.linear(F.gelu(m.linear(m.ln(x) * (1 + scale))))
        h = m.linear(m.llama(x))
        return x + scale * m.linear(F.silu(h) * m.linear(x))

    monkeypatch.setattr(inductor, "Compiler", None)
    fused, original, report = fused_and_original(Block(block), device, inductor=True)
    shapes = [(2, 5, WIDTH), (2, 1, WIDTH)]
    assert_no_worse(fused, original, [torch.randn(shape, device=device) for shape in shapes])
    assert report.fused.keys() >= {"adaln_modulate", "gated_activation"}
