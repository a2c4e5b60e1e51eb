"""What patch recognises, what it refuses, and which calls it leaves to the original forward."""

import copy
import itertools
import types

import pytest
import torch
from torch import nn

import fusednorm
from fusednorm._patch import trace
from fusednorm._torch import modes
from tests.patch import norms
from tests.patch.checks import (
    assert_fused_and_no_worse,
    assert_fused_and_same,
    assert_runs_original,
    patched_and_original,
)
from tests.patch.norms import WIDTH
from tests.support.launches import kernels_must_run

ROWS, IMAGE = (3, 9, WIDTH), (2, WIDTH, 3, 5)
# name: (constructor, input shape, input count)
NORMS = {
    "LayerNorm": (lambda: nn.LayerNorm(WIDTH), ROWS, 1),
    "LayerNorm without bias": (lambda: nn.LayerNorm(WIDTH, bias=False), ROWS, 1),
    "LayerNorm without parameters": (lambda: nn.LayerNorm(WIDTH, 1e-3, False), ROWS, 1),
    "LayerNorm over two dimensions": (lambda: nn.LayerNorm((9, WIDTH)), ROWS, 1),
    "RMSNorm": (lambda: nn.RMSNorm(WIDTH, 1e-6), ROWS, 1),
    "Llama": (norms.Llama, ROWS, 1),
    "Llama without eps": (lambda: norms.Llama(eps=0.0), (27, WIDTH), 1),
    "Gemma": (norms.Gemma, (2, 3, 5, WIDTH), 1),
    "T5": (norms.T5, ROWS, 1),
    "odd names": (norms.OddNames, ROWS, 1),
    "weightless": (norms.Weightless, (3, 9, 100), 1),
    "sized by its input": (norms.SizedByInput, (3, 9, 100), 1),
    "fixed divisor": (norms.FixedDivisor, ROWS, 1),
    "per head": (lambda: norms.PerHead((9, WIDTH)), ROWS, 1),
    "channels": (lambda: norms.Channels((WIDTH, 1, 1)), IMAGE, 1),
    "permuting": (lambda: norms.Permuting(True), IMAGE, 1),
    "permuting, then contiguous": (lambda: norms.Permuting(True, True), IMAGE, 1),
    "gate after": (norms.GateAfter, ROWS, 2),
    "sigmoid gate": (norms.SigmoidGate, ROWS, 2),
    "grouped, gate first": (norms.Mamba, ROWS, 2),
    "grouped, no gate": (norms.Mamba, ROWS, 1),
}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def stored_as(tensor, first, second):
    return tensor.transpose(first, second).contiguous().transpose(first, second)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_recognised_in_every_dtype_and_layout(device, name):
    build, shape, count = NORMS[name]
    patched, original = patched_and_original(build(), device)
    for dtype, swap in itertools.product((FP32, FP16, BF16), ((0, 0), (0, 1), (1, -1))):
        inputs = [stored_as(torch.randn(shape).to(device, dtype), *swap) for _ in range(count)]
        # Permuted, these have layouts that the kernels cannot write.
        is_left = swap != (0, 0) and ("gate" in name or name == "per head")
        check = assert_runs_original if is_left else assert_fused_and_same
        check(patched.to(dtype), original.to(dtype), *inputs)


@pytest.mark.parametrize("cls", [norms.Llama, norms.Gemma, norms.T5])
def test_every_mix_of_dtypes_keeps_its_rounding_and_output_dtype(device, cls):
    patched, original = patched_and_original(cls(), device)
    for weight_dtype, dtype in itertools.permutations((FP32, FP16, BF16), 2):
        x = torch.randn(ROWS).to(device, dtype)
        with kernels_must_run():
            out = patched.to(weight_dtype)(x)
        expected = original.to(weight_dtype)(x)
        assert out.dtype == expected.dtype
        assert torch.isclose(out, expected, rtol=1e-6, atol=0).float().mean() > 0.99


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "Llama", "Gemma", "T5", "permuting"])
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_the_originals_result(device, name, dtype):
    build, shape, _ = NORMS[name]
    patched, original = patched_and_original(build(), device)
    with torch.autocast(device, BF16):
        assert_fused_and_same(patched, original, torch.randn(shape).to(device, dtype))


