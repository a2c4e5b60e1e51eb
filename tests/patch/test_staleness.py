"""A patched module gives what its original forward would give at that moment."""

import functools
import itertools
import os
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import fusednorm
from tests.patch import norms
from tests.patch.checks import assert_fused_and_same, assert_runs_original, patched_and_original
from tests.patch.norms import WIDTH, rms
from tests.support.launches import kernels_must_run

EPS, OPTIONS, THIS = 1e-6, {"eps": 1e-6}, sys.modules[__name__]
config = types.ModuleType("config")
config.EPS = 1e-6


class Settings:
    EPS = 1e-6


class Base(norms.Weighted):
    EPS, LIST = 1e-6, [[1e-6]]

    def forward(self, x):
        return self.weight * rms(x, 1e-6)

    @classmethod
    def class_eps(cls):
        return cls.EPS

    @staticmethod
    def static_eps(eps=1e-6):
        return eps

    @property
    def eps(self):
        return EPS


class Middle(Base):
    pass


def closure():
    eps = 1e-6
    return lambda s, x: s.weight * rms(x, eps)


def with_eps(read):
    return lambda s, x: s.weight * rms(x, read(s))


def doubled(function):
    return lambda *arguments, **options: 2 * function(*arguments, **options)


def sets(holder, name, value):
    return lambda patch, module: patch.setattr(holder or type(module), name, value, raising=False)


def sets_own(name, value):
    return lambda patch, module: setattr(module, name, value)


def calls_helper(s, x):
    return s.weight * s.normed(x)


CLOSURE, closure.eps = closure(), 1e-6
# name: (forward, the change)
CHANGES = {
    "helper on the instance": (calls_helper, sets_own("normed", lambda x: 2 * x)),
    "helper of another module": (calls_helper, sets_own("normed", Base(eps=0.5).normed)),
    "helper on a base": (calls_helper, sets(norms.Weighted, "normed", lambda s, x: 2 * x)),
    "helper on a class between": (calls_helper, sets(Middle, "normed", lambda s, x: 2 * x)),
    "helper on the module's class": (calls_helper, sets(None, "normed", lambda s, x: 2 * x)),
    "helper's code": (calls_helper, sets(rms, "__code__", (lambda x, eps, dim: 2 * x).__code__)),
    "helper's global": (calls_helper, sets(norms, "rms", doubled(rms))),
    "torch's function": (calls_helper, sets(torch, "rsqrt", doubled(torch.rsqrt))),
    "base forward": (lambda s, x: Middle.forward(s, x), sets(Base, "forward", lambda s, x: x)),
    "type's attribute": (with_eps(lambda s: type(s).EPS), sets(Base, "EPS", 0.5)),
    "patched type's attribute": (with_eps(lambda s: s.__class__.EPS), sets(None, "EPS", 0.5)),
    "new class attribute": (
        with_eps(lambda s: getattr(type(s), "NEW", 1e-6)),
        sets(Middle, "NEW", 0.5),
    ),
    "class method": (with_eps(lambda s: s.class_eps()), sets(Middle, "EPS", 0.5)),
    "default": (with_eps(lambda s: s.static_eps()), sets(Base.static_eps, "__defaults__", (0.5,))),
    "class list": (with_eps(lambda s: s.LIST[0][0]), lambda p, m: Base.LIST[0].insert(0, 0.5)),
    "type's list": (with_eps(lambda s: type(s).LIST[0][0]), lambda p, m: Base.LIST.insert(0, [2])),
    "global": (with_eps(lambda s: EPS), sets(THIS, "EPS", 0.5)),
    "global behind a property": (with_eps(lambda s: s.eps), sets(THIS, "EPS", 0.5)),
    "global dict": (with_eps(lambda s: OPTIONS["eps"]), lambda p, m: p.setitem(OPTIONS, "eps", 2)),
    "module's attribute": (with_eps(lambda s: config.EPS), sets(config, "EPS", 0.5)),
    "other class": (with_eps(lambda s: (Settings, 0)[0].EPS), sets(Settings, "EPS", 0.5)),
    "function's attribute": (with_eps(lambda s: closure.eps), sets(closure, "eps", 0.5)),
    "closure": (CLOSURE, sets(CLOSURE.__closure__[0], "cell_contents", 0.5)),
    "column weight": (calls_helper, sets_own("weight", nn.Parameter(torch.randn(WIDTH, 1)))),
    "scalar weight": (calls_helper, sets_own("weight", nn.Parameter(torch.randn(1)))),
    "weight per sample": (calls_helper, sets_own("weight", nn.Parameter(torch.randn(3, 1, WIDTH)))),
}


