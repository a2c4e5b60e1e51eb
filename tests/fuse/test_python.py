"""A block's own Python means what it meant."""

import copy
import ctypes
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusednorm
from tests.fuse.checks import (
    WIDTH,
    Block,
    Layer,
    adds,
    assert_agree,
    assert_no_worse,
    assert_same_story,
    fused_and_original,
    stack,
)


class Mixer(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), choose(self)

    def local(self, x):
        return x.roll(1, 0)

    def wide(self, x):
        return x.flip(0)

    def forward(self, x):
        return self.norm(x + self.mix(x))


CALLABLES = {
    "methods": lambda i: lambda block: block.local if i % 2 else block.wide,
    "defaults": lambda i: lambda block: lambda x, i=i: x.roll(i, 0),
    "builtins": lambda i: lambda block: [torch.Tensor.sin, torch.Tensor.tanh][i % 2],
}


@pytest.mark.parametrize("name", CALLABLES)
def test_equal_blocks_that_hold_different_callables(device, name):
    model = nn.Sequential(*[Mixer(CALLABLES[name](index)) for index in range(4)])
    fused, original, _ = fused_and_original(model, device)
    x = torch.randn(5, WIDTH, device=device)
    assert_same_story(fused, original, lambda model: model(x))
    assert adds(fused, x) == 4


def test_changes_after_the_first_call_are_followed(device, monkeypatch):
    class Processor:
        def __call__(self, x):
            return x.sin()

    def block(m, x, given):
        return m.ln(x + processor(given(x)) * float(os.environ["FUSEDNORM_TEST_SCALE"]))

    processor, given = Processor(), nn.Tanh()
    fused, original, _ = fused_and_original(Block(block), device)
    x = torch.randn(5, WIDTH, device=device)
    for change in (
        lambda: monkeypatch.setenv("FUSEDNORM_TEST_SCALE", "2"),
        lambda: setattr(Processor, "__call__", lambda self, x: x.cos()),
        lambda: given.register_forward_hook(lambda m, a, out: out * 3),
        lambda: monkeypatch.setenv("FUSEDNORM_TEST_SCALE", "5"),
    ):
        change()
        assert_same_story(fused, original, lambda model: model(x, given))
        assert adds(fused, x, given) == 1


def test_side_effects_happen_once_and_in_order(device, capsys):
    def block(m, x):
        h = x + m.linear(x)
        print("between")
        m.calls += 1
        return m.ln(h) * float(np.random.randn())

    fused, original, _ = fused_and_original(Block(block), device)
    x = torch.randn(5, WIDTH, device=device)
    fused.calls = original.calls = 0

    def story(model):
        np.random.seed(0)
        return model(x), model.calls, np.random.rand(), capsys.readouterr().out

    assert_same_story(fused, original, story)
    assert adds(fused, x) == 1


def settings(device):
    modes = torch.overrides._get_current_function_mode_stack()
    attention = torch.backends.cuda.flash_sdp_enabled()
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device),
        attention,
        modes,
        sys.getprofile(),
    )


@pytest.mark.parametrize("error", [IndexError, KeyboardInterrupt])
@pytest.mark.parametrize("context", ["no_grad", "autocast", "sdpa_kernel"])
def test_an_exception_leaves_no_mode_switched(device, context, error, capfd):
    contexts = {
        "no_grad": torch.no_grad,
        "autocast": lambda: torch.autocast(device, torch.bfloat16),
        "sdpa_kernel": lambda: sdpa_kernel(SDPBackend.MATH),
    }

    def block(m, x, index):
        with contexts[context]():
            m.kept = m.ln(x + m.linear(x))
            if error is KeyboardInterrupt and index[0]:
                raise error
            return m.kept.cpu().index_select(0, index)

    fused, original, _ = fused_and_original(Block(block), device)
    x, before = torch.randn(5, WIDTH, device=device), settings(device)
    fused(x, torch.tensor([0]))
    for model in (fused, original):
        with pytest.raises(error):
            model(x, torch.tensor([7]))
    assert settings(device) == before
    assert type(fused.kept) is torch.Tensor
    assert_agree(fused.kept.float(), original.kept.float())
    assert not capfd.readouterr().err