@pytest.mark.parametrize("name", sorted(trace._REDUCTIONS | trace._FUNCTIONS | {"rdiv"}))
def test_the_probe_widens_what_cuda_autocast_widens(name):
    def call(x):
        if name.endswith("_norm"):
            return getattr(torch.nn.functional, name)(x, (4,))
        if name == "rdiv":
            return 1 / x
        function = getattr(torch, name, None) or getattr(torch.nn.functional, name)
        return function(x, 2) if name == "pow" else function(x)

    def dtype(result):
        return (result[0] if isinstance(result, tuple) else result).dtype

    x = torch.ones(2, 4, dtype=BF16)
    with modes.under(modes.Modes(autocast="cuda")):
        with trace.Trace([x], (), True):
            emulated = call(x)
        with torch._subclasses.FakeTensorMode():
            real = call(torch.empty(2, 4, dtype=BF16, device="cuda"))
    assert dtype(emulated) == dtype(real)


@pytest.mark.parametrize("eps", [1e-20, 1e-12, 1e-6, 0.5])
def test_eps_is_found_exactly(device, eps):
    patched, original = patched_and_original(norms.Llama(eps=eps), device)
    assert_fused_and_same(patched, original, torch.randn(ROWS, device=device) * eps**0.5)


def test_the_axis_may_depend_on_the_rank_or_an_attribute(device):
    cube = torch.randn(2, WIDTH, 2, WIDTH, device=device)
    patched, original = patched_and_original(norms.ByRank(WIDTH), device)
    assert_fused_and_same(patched, original, cube)
    assert_fused_and_same(patched, original, cube[:, :, 0])
    pair = nn.ModuleList([norms.Permuting(True), norms.Permuting(False)])
    for patched, original in zip(*patched_and_original(pair, device), strict=True):
        assert_fused_and_same(patched, original, cube)


@pytest.mark.parametrize("name", norms.LOOK_ALIKES)
def test_a_look_alike_is_skipped_with_its_reason(name):
    forward, reason = norms.LOOK_ALIKES[name]
    module = norms.look_alike(forward)
    cls = type(module)
    report = fusednorm.patch(module)
    assert not report.patched and type(module) is cls
    assert reason in report.skipped[""]
    assert module.log == [] and not hasattr(module, "calls")


def test_a_compiled_forward_is_probed_without_compiling():
    graphs = []
    compiled = torch.compile(norms.rms, backend=lambda graph, inputs: graphs.append(graph) or graph)
    module = norms.look_alike(lambda self, x: self.weight * compiled(x, 1e-6))
    assert fusednorm.patch(module).patched
    assert not graphs


def test_an_instance_with_its_own_forward_is_skipped():
    model = nn.Sequential(nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH))
    model[1].forward = types.MethodType(lambda self, x: x + 1, model[1])
    report = fusednorm.patch(model)
    assert list(report.patched) == ["0"]
    assert report.skipped == {
        "1": "the instance has its own forward; if it calls the class's, patch first"
    }
    assert model[1](torch.zeros(1)) == 1


def test_the_report_names_norms_and_nothing_else():
    model = nn.ModuleDict(
        {
            "linear": nn.Linear(4, 4),
            "block": nn.Sequential(nn.GELU(), norms.Gemma(eps=1e-5)),
            "batch": nn.BatchNorm1d(4),
            "narrow": nn.LayerNorm(2),
            "ours": fusednorm.LayerNorm(WIDTH),
        }
    )
    report = fusednorm.patch(model)
    assert report.patched == {"block.1": "RMSNorm over [48], eps 1e-05, weight + 1, rounds once"}
    assert list(report.skipped) == ["batch", "narrow", "ours"]
    assert str(report).startswith("fusednorm: patched 1, skipped 3\n")
    for name, text in (report.patched | report.skipped).items():
        assert name in str(report) and text in str(report)


