"""The samples that ship in torch's wheel for its own norms, run against ours."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import fusednorm
from tests.support import compare, oracle
from tests.support.calls import DTYPES, Call
from tests.support.launches import kernels_must_run


@functools.cache
def databases():
    pytest.importorskip("expecttest", reason="torch's samples import the expecttest package")
    # Importing them would otherwise freeze torch.backends' flags for every later test.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    return {op.name: op for op in op_db}, {info.module_cls: info for info in module_db}


def as_call(name, x, normalized_shape, *args, **kwargs):
    names = ("weight", "bias", "eps") if name == "layer_norm" else ("weight", "eps")
    given = dict(zip(names, args, strict=False)) | kwargs
    given = {key: value for key, value in given.items() if value is not None}
    tensors = {key: value for key, value in given.items() if key != "eps"}
    options = {key: value for key, value in given.items() if key == "eps"}
    return Call(name, {"x": x} | tensors, options | {"normalized_shape": normalized_shape})


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_opinfo_samples(device, name, dtype):
    samples = list(databases()[0][f"nn.functional.{name}"].sample_inputs(device, dtype))
    assert samples
    for sample in samples + [sample.noncontiguous() for sample in samples]:
        arguments = (sample.input, *sample.args)
        ours = getattr(fusednorm, name)(*arguments, **sample.kwargs)
        torch.testing.assert_close(ours, getattr(F, name)(*arguments, **sample.kwargs))
        if ours.numel():
            outcome = compare.check(as_call(name, *arguments, **sample.kwargs))
            assert torch.equal(ours, outcome.results["out"])


@pytest.mark.parametrize("name", ["group_norm", "instance_norm"])
def test_opinfo_samples_of_group_norms(device, name):
    samples = databases()[0][f"nn.functional.{name}"].sample_inputs(device, torch.float32)
    samples = [sample for sample in samples if sample.kwargs.get("running_mean") is None]
    assert samples
    with kernels_must_run():
        for sample in samples + [sample.noncontiguous() for sample in samples]:
            own = sample.kwargs.keys() - {"running_mean", "running_var", "momentum"}
            arguments, options = (sample.input, *sample.args), {k: sample.kwargs[k] for k in own}
            wide = tree_map_only(torch.Tensor, lambda t: t.cpu().double(), (arguments, options))
            exact = getattr(F, name)(*wide[0], **wide[1]).to(sample.input)
            torch.testing.assert_close(getattr(fusednorm, name)(*arguments, **options), exact)


def test_opinfo_complex_samples(device):
    samples = list(databases()[0]["nn.functional.rms_norm"].sample_inputs(device, torch.complex64))
    assert samples
    for sample in samples:
        ours, theirs = (
            m.rms_norm(sample.input, *sample.args, **sample.kwargs) for m in (fusednorm, F)
        )
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("name", "opinfo"),
    [("layer_norm", "native_layer_norm"), ("rms_norm", "nn.functional.rms_norm")],
)
def test_opinfo_error_inputs(device, name, opinfo):
    cases = list(databases()[0][opinfo].error_inputs(device))
    assert cases
    for case in cases:
        sample = case.sample_input
        with pytest.raises(case.error_type, match=re.compile(case.error_regex)):
            getattr(fusednorm, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize(
    ("name", "function"), [("LayerNorm", "layer_norm"), ("RMSNorm", "rms_norm")]
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_moduleinfo_samples(device, name, function, dtype):
    info = databases()[1][getattr(torch.nn, name)]
    samples = info.module_inputs_func(
        info, device=device, dtype=dtype, requires_grad=False, training=True
    )
    with kernels_must_run():
        for sample in samples:
            built, (x,) = sample.constructor_input, sample.forward_input.args
            ours = getattr(fusednorm, name)(*built.args, **built.kwargs).to(device, dtype)
            theirs = info.module_cls(*built.args, **built.kwargs).to(device, dtype)
            for parameter in theirs.parameters():
                torch.nn.init.normal_(parameter)
            ours.load_state_dict(theirs.state_dict())
            leaves = {"x": x.requires_grad_(), **dict(ours.named_parameters())}
            outputs, upstream = {"out": ours(x)}, {"out": torch.randn_like(x)}
            torch.testing.assert_close(outputs["out"], theirs(x))
            results = oracle.detached(outputs) | oracle.gradients(outputs, upstream, leaves)
            call = as_call(
                function, x.detach(), theirs.normalized_shape, **theirs.state_dict(), eps=theirs.eps
            )
            if x.numel():
                compare.assert_matches_formula(call, upstream, results)
            else:
                assert not any(result.any() for result in results.values())