@pytest.mark.parametrize("fails", [lambda x: x @ x, lambda x: x + x.mT, lambda x: x.view(7, -1)])
def test_except_catches_where_it_did(device, fails):
    def block(m, x):
        y = m.ln(x + x.sin())
        try:
            return fails(y)
        except RuntimeError:
            return y

    fused, original, _ = fused_and_original(Block(block), device)
    for rows in (WIDTH, 5, WIDTH, 5):
        x = torch.randn(rows, WIDTH, device=device)
        assert_agree(fused(x), original(x))
        assert adds(fused, x) == 1


def test_a_failed_assert_is_an_assertion_error(device):
    # Pytest would rewrite an assert in this file into something that is no assert.
    exec(
        "def checked(x):\n    assert torch.isfinite(x).all()\n    return x",
        scope := {"torch": torch},
    )
    block = Block(lambda m, x: scope["checked"](m.ln(x + x.sin())))
    fused, _, _ = fused_and_original(block, device)
    x = torch.randn(5, WIDTH, device=device)
    assert adds(fused, x) == 1
    with pytest.raises(AssertionError):
        fused(x * torch.inf)
    assert adds(fused, x) == 1


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


@torch.jit.script
def scripted(x):
    return x.sin()


def in_a_thread(x):
    found = []
    thread = threading.Thread(target=lambda: found.append(x.sin()))
    thread.start()
    thread.join()
    return found[0]


def without_torch_function(x):
    with torch._C.DisableTorchFunction():
        return x.sin() + torch.cos(x)


def with_an_attribute(x):
    x.note = 2
    return x.sin() * x.note


READERS = {
    "function": Doubles.apply,
    "TorchScript": scripted,
    "thread": in_a_thread,
    "operator": torch.ops.aten.sin.default,
    "compiled": torch.compile(lambda x: x.sin() * 2, backend="eager", fullgraph=True),
    "vmap": torch.vmap(torch.sin),
    "no torch function": without_torch_function,
    "attribute": with_an_attribute,
    "copy": lambda x: x * copy.deepcopy(x.detach()),
    "numpy": lambda x: x * x.new_tensor(x.detach().cpu().numpy()),
    "text": lambda x: x * len(f"{x.shape} {x.dtype} {len(x)} {x.grad_fn is None} {x.stride()}"),
    "iteration": lambda x: torch.stack([row.sin() for row in x]),
    "isinstance": lambda x: (
        x * (isinstance(x, torch.Tensor) + 2 * isinstance(x, nn.Parameter | tuple))
    ),
    "C++": lambda x: torch.as_tensor(x).sin(),
}


@pytest.mark.parametrize("what", ["sum", "norm", "skipped"])
@pytest.mark.parametrize("reader", READERS)
def test_any_code_may_read_an_intermediate(device, reader, what):
    def block(m, x):
        y = m.ln(h := x + m.linear(x))
        out = m.linear(y * (1 + x[:1]))
        return out + READERS[reader]({"sum": h, "norm": m.rms(h + out), "skipped": y}[what])

    fused, original, _ = fused_and_original(Block(block), device)
    x = torch.randn(5, WIDTH, device=device)
    assert_no_worse(fused, original, [x])
    with torch.no_grad():
        assert_same_story(fused, original, lambda model: model(x))
    assert adds(fused, x) >= 1


def through_numpy(x):
    """NumPy's own C code writes to the tensor, which no mode sees."""
    array = x.numpy()
    return lambda: array.fill(1.0)


WRITERS = {
    "method": lambda x: x.zero_,
    "view": lambda x: lambda: x[0].mul_(3),
    "out": lambda x: lambda: torch.sin(x, out=x),
    "inplace": lambda x: lambda: F.relu(x, inplace=True),
    "operator": lambda x: lambda: torch.ops.aten.sin_(x),
    "data": lambda x: lambda: setattr(x, "data", x.data * 3),
    "foreach": lambda x: lambda: torch._foreach_mul_([x], 3),
    "numpy": through_numpy,
}