@pytest.mark.parametrize("function", [fusednorm.patch, fusednorm.unpatch])
def test_only_a_module_is_accepted(function):
    with pytest.raises(TypeError, match="model is a list, not a torch.nn.Module"):
        function([nn.LayerNorm(WIDTH)])


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_norm_that_rounds_its_statistics_is_fused_and_no_less_exact(device, dtype):
    patched, original = patched_and_original(norms.AllInInputDtype(), device, dtype)
    assert "more exact" in fusednorm.patch(patched).patched[""]
    assert_fused_and_no_worse(patched, original, torch.randn(ROWS, device=device, dtype=dtype))
    assert "more exact" not in fusednorm.patch(norms.Llama()).patched[""]


@pytest.mark.parametrize(
    "build",
    [
        norms.EpsByDtype,
        lambda: norms.look_alike(lambda s, x: s.weight * s.normed(x if x.dtype == FP32 else x * 3)),
        lambda: norms.look_alike(
            lambda s, x: (
                s.weight * s.normed(x).to(x.dtype if x.dtype.itemsize > 2 else torch.int8).float()
            )
        ),
    ],
    ids=["eps", "another operation", "a coarse cast"],
)
def test_an_unconfirmed_dtype_runs_the_original(device, build):
    patched, original = patched_and_original(build(), device)
    assert "NOT fused in float16 or bfloat16" in fusednorm.patch(patched).patched[""]
    x = torch.randn(ROWS, device=device)
    assert_fused_and_same(patched, original, x)
    assert_runs_original(patched.bfloat16(), original.bfloat16(), x.bfloat16())
    assert_runs_original(patched.double(), original.double(), x.double())


def test_unconfirmed_arguments_run_the_original(device):
    x = torch.randn(ROWS, device=device)
    patched, original = patched_and_original(norms.OptionalResidual(), device)
    assert_fused_and_same(patched, original, x)
    assert_runs_original(patched, original, x, 2.0)
    assert_runs_original(patched, original, x, residual=x[0])
    assert_runs_original(patched, original, x[0, 0])
    assert_runs_original(patched, original, x[..., :1])  # The weight broadcasts it.
    with pytest.raises(TypeError, match="unexpected keyword argument 'mask'"):
        patched(x, mask=x)

    patched, original = patched_and_original(norms.GateAfter(), device)
    assert_runs_original(patched, original, x, x[:1])
    with pytest.raises(TypeError, match="missing 1 required"):
        patched(x)
    patched, original = patched_and_original(norms.FixedDivisor(), device)
    assert_runs_original(patched, original, x[..., :20])


def test_arguments_may_be_passed_by_name(device):
    patched, original = patched_and_original(norms.Mamba(), device)
    x, gate = torch.randn(2, *ROWS, device=device)
    for args, kwargs in [((x,), {"gate": gate}), ((), {"gate": gate, "x": x}), ((x, None), {})]:
        with kernels_must_run():
            out = patched(*args, **kwargs)
        torch.testing.assert_close(out, original(*args, **kwargs))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "eps", 0.5),
        lambda m: setattr(m, "bias", nn.Parameter(torch.full_like(m.weight, 3))),
        lambda m: setattr(m, "weight", None),
    ],
    ids=["eps", "new bias", "no weight"],
)
def test_a_later_change_is_honoured_and_patching_again_fuses_it(device, change):
    patched, original = patched_and_original(nn.LayerNorm(WIDTH, bias=False), device)
    change(patched)
    change(original)
    x = torch.randn(ROWS, device=device)
    assert_runs_original(patched, original, x)
    fusednorm.patch(patched)
    assert_fused_and_same(patched, original, x)


def test_a_forward_replaced_on_the_class_is_honoured(device, monkeypatch):
    patched, _ = patched_and_original(norms.Llama(), device)
    monkeypatch.setattr(norms.Llama, "forward", lambda self, x: x + 1)
    x = torch.randn(ROWS, device=device)
    assert torch.equal(patched(x), x + 1)
    assert not fusednorm.patch(copy.deepcopy(patched)).patched
