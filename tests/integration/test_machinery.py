"""Caches, transforms and tools of PyTorch's that a norm meets less often."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.testing import assert_close

import fusednorm
from fusednorm.compat import liger
from tests.integration.calls import as_function, differentiate, small_call
from tests.stored import write
from tests.support import compare
from tests.support.calls import BF16, FP32, make_call
from tests.support.launches import kernels_must_run
from tests.support.memory import pytorch_activity

_COMPILES = """
import torch, fusednorm
from torch._dynamo.utils import counters
x = torch.ones(2, 8, requires_grad=True)
options = (False, 1e-6, -1, 0.0, 0.0, None, x.dtype, None, "silu", False, False)
torch.compile(lambda x: torch.ops.fusednorm.norm(x, *[None] * 9, *options)[0])(x).backward(x)
print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"])
"""


def test_compile_caches_do_not_outlive_a_change_of_our_sources(tmp_path):
    package = tmp_path / "fusednorm"
    ignore = shutil.ignore_patterns("_C.*", "__pycache__")
    shutil.copytree(Path(fusednorm.__file__).parent, package, ignore=ignore)
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def hits():
        command = [sys.executable, "-c", _COMPILES]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        return sum(map(int, printed.split()))

    assert hits() == 0
    assert hits() > 0
    with (package / "autograd.py").open("a") as source:
        source.write("# Another release.\n")
    assert hits() == 0


@pytest.mark.parametrize("magnitude", [1e-30, 1e20, 5e37])
@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
def test_every_way_to_a_gradient_survives_extreme_rows(device, norm, magnitude):
    x = torch.tensor([[1.0, 2.0, 3.0, 5.0]], device=device) * magnitude
    weight = torch.randn(4, device=device, requires_grad=True)
    exact = getattr(F, norm)(x.double(), (4,), eps=0.0)[0].float()

    def loss(weight):
        return getattr(fusednorm, norm)(x, (4,), weight, eps=0.0).sum()

    assert_close(torch.autograd.grad(loss(weight), weight, create_graph=True)[0], exact)
    assert_close(torch.func.grad(loss)(weight), exact)
    assert_close(torch.func.jacfwd(loss)(weight), exact)


def test_vmap_over_an_input_with_frames_and_two_patterns(device):
    xs = torch.randn(3, 2, 6, 16, device=device, requires_grad=True)
    call = small_call("add_ada", device, operands={"scale": "BF1C", "shift": "BF1C"})

    def modulate(x):
        return call.with_tensors(x=x)()["out"]

    with kernels_must_run():
        mapped = torch.vmap(modulate)(xs)
    looped, upstream = torch.stack([modulate(x) for x in xs]), torch.randn_like(xs)
    assert_close(mapped, looped)
    assert_close(*(torch.autograd.grad(out, xs, upstream) for out in (mapped, looped)))


def test_layer_norm_over_a_ragged_dimension(device):
    parts = [torch.randn(length, 16, device=device) for length in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged)
    assert_close(
        fusednorm.layer_norm(x, x.shape[1:]).values(), F.layer_norm(x, x.shape[1:]).values()
    )
    with pytest.raises(ValueError, match="ragged dimension"):
        fusednorm.rms_norm(x, x.shape[1:])


@pytest.mark.parametrize("order", [(0, 1, 3, 2), (3, 1, 2, 0), (2, 3, 1, 0), (1, 0, 3, 2)], ids=str)
@pytest.mark.parametrize("norm", [fusednorm.rms_norm, fusednorm.layer_norm])
@pytest.mark.parametrize("shape", [(1, 16, 4, 2), (4, 16, 8, 2)], ids=str)
def test_recording_gradients_changes_no_bit_of_a_permuted_image(device, norm, shape, order):
    x = torch.randn(shape, device=device).permute(order)
    with kernels_must_run():
        inferred = norm(x, x.shape[1], dim=1)
    assert torch.equal(norm(x.requires_grad_(), x.shape[1], dim=1), inferred)


def test_in_place_spares_the_source_of_a_copy_on_write_gradient(device):
    call = make_call("rms", (2, 6, 16), FP32, device, in_place=True)
    source = torch.randn_like(call.x)
    before = source.clone()
    results = compare.run(call, {"out": source._lazy_clone()}).results
    assert torch.equal(source, before)
    compare.assert_matches_formula(call, {"out": before}, results)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fusednorm.add_rms_norm(x, x, 4, branch_scale=0.5),
        lambda x: fusednorm.add_adaln_modulate(x, x, x[0, 0], branch_scale=0.5),
        lambda x: fusednorm.layer_norm(x, x.shape[1:]),
        lambda x: fusednorm.LayerNormFunction.apply(x, x.shape[1:]),
        lambda x: fusednorm.rms_norm_fp8(x, x.shape[1:]),
        lambda x: fusednorm.rms_norm_rope(x, None, x[..., :2], x[..., :2], rotary_dim=4),
    ],
)
def test_a_call_past_the_limits_allocates_nothing(device, call):
    x = torch.ones(4, device=device).expand(2**10, 2**30, 4)
    with pytorch_activity(device) as activity, pytest.raises(RuntimeError, match="the limit is"):
        call(x)
    assert activity.allocated == 0


@pytest.mark.parametrize("name", write.modules())
def test_expanded_weights_give_each_samples_gradient(device, name):
    module, count = write.modules()[name]
    if name in ("patched", "sana torch"):
        module, count = torch.nn.LayerNorm((6, 16)), 1
        fusednorm.patch(module)
    for parameter in module.to(device).parameters():
        torch.nn.init.normal_(parameter)
    inputs, upstream = torch.randn(count, 3, 6, 16, device=device), torch.randn(3, 6, 16).to(device)

    def loss(run, samples):
        out = run(*inputs[:, samples])
        return ((out[0] if isinstance(out, tuple) else out) * upstream[samples]).sum()

    loss(call_for_per_sample_grads(module), slice(None)).backward()
    for sample in range(3):
        expected = torch.autograd.grad(loss(module, [sample]), list(module.parameters()))
        assert_close([p.grad_sample[sample] for p in module.parameters()], list(expected))


@pytest.mark.parametrize("norm", [fusednorm.rms_norm, fusednorm.RMSNormFunction.apply])
def test_an_input_modified_in_place_is_named_with_its_cure(device, norm):
    h = torch.randn(2, 16, device=device, requires_grad=True) * 1
    h += norm(h, 16)
    with pytest.raises(RuntimeError, match=r"fusednorm: .*modified in place.*h = h \+"):
        h.sum().backward()


@pytest.mark.parametrize("fusion", ["rms", "add_ada", "rope", "channel_layer"])
def test_the_profiler_shows_each_forward_and_backward(device, fusion):
    call = small_call(fusion, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        differentiate(as_function(call), call, compare.random_upstream(call))
        fusednorm.rms_norm_fp8(call.x, call.x.shape[-1])
    names = [event.name for event in profile.events() if event.name.startswith("fusednorm::")]
    assert names == ["fusednorm::norm", "fusednorm::norm_backward", "fusednorm::norm"]


@pytest.mark.parametrize("fusion", ["layer", "add_layer", "channel_layer"])
@pytest.mark.parametrize("options", [{}, {"rounding": "stepwise"}, {"out_dtype": FP32}], ids=str)
@pytest.mark.parametrize("weight_dtype", [BF16, FP32])
def test_explain_names_the_kernel_that_runs(device, fusion, options, weight_dtype):
    call = make_call(fusion, (2, 8, 256), BF16, device, **options)
    call = call.mapped(lambda t: t.to(weight_dtype), ["weight", "bias"])
    others = {name: tensor for name, tensor in call.tensors.items() if name != "x"}
    with kernels_must_run() as launches:
        line = fusednorm.explain(call.x, 256, **others, **call.options)
        call()
    (kernel,) = launches
    assert line.startswith(kernel)


@pytest.mark.parametrize("init_fn", ["ones", "zeros"])
@pytest.mark.parametrize(
    "kind", [n for n in liger.__all__ if "Norm" in n and not n.endswith(("Function", "GroupNorm"))]
)
def test_ligers_classes_can_be_built_on_the_meta_device(kind, init_fn):
    with torch.device("meta"):
        module = getattr(liger, kind)(16, init_fn=init_fn)
    module.to_empty(device="cpu").reset_parameters()
    assert_close(module.state_dict(), getattr(liger, kind)(16, init_fn=init_fn).state_dict())
    assert module.weight.mean() == (init_fn == "ones")
