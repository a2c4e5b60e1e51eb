"""A fused model behaves as a patched one does, whatever is done with it."""

import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import (
    checkpoint,
)

import fusednorm
from tests.fuse.checks import (
    WIDTH,
    Block,
    Layer,
    adds,
    assert_agree,
    assert_no_worse,
    count_fused,
    fused_and_original,
    results,
    stack,
)
from tests.patch import norms
from tests.support.calls import BF16
from tests.support.launches import kernels_must_run


def test_equal_blocks_share_one_program(device, programs):
    fused, original, report, x = stack(device, 12)
    assert_no_worse(fused, original, [x])
    assert len(programs) <= 2  # The first call also tries the sums that turn out to be of no use.
    assert report.places == {"0.norm": "add_rms_norm"}
    assert adds(fused, x) == 12


def test_the_first_call_has_the_bits_of_later_ones(device):
    fused, _, _ = fused_and_original(Layer(), device, BF16)
    x = torch.randn(2, 5, WIDTH, device=device, dtype=BF16)
    first, *later = (results(fused, [x]) for _ in range(3))
    assert_close(later, [first, first], rtol=0, atol=0)


def test_it_rewrites_and_reports_on_the_fallback():
    fused, original, report, x = stack("cpu")
    assert_close(fused(x), original(x))
    assert report.fused == {"add_rms_norm": 1}


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.norm = Layer(), Layer(), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(self.left(x) + self.right(x))


def test_a_lone_block_that_repeats_a_part(device):
    fused, original, report = fused_and_original(Twins(), device)
    x = torch.randn(2, WIDTH, device=device)
    assert_no_worse(fused, original, [x])
    assert adds(fused, x) == 3
    assert report.fused == {"add_rms_norm": 1, "add_layer_norm": 1}


def test_the_model_stays_the_same_and_unpatch_undoes_it(device):
    fused, original, _, x = stack(device)
    assert (repr(fused), list(fused.state_dict())) == (repr(original), list(original.state_dict()))
    fusednorm.patch(fused)
    fusednorm.fuse(fused)
    assert adds(fused, x) == 3
    assert [type(block) for block in fused] == [Layer] * 3
    fusednorm.unpatch(fused)
    for ours, theirs in zip(fused.modules(), original.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


def test_a_later_patch_leaves_it_fused_until_unpatch(device):
    fused, _, _, x = stack(device)
    fusednorm.patch(fused)
    assert adds(fused, x) == 3
    fusednorm.unpatch(fused)
    fusednorm.patch(fused)
    assert adds(fused, x) == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused(device, duplicate):
    fused, _, _, x = stack(device)
    expected = fused(x.requires_grad_())
    twin = duplicate(duplicate(fused))
    del fused
    assert adds(twin, x) == 3
    assert torch.equal(twin(x), expected)


@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_as_itself(device, duplicate):
    fused, original, _ = fused_and_original(Layer(), device)
    x, twins = torch.randn(5, WIDTH, device=device), [duplicate(fused), duplicate(original)]
    for twin in twins:
        twin._modules = twin._modules | {"out": nn.Tanh()}
    assert_agree(*(twin(x) for twin in twins))
    assert_agree(fused(x), original(x))
    assert adds(twins[0], x) == (duplicate is not copy.copy)


def test_nothing_waits_for_the_garbage_collector(device):
    fused, _, _, x = stack(device)
    checkpoint(fused, x.clone().requires_grad_(), use_reentrant=False).sum().backward()
    gc.collect()
    gc.disable()
    try:
        for run in (fused, functools.partial(checkpoint, fused, use_reentrant=False)) * 2:
            given = x.clone().requires_grad_()
            references = [weakref.ref(given), weakref.ref(run(given))]
            del given
            assert [reference() for reference in references] == [None, None]
        weight = weakref.ref(fused[0].mix.weight)
        del fused, run
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["1", "1.norm", "1.mix"])
@pytest.mark.parametrize("hook", [lambda m, a, out: out * 2, lambda m, a, out: out.tanh()])
def test_hooks_come_and_go(device, name, hook):
    fused, original, _, x = stack(device)
    fused(x)
    handles = [m.get_submodule(name).register_forward_hook(hook) for m in (fused, original)]
    assert_no_worse(fused, original, [x])
    assert adds(fused, x) == 3
    for handle in handles:
        handle.remove()
    assert_no_worse(fused, original, [x])


