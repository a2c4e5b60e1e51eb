"""Nothing else in a user's stack changes when a model is patched."""

import copy
import inspect
import io
import pickle
import pickletools
import random

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fusednorm
from tests.patch import norms
from tests.patch.checks import assert_fused_and_same, patched_and_original, randomised
from tests.patch.norms import WIDTH
from tests.support.launches import kernels_must_run, recorded_launches


def small_model():
    return nn.Sequential(norms.Llama(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))


@pytest.fixture
def x(device):
    return torch.randn(3, 5, WIDTH, device=device)


@pytest.fixture
def models(device):
    return patched_and_original(small_model(), device)


def assert_unpatched(model, x):
    with recorded_launches() as launches:
        model(x)
    assert not launches


def test_modules_parameters_attributes_and_names_are_kept():
    model = small_model()
    model[2].weight = model[0].weight

    def identities():
        attributes = [{k: id(v) for k, v in vars(m).items()} for m in model.modules()]
        objects = [*map(id, model.modules()), *map(id, model.parameters())]
        signatures = [inspect.signature(m.forward) for m in model]
        return attributes, objects, signatures, list(model.state_dict()), repr(model)

    before, values = identities(), copy.deepcopy(model.state_dict())
    assert list(fusednorm.patch(model).patched) == ["0", "2"]
    assert identities() == before
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    for module, cls in ((model[0], norms.Llama), (model[2], nn.LayerNorm)):
        assert isinstance(module, cls) and str(type(module)) == str(cls)


def test_hooks_run_on_real_calls_and_not_on_the_probes(x):
    norm, seen = norms.Llama().to(x.device), []
    norm.register_forward_pre_hook(lambda module, args: seen.append("before"))
    norm.register_forward_hook(lambda module, args, out: seen.append("after"))
    norm.register_full_backward_hook(lambda module, grad_in, grad_out: seen.append("backward"))
    fusednorm.patch(norm)
    with kernels_must_run():
        norm(x.requires_grad_()).sum().backward()
    assert seen == ["before", "after", "backward"]


def test_patching_twice_is_harmless_and_one_unpatch_undoes_it(models, x):
    patched, original = models
    classes = [type(module) for module in patched]
    assert list(fusednorm.patch(patched).patched) == ["0", "2"]
    assert [type(module) for module in patched] == classes
    assert_fused_and_same(patched, original, x)
    kept_forward = patched[0].forward
    fusednorm.unpatch(patched)
    assert [type(module) for module in patched] == [type(module) for module in original]
    assert_unpatched(patched, x)
    assert_unpatched(kept_forward, x)


def test_no_random_number_generator_moves():
    draws = norms.look_alike(lambda s, x: s.weight * s.normed(x) * (numpy.random.rand() < 2))
    noisy = norms.look_alike(lambda s, x: s.normed(x) + torch.randn_like(x))
    python = norms.look_alike(norms.LOOK_ALIKES["python random"][0])
    model = nn.ModuleList([small_model(), draws, noisy, python])

    def states():
        numpy_state = pickle.dumps(numpy.random.get_state())
        return torch.get_rng_state().tolist(), random.getstate(), numpy_state

    before = states()
    assert list(fusednorm.patch(model).skipped) == ["1", "2", "3"]
    assert states() == before


@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: torch._subclasses.FakeTensorMode(),
    ],
    ids=["inference", "no_grad", "autocast", "meta", "fake"],
)
def test_the_callers_modes_change_nothing_and_are_kept(context):
    def modes():
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.empty(1).device

    plain, model = small_model(), small_model()
    fusednorm.patch(plain)
    with context():
        before = modes()
        fusednorm.patch(model)
        assert modes() == before
    assert [type(module) for module in model] == [type(module) for module in plain]


def saved_and_loaded(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_duplicate_is_patched_and_has_its_own_weights(models, x, duplicate):
    patched, original = models
    clone = duplicate(patched)
    randomised(patched)
    assert_fused_and_same(clone, original, x)
    fusednorm.unpatch(clone)
    assert type(clone[0]) is norms.Llama and type(patched[0]) is not norms.Llama


def test_a_pickle_names_one_frozen_function_of_ours():
    model = small_model()
    fusednorm.patch(model)
    stored = [str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(model, 2))]
    assert [text for text in stored if "fusednorm" in text] == ["fusednorm._patch _unpickle"]


