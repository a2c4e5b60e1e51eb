"""Blocks that write in place, change modes, nest checkpoints or return views mean what they did."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusednorm
from tests.fuse.checks import (
    WIDTH,
    Block,
    adds,
    assert_same_story,
    fused_and_original,
    parameter_gradients,
)

aten = torch.ops.aten
checkpointed = functools.partial(checkpoint, use_reentrant=False)


def directly(model, *inputs):
    return model(*inputs)


def on_the_cpu(model, *inputs):
    with torch.autograd.graph.save_on_cpu():
        return model(*inputs)


def selectively(*saved):
    contexts = functools.partial(create_selective_checkpoint_contexts, list(saved))
    return functools.partial(checkpointed, context_fn=contexts)


def two_inputs(device):
    return [torch.randn(2, 5, WIDTH, device=device, requires_grad=True) for _ in range(2)]


def add_without_gradient(m, x, r):
    h = m.linear(x)
    with torch.no_grad():
        h += r
    return m.ln(h)


def straight_through(m, x, r):
    h = m.linear(x)
    with torch.no_grad():
        h.add_(h.sign() - h)
    return m.ln(x + h)


def new_data(m, x, r):
    h = x + r
    out = m.linear(m.bare(h) * (1 + r))
    h.data = h.data * 2
    return h + out.detach()  # Torch's own backward through the norm would read the new data.


def activation_between_norms(m, x, r):
    return m.ln(F.silu(m.gn(F.relu(x).mT).mT))


def long_loop(m, x, r):
    for _ in range(400):
        x = x + 0.01 * (r - x)
    return m.ln(x)


def write_to_a_part(m, x, r):
    y = m.ours(x)
    y[0] += 1
    return y.sin()


def write_after_a_bias(m, x, r):
    h = m.linear(x)
    y = m.ln(h + m.gamma)
    h.mul_(2)
    return y * h.sin()


def write_to_a_term_of_a_held_sum(m, x, r):
    x = x * 1
    h = x + m.gamma
    y = m.ln(h)
    x.mul_(2)
    return (y + h) * x.sin()


def constant_factor(m, x, r):
    with torch.no_grad():
        factor = (r * 2 + 1).tanh()
    return m.linear(m.ln(m.linear(x) * factor + r).sin() * x + x).sin()


def our_function_twice(m, x, r):
    def norm(y):
        return fusednorm.rms_norm(y, WIDTH, m.gamma)

    return checkpointed(lambda y: m.linear(norm(y)), norm(x))


def viewed_norm(m, x, r):
    y = m.ln(x + r)
    return m.linear(y.view(-1, WIDTH))


def adaln(m, x, r):
    return m.linear(m.bare(x) * (1 + r[:, :1]) + r[:, 1:2])


BLOCKS = {
    "add without gradient": (add_without_gradient, directly),
    "straight through": (straight_through, directly),
    "new data": (new_data, directly),
    "activation between norms": (activation_between_norms, directly),
    "NumPy scalar": (lambda m, x, r: np.sqrt(WIDTH) * m.ln(x + r), directly),
    "long loop": (long_loop, directly),
    "module in and outside a checkpoint": (
        lambda m, x, r: checkpointed(m.ours, m.ours(x)),
        directly,
    ),
    "function in and outside a checkpoint": (our_function_twice, directly),
    "write to a part": (write_to_a_part, checkpointed),
    "write after a bias": (write_after_a_bias, checkpointed),
    "write after a bias, offloaded": (write_after_a_bias, on_the_cpu),
    "write to a term": (write_to_a_term_of_a_held_sum, checkpointed),
    "selective, constant": (constant_factor, selectively(aten.addmm.default)),
    "selective, saving products": (constant_factor, selectively(aten.mul.Tensor)),
    "selective, saving sums": (constant_factor, selectively(aten.add.Tensor)),
    "selective, view": (viewed_norm, selectively(aten.addmm.default)),
    "selective, adaLN": (adaln, selectively(aten.addmm.default)),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_values_and_gradients_are_the_originals(device, name):
    function, call = BLOCKS[name]
    fused, original, _ = fused_and_original(Block(function), device)

    def story(model):
        x, r = two_inputs(device)
        out = call(model, x * 1, r * 1)
        out.backward(torch.randn_like(out))
        return out, x.grad, r.grad, parameter_gradients(model)

    assert_same_story(fused, original, story, times=4)


def view_of_a_sum(m, x, r):
    view = (h := x + r).view(-1, WIDTH)
    return view, m.linear(m.ln(view)) + h.view(-1, WIDTH)


def view_of_a_view(m, x, r):
    h = x + r
    view = h[:]
    return view, m.ln(view.reshape(-1, WIDTH)).tanh()


def view_between_convolutions(m, x, r):
    tokens = m.conv(r.mT[..., None]).squeeze(-1).mT
    view = tokens[:]
    return view, m.gn(m.conv(view.reshape(-1, WIDTH, 1, 1))).reshape(view.shape).tanh()


def view_before_a_write(m, x, r):
    h = x * r
    view = h.view(2, 5, WIDTH)
    return view, F.relu(h, inplace=True)


@pytest.mark.parametrize(
    "function", [view_of_a_sum, view_of_a_view, view_between_convolutions, view_before_a_write]
)
def test_a_returned_view_has_its_whole_gradient(device, monkeypatch, function):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fused, original, _ = fused_and_original(Block(function), device)

    def story(model):
        view, out = model(*two_inputs(device))
        return torch.autograd.grad(out.sin().sum() + view.sum(), view)

    assert_same_story(fused, original, story)


@dataclasses.dataclass
class Box:
    x: torch.Tensor


def test_the_caller_may_update_an_arguments_field_or_a_buffer(device):
    block = Block(lambda m, box: m.bare(box.x + m.gamma) + m.bare(box.x) * (1 + m.scale))
    fused, original, _ = fused_and_original(block, device)

    def story(model):
        x, _ = two_inputs(device)
        model.scale, box = torch.randn(2, 1, WIDTH, device=device), Box(x * 1)
        out = model(box)
        model.scale.mul_(0.9)
        return torch.autograd.grad(out.sin().sum(), x)

    assert_same_story(fused, original, story)


def test_numpy_may_start_to_write_in_a_later_call():
    def function(m, x, writes):
        array = np.arange(WIDTH, dtype=np.float32)
        h = x + torch.from_numpy(array)
        if writes:
            array.fill(0)
        return m.ln(h)

    fused, original, _ = fused_and_original(Block(function), "cpu")
    for writes in (False, True):
        assert_same_story(fused, original, lambda model, w=writes: model(torch.randn(5, WIDTH), w))


@pytest.mark.parametrize("rows", [slice(0), slice(1)], ids=["empty", "broadcast"])
def test_an_odd_first_call_costs_no_later_fusion(device, rows):
    fused, _, _ = fused_and_original(Block(lambda m, x, r: m.ln(x + r)), device)
    x = torch.randn(2, 5, WIDTH, device=device)
    fused(x[rows] if rows.stop == 0 else x, x[rows].clone())
    assert adds(fused, x, x.clone()) == 1
