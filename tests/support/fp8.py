"""Runs a plain or add call with FP8 output, and compares it with the float64 formula."""

import torch

import fusednorm
from tests.support import compare, oracle, tolerance
from tests.support.launches import kernels, kernels_must_run
from tests.support.layouts import LAYOUTS

E4M3, E5M2 = DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
FUSIONS = ("layer", "rms", "add_layer", "add_rms")
SCALINGS = ("row", "group", "static")
GROUP = 128


def options_for(scaling, device):
    """The static scale is small enough that e4m3 saturates on a typical call."""
    if scaling == "static":
        return {"scale": torch.tensor(0.007, device=device)}
    return {"group_size": GROUP} if scaling == "group" else {}


def call_in_family(case, dtype, scaling, **options):
    """Groups need a width that is a multiple of 128, so there a misaligned x makes rows ragged."""
    batch, length, width = case.shape
    if scaling != "group":
        return case.call(dtype, **options)
    call = case.call(dtype, (batch, length, width + -width % GROUP), **options)
    return call.mapped(LAYOUTS["misaligned"], ["x"]) if width % 8 else call


def apply(call, **options):
    """Returns {"values": ..., "scales": ...}, with "summed" too if there is a residual."""
    function = fusednorm.layer_norm_fp8 if oracle.is_centred(call) else fusednorm.rms_norm_fp8
    arguments = {"normalized_shape": call.x.shape[-1:]} | call.tensors | call.options | options
    results = function(arguments.pop("x"), **arguments)
    names = ("values", "scales", "summed")[: 2 + ("residual" in call.tensors)]
    return dict(zip(names, results, strict=True))


def run(call, **options):
    with compare.poisoned_allocations(), kernels_must_run() as launches:
        results = apply(call, **options)
    return compare.Outcome(results, kernels(launches), [])


def check(call, **options):
    """Asserts that one launch runs the call, rightly and without touching its arguments."""
    originals = call.mapped(torch.clone).tensors
    outcome = run(call, **options)
    assert len(outcome.forward) == 1
    compare.assert_same_bits(call.tensors, originals, f"{call} overwrote its")
    assert_matches_formula(call, outcome.results, **options)
    return outcome


def recovered(results):
    values, scales = results["values"].double(), results["scales"].double()
    return values * _per_element(scales, values)


def assert_matches_formula(call, results, scale=None, group_size=None, out_dtype=E4M3):
    """The norm may err as one in x's dtype does. Beyond that there is one rounding to FP8."""
    values, scales, summed = results["values"], results["scales"], results.get("summed")
    assert (values.shape, values.dtype, scales.dtype) == (call.x.shape, out_dtype, torch.float32)
    if summed is not None:
        compare.assert_matches_formula(call, {}, {"summed": summed})
    formula = oracle.formula(call, {}, summed)
    exact, info = formula["out"], torch.finfo(out_dtype)
    allowed = tolerance.allowances(call, {}, summed, formula, {"out": call.x.dtype})["out"]
    # Of the format's reciprocal, the scale, the scale's reciprocal and the product.
    arithmetic = 2 * torch.finfo(torch.float32).eps

    if scale is not None:
        assert torch.equal(scales, scale)
    else:
        least, most = (
            _largest(exact.abs() + sign * allowed, call, group_size) / info.max for sign in (-1, 1)
        )
        tiny = torch.finfo(torch.float32).tiny
        least, most = least * (1 - arithmetic), most * (1 + arithmetic)
        assert scales.shape == least.shape, call
        within = (scales >= least.clamp(min=tiny)) & (scales <= most.clamp(min=tiny))
        assert within.all(), f"{int((~within).sum())} scales are wrong in {call}"

    unit = _per_element(scales.double(), values)
    target, slack = exact / unit, (allowed + arithmetic * exact.abs()) / unit
    lowest, highest = (_nearest(target + sign * slack, info) for sign in (-1, 1))
    within = (values.double() >= lowest) & (values.double() <= highest)
    assert within.all(), f"{int((~within).sum())} of {values.numel()} values are wrong in {call}"


def _nearest(values, info):
    """Rounds float64 to the format, saturating. A cast would round to float32 on the way."""
    values = values.clamp(-info.max, info.max)
    spacing = info.eps * values.abs().clamp(min=info.tiny).log2().floor().exp2()
    return (values / spacing).round() * spacing


def _largest(magnitudes, call, group_size):
    if group_size:
        return magnitudes.unflatten(-1, (-1, group_size)).amax(-1)
    rank = len(call.options.get("normalized_shape", [None]))
    return magnitudes.amax(tuple(range(-rank, 0)), keepdim=True)


def _per_element(scales, values):
    if scales.dim() == 0:
        return scales
    return scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