def test_a_fusion_that_a_hook_prevents_comes_back_without_it(device):
    fused, _, report, x = stack(device)
    handles = [layer.norm.register_forward_pre_hook(lambda m, a: a[0].tanh()) for layer in fused]
    assert adds(fused, x) == 0
    for handle in handles:
        handle.remove()
    assert (adds(fused, x), report.missed) == (3, {})


def test_a_backward_hook_beside_our_own_hook(device):
    model = Block(lambda m, x: m.ours(x + x.sin()))
    model.ours = fusednorm.RMSNorm(WIDTH, weight_offset=1.0)
    fused, original, _ = fused_and_original(model, device)
    x = torch.randn(5, WIDTH, device=device)
    assert_no_worse(fused, original, [x])
    for each in (fused, original):
        each.ours.register_full_backward_hook(lambda m, grads, _: (2 * grads[0],))
    assert_no_worse(fused, original, [x])


CHANGES = {
    "eps": lambda m, patcher: setattr(m[1].norm, "variance_epsilon", 50.0),
    "norm": lambda m, patcher: setattr(m[1], "norm", nn.Tanh()),
    "forward of an instance": lambda m, patcher: setattr(m[1].mix, "forward", torch.sin),
    "forward of a norm": lambda m, patcher: patcher.setattr(
        norms.Llama, "forward", lambda s, x: x.sin()
    ),
    "forward of a layer": lambda m, patcher: patcher.setattr(
        nn.Linear, "forward", lambda s, x: x.sin()
    ),
    "forward of a block": lambda m, patcher: patcher.setattr(
        Layer, "forward", lambda s, x: x.sin()
    ),
    "helper of a norm": lambda m, patcher: patcher.setattr(
        norms.Llama, "normed", lambda s, x: x.sin()
    ),
    "helper of an instance": lambda m, patcher: setattr(m[1].norm, "normed", torch.sin),
    "global": lambda m, patcher: patcher.setattr(norms, "rms", lambda x, *others: x.sin()),
    "weight": lambda m, patcher: setattr(
        m[1].norm, "weight", nn.Parameter(m[0].norm.weight[:1] * 1)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_capture_is_noticed(device, change, monkeypatch):
    fused, original, _, x = stack(device)
    before = fused(x)
    for model in (fused, original):
        CHANGES[change](model, monkeypatch)
    assert not torch.allclose(original(x), before)
    assert_close(fused(x), original(x), rtol=1e-3, atol=1e-3)


def test_an_eps_may_change_between_calls(device):
    fused, original, _ = fused_and_original(Layer(), device)
    for eps, length in ((1e-6, 5), (5.0, 5), (1e-6, 6), (9.0, 6)):
        fused.norm.variance_epsilon = original.norm.variance_epsilon = eps
        x = torch.randn(2, length, WIDTH, device=device)
        assert_close(fused(x), original(x), rtol=1e-3, atol=1e-3)


def test_autocast(device):
    fused, original, report, x = stack(device, 1)
    with torch.autocast(device, BF16):
        assert_no_worse(fused, original, [x])
        assert adds(fused, x) == 1
    assert not report.missed


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


@pytest.mark.parametrize("branch", [torch.sin, Cube.apply])
def test_second_derivatives(device, branch):
    fused, original, _ = fused_and_original(Block(lambda m, x: m.ln(x + branch(x))), device)
    x, found = torch.randn(5, WIDTH, device=device, requires_grad=True), []
    for model in (fused, original):
        [grad] = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), x))
    assert_close(*found, rtol=1e-3, atol=1e-3)


def test_inference_mode(device):
    fused, original, _, x = stack(device, 1)
    with torch.inference_mode():
        assert adds(fused, x) == 1
        assert_close(fused(x), original(x), rtol=1e-4, atol=1e-4)


def test_a_rewrite_that_raises_is_reported(device, monkeypatch):
    from fusednorm._fuse import growth

    monkeypatch.setattr(growth, "forwards", lambda site: 1 / 0)
    fused, original, report, x = stack(device)
    assert_no_worse(fused, original, [x])
    assert "ZeroDivisionError" in report.missed["0.norm"]


def test_a_bad_call_raises_its_own_error_and_spoils_nothing(device):
    fused, _, _, x = stack(device)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        fused(x[..., 1:])
    assert type(caught.value) is RuntimeError
    assert adds(fused, x) == 3