@pytest.fixture
def x(device):
    return torch.randn(3, WIDTH, WIDTH, device=device)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_what_forward_reads_is_honoured(x, monkeypatch, name):
    forward, change = CHANGES[name]
    monkeypatch.setattr(Base, "LIST", [[1e-6]])
    module = type("Norm", (Middle,), {"forward": forward})().to(x.device)
    assert fusednorm.patch(module).patched
    with kernels_must_run():
        before = module(x)
    change(monkeypatch, module)
    assert_runs_original(module.to(x.device), functools.partial(forward, module), x)
    assert not torch.allclose(module(x), before)


@pytest.mark.parametrize(
    ("holder", "name"), [(nn.LayerNorm, "forward"), (F, "layer_norm")], ids=["super", "functional"]
)
def test_a_change_to_torchs_layer_norm_is_honoured(x, monkeypatch, holder, name):
    patched, original = patched_and_original(norms.Permuting(False), x.device)
    monkeypatch.setattr(holder, name, doubled(getattr(holder, name)))
    assert_runs_original(patched, original, x)


def _prunes(module):
    module.bias = nn.Parameter(torch.linspace(1, 2, WIDTH))
    prune.l1_unstructured(module, "bias", 0.5)


def _parametrizes(module):
    module.bias = nn.Parameter(torch.ones(WIDTH))
    parametrize.register_parametrization(module, "bias", nn.Tanh())


def _buffers(module):
    del module.bias
    module.register_buffer("bias", torch.ones(WIDTH))


@pytest.mark.parametrize("add_bias", [_prunes, _parametrizes, _buffers])
def test_a_late_bias_counts_wherever_it_is_kept(x, add_bias):
    patched, original = patched_and_original(nn.LayerNorm(WIDTH, bias=False))
    for module in (patched, original):
        add_bias(module)
        module.to(x.device)
    assert_runs_original(patched, original, x)
    assert fusednorm.patch(patched).patched
    with kernels_must_run():
        assert_close(patched(x), original(x))


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: [value]], ids=["bare", "list"])
def test_a_number_that_becomes_a_parameter_gets_its_gradient(x, wrap):
    def forward(s, x):
        return calls_helper(s, x) * (s.scale[0] if isinstance(s.scale, list) else s.scale)

    module = norms.look_alike(forward).to(x.device)
    module.scale, scale = wrap(1.0), nn.Parameter(torch.ones((), device=x.device))
    assert fusednorm.patch(module).patched
    module.scale = wrap(scale)
    module(x).sum().backward()
    assert scale.grad is not None


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: int(x.shape[-2]) > 4096,
        lambda x: x.shape[:-1].numel() > 4096,
        lambda x: float(x.size(0)) > 4096,
        lambda x: x.shape[0] / 2 > 4096,
        lambda x: x.shape[0] ** 2 > 2**20,
        lambda x: x.shape[0] == 1,
        lambda x: x.shape[0] // 4096,
        lambda x: len(range(x.shape[0])) > 4096,
        lambda x: torch.is_inference_mode_enabled(),
        lambda x: torch.are_deterministic_algorithms_enabled(),
        lambda x: torch.get_default_dtype() == torch.float16,
        lambda x: "NO_SUCH_VARIABLE" in os.environ,
    ],
)
def test_a_branch_that_the_probe_did_not_take_is_refused(condition):
    module = norms.look_alike(lambda s, x: calls_helper(s, x) * (2 if condition(x) else 1))
    report = fusednorm.patch(module)
    assert not report.patched and report.skipped


def test_modes_are_tried_with_each_dtype(x):
    def forward(s, x):
        factor = 2 if s.training and not torch.is_grad_enabled() and x.dtype == torch.half else 1
        return s.weight * s.normed(x).to(x.dtype) * factor

    module = norms.look_alike(forward).to(x.device)
    fusednorm.patch(module)
    with torch.no_grad():
        assert_runs_original(module, functools.partial(forward, module), x.half())


