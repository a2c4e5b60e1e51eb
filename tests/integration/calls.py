"""The catalogue's calls as plain functions of their tensors, which PyTorch's tools expect."""

import pytest
import torch

import fusednorm
from tests.support import compare, oracle
from tests.support.calls import FP32, FUSIONS, make_call
from tests.support.launches import kernels_must_run

SHAPE = (2, 6, 16)

every_fusion = pytest.mark.parametrize("fusion", FUSIONS)


def small_call(fusion, device, dtype=FP32, shape=SHAPE, **options):
    return make_call(fusion, shape, dtype, device, **options)


def as_function(call):
    """A function from the call's tensors, in order, to a tuple of its outputs."""
    function, names, options = getattr(fusednorm, call.function), list(call.tensors), call.options
    takes_shape = call.function.endswith(("layer_norm", "rms_norm")) and "gate" not in names

    def run(x, *others):
        arguments = {**dict(zip(names[1:], others, strict=True)), **options}
        if takes_shape and "normalized_shape" not in arguments:
            arguments["normalized_shape"] = (x.shape[options.get("dim", -1)],)
        result = function(x, **arguments)
        return result if isinstance(result, tuple) else (result,)

    return run


def as_formula(call):
    """Like `as_function`, from the oracle's formula in the dtype of the tensors given."""

    def run(*tensors):
        operands = oracle.aligned(call, oracle.factors(call, named(call, tensors)))
        values = oracle.before_norm(call, operands)
        mean, rstd = oracle.statistics(call, values)
        out = oracle.activated(call, oracle.after_norm(call, operands, (values - mean) * rstd))
        return (out, values) if "residual" in operands else (out,)

    return run


class AsModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


class OfTuple(AsModule):
    """For dynamic shapes: torch 2.9 cannot run a program whose `*args` share a dynamic size."""

    def forward(self, tensors):
        return self.function(*tensors)


def named(call, tensors):
    return dict(zip(call.tensors, tensors, strict=True))


def tensors_of(call):
    return tuple(call.tensors.values())


def differentiate(function, call, upstream):
    """The outputs and gradients of `function` at the call's tensors, named as the oracle's are."""
    leaves = call.requiring_grad().tensors
    outputs = dict(zip(upstream, function(*leaves.values()), strict=True))
    return oracle.detached(outputs) | oracle.gradients(outputs, upstream, leaves)


def assert_runs_kernels_rightly(function, call):
    """`function` stands for the call: both directions launch kernels and match the formula."""
    upstream, leaves = compare.random_upstream(call), call.requiring_grad().tensors
    with kernels_must_run():
        outputs = dict(zip(upstream, function(*leaves.values()), strict=True))
    with kernels_must_run():
        gradients = oracle.gradients(outputs, upstream, leaves)
    compare.assert_matches_formula(call, upstream, oracle.detached(outputs) | gradients)


def assert_as_accurate_as_formula(experiment, call):
    """`experiment(function, tensors)` gives tensors; ours err at most as the fp32 formula's do.

    That is twice its largest error against float64, plus the roundings of a short fp32 chain.
    """
    tensors = tensors_of(call)
    runs = []
    for function, dtype in ((as_function, FP32), (as_formula, FP32), (as_formula, torch.float64)):
        results = experiment(function(call), tuple(tensor.to(dtype) for tensor in tensors))
        runs.append(torch.utils._pytree.tree_leaves(results))
    assert runs[0]
    for ours, plain, exact in zip(*runs, strict=True):
        assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
        allowed = 2 * (plain - exact).abs().max() + 8 * torch.finfo(FP32).eps * exact.abs().max()
        assert (ours - exact).abs().max() <= allowed


def fixed_noise(like, seed=0):
    """The same values whatever the dtype, so that the runs of an experiment are comparable."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator).to(like)