def test_other_tools_see_the_stock_model(device):
    fused, original, report, x = stack(device)
    fused(x)
    calls, seen = (report.fused_calls, report.patched_calls), []
    compiled = torch.compile(
        fused, backend=lambda graph, inputs: seen.append(graph.code) or graph, fullgraph=True
    )
    for model in (
        compiled,
        torch.export.export(fused, (x,)).module(),
        torch.fx.symbolic_trace(fused),
    ):
        assert_close(model(x), original(x), rtol=1e-4, atol=1e-4)
    assert "fusednorm" not in seen[0]
    assert (report.fused_calls, report.patched_calls) == calls
    assert_close(torch.vmap(fused)(x), original(x), rtol=1e-4, atol=1e-4)
    torch.compiler.reset()


def test_a_graph_break_around_a_block_leaves_it_to_the_compiler(device):
    fused, original, report, x = stack(device)

    def run(x):
        for layer in fused:
            torch._dynamo.graph_break()
            x = layer(x)
        return x

    assert_agree(torch.compile(run, backend="eager")(x), original(x))
    assert (report.fused_calls, report.patched_calls) == (0, 0)
    torch.compiler.reset()


def test_a_block_calls_a_function_that_is_compiled_whole(device):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def inner(y):
        return (2 - y.unflatten(-1, (2, -1))).split(1, -2)[0].norm(dim=-1) ** 2

    fused, original, _ = fused_and_original(Block(lambda m, x: inner(m.ln(x + x.sin()))), device)
    x = torch.randn(5, WIDTH, device=device)
    assert_no_worse(fused, original, [x])
    assert adds(fused, x) == 1
    torch.compiler.reset()


def test_a_fused_model_can_be_scripted(device):
    fused, original, _ = fused_and_original(Scriptable(), device)
    x = torch.randn(5, WIDTH, device=device)
    assert adds(fused, x) == 1
    assert_agree(torch.jit.script(fused)(x), original(x))


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + x.sin())


def test_torchs_encoder_keeps_its_fast_path(device):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH))
    fused, original, _ = fused_and_original(model, device)
    x = torch.randn(2, 5, WIDTH, device=device)
    assert adds(fused, x) == 4
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    with torch.no_grad():
        assert_agree(*(m.eval()(x, src_key_padding_mask=padding) for m in (fused, original)))


def test_threads_that_call_at_once():
    fused, original, report, _ = stack("cpu")
    inputs = [torch.randn(2, length, WIDTH) for length in range(2, 10)]
    with ThreadPoolExecutor(4) as threads:
        assert_close([*threads.map(fused, inputs)], [*map(original, inputs)])
    assert report.fused_calls == 24


@pytest.mark.parametrize("keeps", [False, True])
def test_channels_last(device, keeps):
    build = functools.partial(Block, lambda m, x: m.gn(x).relu())
    fused, original, _ = fused_and_original(build(), device, keep_channels_last=keeps)
    x = torch.randn(2, 3, 5, WIDTH, device=device).permute(0, 3, 1, 2)
    out, expected = fused(x), original(x)
    assert out.stride() == (x if keeps else expected).stride()
    assert_close(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("inductor", [False, True])
@pytest.mark.parametrize("earlier_length", [None, 3, 5], ids=["first call", "new size", "warm"])
def test_a_cuda_graph(device, earlier_length, inductor):
    block = Block(lambda m, x: m.linear(m.ln(x.sin()) * (1 + x[:, :1])).tanh() * 2)
    fused, original, _ = fused_and_original(block, device, inductor=inductor)
    x, graph = torch.randn(2, 5, WIDTH, device=device), torch.cuda.CUDAGraph()
    with torch.no_grad():
        original(x)
        if earlier_length:
            fused(x[:, :earlier_length].contiguous())
        with kernels_must_run() as names, torch.cuda.graph(graph):
            out = fused(x)
        x.normal_()
        graph.replay()
        assert_close(out, original(x), rtol=1e-3, atol=1e-3)
    assert count_fused(names, "modulate") == 1


@pytest.mark.gpu
def test_a_step_runs_on_the_stream_that_it_was_called_on(device):
    side = torch.cuda.Stream()

    def block(m, x, r):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            y = m.ln(x.sin() + r)
        torch.cuda.current_stream().wait_stream(side)
        return y.tanh()

    fused, original, _ = fused_and_original(Block(block), device)
    for _ in range(3):
        x, r = torch.randn(2, 64, WIDTH, device=device)
        assert_agree(fused(x, r), original(x, r))
    assert adds(fused, x, r) == 1
