"""`patch` changes nothing else in the process, and may come before or after other tools."""

import abc
import copy
import gc
import pickle
import random
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import fusednorm
from tests.patch import norms
from tests.patch.checks import assert_fused_and_same, assert_runs_original, randomised
from tests.patch.norms import WIDTH
from tests.support.launches import kernels_must_run, recorded_launches


@pytest.fixture
def x(device):
    return torch.randn(3, 5, WIDTH, device=device)


def test_another_thread_may_draw_random_numbers():
    stop, drawn = threading.Event(), []

    def draw():
        while not stop.wait(1e-3):
            drawn.append((random.random(), torch.rand(1, dtype=torch.float64).item()))

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        report = fusednorm.patch(nn.ModuleList(norms.Llama(eps=1e-3 / n) for n in (3, 7, 9)))
    finally:
        stop.set()
        thread.join()
    assert len(report.patched) == 3
    assert drawn and all(len(set(column)) == len(drawn) for column in zip(*drawn, strict=True))


def test_overlapping_calls_leave_warnings_and_the_compiler_alone():
    from torch._dynamo import eval_frame

    compiled = torch.compile(norms.rms, backend="eager")
    stance, filters = eval_frame._stance, list(warnings.filters)

    def work(index):
        module = norms.Llama(eps=1e-4 / (index + 3))
        helped = norms.look_alike(lambda s, x: s.weight * compiled(x, 1e-6))
        assert fusednorm.patch(module).patched and fusednorm.patch(helped).patched
        return pickle.loads(pickle.dumps(module))

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(work, index) for index in range(8)]
        while wait(jobs, 0.01).not_done:
            assert warnings.filters == filters
    assert all(type(job.result()) is not norms.Llama for job in jobs)
    assert eval_frame._stance == stance and warnings.filters == filters


def test_no_registry_of_subclasses_hears_of_it():
    registry = []

    class Registers(abc.ABCMeta):
        def __init__(cls, *arguments):
            super().__init__(*arguments)
            registry.append(cls)

    class Base(norms.Weighted, metaclass=Registers):
        def __init_subclass__(cls):
            registry.append(cls)

    class Norm(Base):
        forward = norms.Llama.forward

    class Other(Base):
        def forward(self, x):
            return x * 2

    model, before = nn.Sequential(Norm(), Other()), list(registry)
    assert list(fusednorm.patch(model).patched) == ["0"]
    assert registry == before
    assert not isinstance(Norm(), type(model[0])) and issubclass(Norm, Base)


def test_a_subclass_of_a_patched_class_outlives_the_patch(x):
    patched = norms.Llama()
    fusednorm.patch(patched)

    class Doubled(type(patched)):
        def forward(self, x):
            return 2 * super().forward(x)

    module, original = Doubled().to(x.device), norms.Llama().to(x.device)
    for step in (fusednorm.patch, fusednorm.unpatch):
        step(module)
        assert type(module) is Doubled
        assert_close(module(x), 2 * original(x))
    assert_runs_original(module, lambda x: 2 * original(x), x)


def test_a_patched_local_class_is_freed():
    class Local(norms.Llama):
        def forward(self, x):
            return super().forward(x)

    module, alive = Local(), weakref.ref(Local)
    assert fusednorm.patch(module).patched
    del module, Local
    gc.collect()
    assert alive() is None


def _offloads(model, device):
    hooks = pytest.importorskip("diffusers.hooks", reason="diffusers is not installed")
    hooks.apply_group_offloading(model, torch.device(device), offload_type="leaf_level")


def _hooks(model, device):
    hooks = pytest.importorskip("diffusers.hooks", reason="diffusers is not installed")
    for name in ("first", "second"):
        registry = hooks.HookRegistry.check_if_exists_or_initialize(model[0])
        registry.register_hook(hooks.ModelHook(), name)


def _partitions(model, device):
    """As DeepSpeed's ZeRO-3 does."""
    weight, values = model[0].weight, model[0].weight.data

    def hold(data):
        weight.data = data

    weight.ds_shape = weight.shape
    hold(values.new_empty(0))
    model[0].register_forward_pre_hook(lambda *_: hold(values))
    model[0].register_forward_hook(lambda *_: hold(values.new_empty(0)))


TOOLS = {
    "diffusers' offloading": _offloads,
    "diffusers' hooks": _hooks,
    "prune": lambda m, _: prune.l1_unstructured(m[0], "weight", 0.5),
    "parametrize": lambda m, _: parametrize.register_parametrization(m[0], "weight", nn.Tanh()),
    "weight_norm": lambda m, _: parametrizations.weight_norm(m[0], dim=None),
    "ZeRO-3": _partitions,
}


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("build", [norms.Llama, lambda: nn.LayerNorm(WIDTH)])
@pytest.mark.parametrize("tool", TOOLS)
def test_order_does_not_matter(x, tool, build, patch_first):
    original = randomised(nn.Sequential(build())).to(x.device)
    model = copy.deepcopy(original)
    if patch_first:
        fusednorm.patch(model)
    for each in (model, original):
        TOOLS[tool](each, x.device.type)
    for _ in range(2):
        report = fusednorm.patch(model)
        assert list(report.patched) == ["0"] and not report.skipped
        with kernels_must_run():
            assert_close(model(x), original(x))
    fusednorm.unpatch(model)
    assert_runs_original(model, original, x)


def test_a_parametrization_can_be_removed_after_patching(x):
    original = randomised(norms.Llama()).to(x.device)
    module = parametrize.register_parametrization(copy.deepcopy(original), "weight", nn.Identity())
    fusednorm.patch(module)
    parametrize.remove_parametrizations(module, "weight")
    assert_fused_and_same(module, original, x)


def test_a_working_patch_is_never_removed(x):
    module = norms.Llama().to(x.device)
    fusednorm.patch(module)
    inner = module.forward
    module.forward = lambda x: 2 * inner(x)
    module.child = nn.Identity()
    fusednorm.patch(module)
    with kernels_must_run():
        module(x)


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_report_is_true_of_an_encoder_layer(x, batch_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=batch_first).to(x.device)
    in_training = fusednorm.patch(layer).patched
    assert ["fast path" in text for text in in_training.values()] == [batch_first] * 2
    report = fusednorm.patch(layer.eval())
    with torch.no_grad(), recorded_launches() as launches:
        layer(x)
    assert len(launches) == len(report.patched) == (0 if batch_first else 2)
    assert all("fast path" in reason for reason in report.skipped.values())