def test_a_step_hidden_in_arithmetic_on_a_size_is_refused():
    module = norms.look_alike(lambda s, x: calls_helper(s, x) * (x.shape[0] // 4096 + 1))
    assert "size of its input" in fusednorm.patch(module).skipped[""]


def test_a_function_mode_sees_the_original_but_a_default_device_does_not(x):
    class Doubles(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            return 2 * out if func is F.layer_norm else out

    patched, original = patched_and_original(nn.LayerNorm(WIDTH), x.device)
    with torch.device(x.device):
        with kernels_must_run():
            patched(x)
        with Doubles():
            assert_runs_original(patched, original, x)


@pytest.mark.parametrize("overrider", ["input", "weight"])
def test_a_tensor_subclass_sees_the_original(x, overrider):
    class Doubles(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                out = func(*args, **(kwargs or {}))
                return 2 * out if func is F.layer_norm else out

    patched, original = patched_and_original(nn.LayerNorm(WIDTH), x.device)
    expected = 2 * original(x)
    if overrider == "weight":
        patched._parameters["weight"] = patched.weight.as_subclass(Doubles)
    assert torch.equal(patched(x.as_subclass(Doubles) if overrider == "input" else x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_traced_module_can_be_cast(x):
    patched, original = patched_and_original(nn.LayerNorm(WIDTH), x.device, torch.bfloat16)
    traced = torch.jit.trace(patched, x.bfloat16()).float()
    assert_runs_original(traced, original.float(), x)


def test_symbolic_trace_records_a_norm_of_a_buffer(x):
    class Queries(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.queries = norms.Llama(), nn.Buffer(torch.randn(WIDTH, WIDTH))

        def forward(self, x):
            return x + self.norm(self.queries)

    patched, _ = patched_and_original(Queries(), x.device)
    traced = torch.fx.symbolic_trace(patched)
    nn.init.normal_(patched.norm.weight)
    assert_close(traced(x), patched(x))


def test_a_weight_on_another_device_is_left_to_the_original(device):
    module = norms.look_alike(lambda s, x: s.weight.to(x) * s.normed(x))
    assert fusednorm.patch(module).patched
    x = torch.ones(2, WIDTH, device="meta" if device == "cpu" else device)
    assert module(x).device == x.device


@pytest.mark.parametrize(
    "build",
    [
        norms.Llama,
        norms.Gemma,
        lambda: nn.LayerNorm(WIDTH),
        lambda: nn.LayerNorm((5, WIDTH)),
        lambda: nn.RMSNorm(WIDTH),
        lambda: norms.PerHead((5, WIDTH)),
        norms.Mamba,
        lambda: norms.look_alike(lambda s, x: calls_helper(s, x.reshape(-1, WIDTH)).view(x.shape)),
    ],
)
def test_the_output_has_the_originals_strides_and_is_no_view(device, build):
    patched, original = patched_and_original(build(), device)
    shape = (2, 3, 5, WIDTH)
    inputs = [torch.randn(2, 6, 5, 2 * WIDTH, device=device)[:, ::2, :, :WIDTH]]
    for order in itertools.permutations(range(4)):
        inputs.append(torch.empty_permuted(shape, order, device=device).normal_())
        inputs += [inputs[-1].narrow(dim, 0, 1).expand(shape) for dim in range(3)]
    for x in inputs:
        ours, theirs = patched(x), original(x)
        assert_close(ours, theirs, check_stride=True)
        assert ours._base is None or theirs._base is not None


def test_a_permuted_input_is_still_fused(device):
    patched, original = patched_and_original(norms.Llama(), device)
    assert_fused_and_same(patched, original, torch.randn(3, 5, WIDTH).to(device).transpose(0, 1))


def test_an_input_modified_in_place_is_named_with_its_cure(x):
    patched = patched_and_original(norms.Llama(), x.device, torch.bfloat16)[0]
    h = x.requires_grad_().bfloat16()
    h += patched(h)
    with pytest.raises(RuntimeError, match=r"modified in place.*h = h \+.*unpatch"):
        h.sum().backward()


def test_an_activation_from_transformers_registry_is_guarded(x, monkeypatch):
    models = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    patched, original = patched_and_original(models.Qwen3NextRMSNormGated(WIDTH), x.device)
    assert_fused_and_same(patched, original, x, torch.randn_like(x))
    if hasattr(models, "ACT2FN"):
        monkeypatch.setitem(models.ACT2FN, "silu", nn.Tanh)
        assert_close(patched(x, x), original(x, x))