def test_a_pickle_from_the_first_release_opens(x):
    original = randomised(nn.LayerNorm(WIDTH)).to(x.device)
    empty = b"cfusednorm._patch\n_unpickle\n(ctorch.nn.modules.normalization\nLayerNorm\ntR"
    state = pickle.dumps(vars(original), 2)[:-1]
    assert_fused_and_same(pickle.loads(empty + state + b"b."), original, x)


def test_a_meta_model_is_patched_and_then_loaded(models, x):
    _, original = models
    with torch.device("meta"):
        model = small_model()
    assert list(fusednorm.patch(model).patched) == ["0", "2"]
    assert model(x.to("meta")).shape == x.shape
    model.load_state_dict(copy.deepcopy(original.state_dict()), assign=True)
    assert_fused_and_same(model, original, x)


@pytest.mark.parametrize("patch_first", [True, False])
def test_accelerates_offload_hooks_work(models, x, patch_first):
    accelerate = pytest.importorskip("accelerate", reason="accelerate is not installed")
    _, original = models
    model = copy.deepcopy(original).cpu()
    if patch_first:
        fusednorm.patch(model)
    accelerate.cpu_offload(model, x.device)
    if not patch_first:
        assert list(fusednorm.patch(model).patched) == ["0", "2"]
    with kernels_must_run():
        torch.testing.assert_close(model(x), original(x), rtol=1e-4, atol=1e-4)
    assert model[0].weight.is_meta

    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    fusednorm.unpatch(model)
    assert_unpatched(model.to(x.device), x)
    assert list(fusednorm.patch(model).patched) == ["0", "2"]
    assert_fused_and_same(model, original, x)


def test_weights_supplied_from_elsewhere_are_used(device, x):
    patched, original = patched_and_original(norms.Llama(), device)
    weight = torch.randn(WIDTH, device=device)
    expected = torch.func.functional_call(original, {"weight": weight}, x)
    replica = patched._replicate_for_data_parallel()
    replica.weight = weight
    with kernels_must_run():
        torch.testing.assert_close(replica(x), expected)
    with kernels_must_run():
        out = torch.func.functional_call(patched, {"weight": weight}, x)
    torch.testing.assert_close(out, expected)
    for module in (patched, original):
        prune.l1_unstructured(module, "weight", 0.5)
    with kernels_must_run():
        torch.testing.assert_close(patched(x), original(x))


def test_unpatch_reaches_under_a_class_added_later(device, x):
    patched, original = patched_and_original(norms.Llama(), device)
    for module in (patched, original):
        parametrize.register_parametrization(module, "weight", nn.Tanh())
    with kernels_must_run():
        torch.testing.assert_close(patched(x), original(x))
    fusednorm.unpatch(patched)
    assert_unpatched(patched, x)
    parametrize.remove_parametrizations(patched, "weight")
    assert type(patched) is norms.Llama


@pytest.fixture
def compiling():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.heads, self.gated = small_model(), norms.Gemma(), norms.Mamba()
        self.channels = norms.Permuting(True)

    def forward(self, x):
        x = self.gated(self.heads(self.plain(x).transpose(0, 1)).transpose(0, 1), gate=x)
        return self.channels(x.transpose(1, 2).unsqueeze(2)).squeeze(2).transpose(1, 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_patched_model_compiles_to_the_originals_graph(device, x, compiling, dynamic):
    graphs = []

    def backend(graph, inputs):
        graphs.append([(node.op, node.target) for node in graph.graph.nodes])
        return graph

    patched, original = patched_and_original(EveryKind(), device)
    compiled = [
        torch.compile(model, fullgraph=True, dynamic=dynamic, backend=backend)
        for model in (patched, original)
    ]
    assert torch.equal(compiled[0](x), compiled[1](x))
    assert len(graphs) == 2 and graphs[0] == graphs[1]
    assert_fused_and_same(patched, original, x)


def test_equal_blocks_share_one_compilation(device, x, compiling):
    blocks = nn.ModuleList(small_model() for _ in range(3)).to(device)
    fusednorm.patch(blocks)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = [torch.compile(block, fullgraph=True, backend=backend) for block in blocks]
    for block in compiled:
        block(x)
    assert len(graphs) == 1
    blocks[0][0].variance_epsilon = 0.5
    torch.testing.assert_close(compiled[0](x), blocks[0](x))


@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.jit.script(model),
    ],
    ids=["export", "fx", "trace", "script"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_patched_model_can_be_traced_and_scripted(device, x, convert):
    model = nn.Sequential(nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH))
    patched, original = patched_and_original(model, device)
    other = torch.randn_like(x)
    torch.testing.assert_close(convert(patched, x)(other), original(other))
