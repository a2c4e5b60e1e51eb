"""A fused model behaves as a patched one does, whatever is done with it."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fusednorm
from tests.fuse.checks import WIDTH, Block, Layer, assert_no_worse, check, fused_and_original
from tests.patch import norms
from tests.support.calls import BF16
from tests.support.launches import kernels_must_run


def stack(device, depth=3, **options):
    model = nn.Sequential(*[Layer() for _ in range(depth)])
    return *fused_and_original(model, device, **options), torch.randn(2, 5, WIDTH, device=device)


def adds(model, x):
    """How many fused adds a call makes, once it has been captured."""
    model(x)
    with kernels_must_run() as names:
        model(x)
    return sum("add" in name for name in names)


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_equal_blocks_share_one_graph(device):
    fused, original, report, x = stack(device, 12)
    before = graphs()
    assert_no_worse(fused, original, [x])
    assert graphs() - before == 1
    assert str(report) == "fusednorm: fused 1, missed 0\n  fused 0.norm: add_rms_norm"
    assert adds(fused, x) == 12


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


@pytest.mark.parametrize("listed", [False, True])
def test_listing_a_lone_module_makes_it_the_block(listed):
    module, x = Twins(), torch.randn(2, WIDTH)
    expected = module(x)
    report = fusednorm.fuse(nn.ModuleList([module]) if listed else module)
    assert_close(module(x), expected)
    assert ("add_layer_norm" in report.fused) == listed


def test_the_model_stays_the_same_and_unpatch_undoes_it(device):
    fused, original, _, x = stack(device)
    assert (repr(fused), list(fused.state_dict())) == (repr(original), list(original.state_dict()))
    fusednorm.patch(fused)
    fusednorm.fuse(fused)
    assert adds(fused, x) == 3
    fusednorm.unpatch(fused)
    assert [type(m) for m in fused.modules()] == [type(m) for m in original.modules()]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused(device, duplicate):
    fused, _, _, x = stack(device)
    expected, before = fused(x.requires_grad_()), graphs()
    twin = duplicate(fused)
    assert adds(twin, x) == 3
    assert graphs() - before == 1
    assert torch.equal(twin(x), expected)


def test_hooks_come_and_go(device):
    fused, original, report, x = stack(device)
    fused(x)
    for name, left in (("1", 3), ("1.norm", 2)):
        handles = [
            m.get_submodule(name).register_forward_hook(lambda m, a, out: out * 2)
            for m in (fused, original)
        ]
        assert adds(fused, x) == left
        assert_no_worse(fused, original, [x])
        for handle in handles:
            handle.remove()
    assert "has a hook" in report.missed["0"]
    assert adds(fused, x) == 3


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


def test_an_eps_that_dynamo_has_made_symbolic_is_guarded(device):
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


def test_a_graph_break_runs_the_block_once_as_patched(device, capsys):
    def block(m, x):
        print("ran")
        return m.ln(x + m.linear(x))

    fused, original, report = fused_and_original(Block(block), device)
    x = torch.randn(5, WIDTH, device=device)
    assert adds(fused, x) == 0
    assert capsys.readouterr().out == "ran\n" * 2
    assert "runs as patched" in report.missed["(the model)"]
    assert_no_worse(fused, original, [x])


def test_the_recompile_limit_is_silent(device, caplog):
    fused, original, report = fused_and_original(
        Block(lambda m, x, name: m.ln(x + x * len(name) * x.cos())), device
    )
    x = torch.randn(5, WIDTH, device=device)
    for length in range(1, 12):
        assert_close(fused(x, "a" * length), original(x, "a" * length))
    assert "recompile limit" in report.missed["(the model)"]
    assert not [
        record
        for record in caplog.records
        if record.levelname == "WARNING" and "dynamo" in record.name
    ]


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


def test_dynamos_settings_and_other_tools_are_left_alone(device):
    settings = torch._dynamo.config.get_config_copy()
    fused, original, _, x = stack(device)
    fused(x)
    assert torch._dynamo.config.get_config_copy() == settings
    seen = []
    compiled = torch.compile(
        fused, backend=lambda graph, inputs: seen.append(graph.code) or graph, fullgraph=True
    )
    for model in (
        compiled,
        torch.export.export(fused, (x,)).module(),
        torch.fx.symbolic_trace(fused),
        torch.vmap(fused),
    ):
        assert_close(model(x), original(x), rtol=1e-4, atol=1e-4)
    assert "fusednorm" not in seen[0]


def test_threads_that_capture_at_once():
    settings = torch._dynamo.config.get_config_copy()
    fused, original, _, _ = stack("cpu")
    inputs = [torch.randn(2, length, WIDTH) for length in range(2, 10)]
    with ThreadPoolExecutor(4) as threads:
        assert_close([*threads.map(fused, inputs)], [*map(original, inputs)])
    assert torch._dynamo.config.get_config_copy() == settings


def test_inductor_takes_the_rest(device):
    def block(m, x, scale, image):
        return m.llama(x + x.sin()), m.ln(x) * (1 + scale), m.gn(image).relu()

    fused, original, report = fused_and_original(Block(block), device, inductor=True)
    shapes = [(2, 5, WIDTH), (2, 1, WIDTH), (2, WIDTH, 3, 3)]
    with torch._inductor.config.patch(compile_threads=1):
        assert_no_worse(fused, original, [torch.randn(shape, device=device) for shape in shapes])
    assert (report.fused, report.missed) == ({"adaln_modulate": 1, "group_norm": 1}, {})


@pytest.mark.parametrize("keeps", [False, True])
def test_channels_last(device, keeps):
    build = functools.partial(Block, lambda m, x: m.gn(x).relu())
    fused, original, _ = fused_and_original(build(), device, keep_channels_last=keeps)
    x = torch.randn(2, 3, 5, WIDTH, device=device).permute(0, 3, 1, 2)
    out, expected = fused(x), original(x)
    assert out.stride() == (x if keeps else expected).stride()
    assert_close(out, expected)


@pytest.mark.gpu
def test_a_cuda_graph(device):
    fused, original, _, x = stack(device)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        fused(x)
        with kernels_must_run() as names, torch.cuda.graph(graph):
            out = fused(x)
        x.normal_()
        graph.replay()
        assert_close(out, original(x), rtol=1e-3, atol=1e-3)
    assert all("add" in name for name in names)