@pytest.mark.parametrize("writer", WRITERS)
@torch.no_grad()
def test_a_step_reads_its_input_before_a_later_write(writer):
    def block(m, x, r):
        write = WRITERS[writer](r := r.clone())
        h = x + r
        write()
        return m.ln(h), r

    fused, original, _ = fused_and_original(Block(block), "cpu")
    x, r = torch.randn(2, 5, WIDTH)
    assert_same_story(fused, original, lambda model: model(x, r))


@torch.no_grad()
def test_an_extension_may_write_in_a_block_of_a_model_with_a_norm_of_its_own():
    x, r = torch.randn(2, WIDTH), torch.empty(2, WIDTH)
    # Torch does not know of this array, as it would not of an extension's pointer.
    array = np.ctypeslib.as_array((ctypes.c_float * r.numel()).from_address(r.data_ptr()))

    def block(m, x):
        h = x + r
        array.fill(0)
        return m.ln(h)

    def story(model):
        r.normal_()
        return model(x)

    model = nn.Sequential(Block(block), Block(block), nn.LayerNorm(WIDTH))
    assert_same_story(*fused_and_original(model, "cpu")[:2], story)


@torch.no_grad()
def test_a_sum_in_place_is_seen_by_every_alias(device):
    def block(m, x):
        h = m.linear(x)
        alias = h[0]
        h += x
        x += m.ln(h)
        return m.rms(x), alias

    fused, original, _ = fused_and_original(Block(block), device)
    start = torch.randn(2, 5, WIDTH, device=device)

    def story(model):
        address = (x := start.clone()).data_ptr()
        return model(x), x, x.data_ptr() == address

    assert_same_story(fused, original, story)


def test_a_step_keeps_the_settings_that_it_was_called_under(device):
    def block(m, x):
        with torch.no_grad():
            constant = m.rms(x) * 2
        with torch.autocast(device, torch.bfloat16):
            narrow = m.conv(x[..., None, None])
        return m.ln(x + constant), constant, narrow.flatten(1)

    fused, original, _ = fused_and_original(Block(block), device)
    x = torch.randn(5, WIDTH, device=device, requires_grad=True)

    def story(model):
        with torch.no_grad():
            model.conv.weight += 0.25  # Autocast must not have kept the earlier weight.
        return [(out, out.requires_grad, out.dtype) for out in model(x)]

    assert_same_story(fused, original, story)


def test_a_lazy_module(device):
    model = nn.Sequential(Layer(), Layer())
    for layer in model:
        layer.mix = nn.LazyLinear(WIDTH)
    fusednorm.fuse(model.to(device))
    assert adds(model, torch.randn(5, WIDTH, device=device)) == 2


def test_a_call_under_a_strict_stance_spoils_nothing(device):
    fused, original, _, x = stack(device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agree(fused(x), original(x))
    assert adds(fused, x) == 3


_IN_A_FRESH_PROCESS = """
import sys, torch, fusednorm
{preparation}
from tests.fuse.checks import Layer
model, x = torch.nn.Sequential(Layer(), Layer()), torch.randn(5, 32)
expected, report = model(x), fusednorm.fuse(model, inductor={inductor})
torch.testing.assert_close(model(x), expected)
assert torch.distributions.Distribution._validate_args
print(report)
"""


@pytest.mark.parametrize(
    ("preparation", "inductor", "expected"),
    [
        ("", False, "2 fused"),
        ("del torch._C._swap_tensor_impl", False, "not supported"),
        ("torch.compile = None", False, "2 fused"),
        ("torch.compile = None", True, "Inductor did not compile"),
    ],
)
def test_a_process_is_left_as_it_was_whatever_torch_lacks(preparation, inductor, expected):
    script = _IN_A_FRESH_PROCESS.format(preparation=preparation, inductor=inductor)
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert expected in done.stdout
