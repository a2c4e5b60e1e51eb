"""The adapters for flash-attention, against the float64 formula with the masks they return."""

import pytest
import torch

from fusednorm.compat import flash_attn
from tests.support.calls import BF16, FP32
from tests.support.formulas import assert_near, normalised
from tests.support.launches import kernels_must_run

SHAPE = (3, 20, 48)
SHAPES = {"rowscale": SHAPE[:-1]} | dict.fromkeys(("x", "x1", "residual"), SHAPE)


def random(names, device, dtype):
    tensors = {n: torch.randn(SHAPES.get(n, SHAPE[-1:]), device=device).to(dtype) for n in names}
    return {name: t.requires_grad_(name != "rowscale") for name, t in tensors.items()}


def formula(t, masks, share, centre, offset=0):
    t = {name: tensor.double() for name, tensor in t.items()}
    summed = t["x"] * t.get("layerscale", 1) * (t["rowscale"][..., None] if "rowscale" in t else 1)
    terms = zip((summed, t.get("x1", 0)), masks, strict=True)
    summed = sum(x * (1 if kept is None else kept) / (1 - share) for x, kept in terms)
    summed = summed + t.get("residual", 0)
    n = normalised(summed, 1e-6, centre)
    ends = [end for end in ("", "1") if f"weight{end}" in t]
    return [n * (t[f"weight{end}"] + offset) + t.get(f"bias{end}", 0) for end in ends] + [summed]


def assert_matches(results, exact, tensors):
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    upstream = [torch.randn_like(result) for result in results]
    ours = [*results, *torch.autograd.grad(results, leaves, upstream)]
    theirs = [*exact, *torch.autograd.grad(exact, leaves, [grad.double() for grad in upstream])]
    for got, expected in zip(ours, theirs, strict=True):
        assert_near(got.to(tensors["x"].dtype), expected, roundings=2)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("share", [0.0, 0.3])
@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize(
    "more", ["", "residual", "rowscale bias", "residual x1 weight1 bias1", "x1"]
)
def test_the_triton_functions(device, more, centre, share, dtype):
    tensors = random(["x", "weight", *more.split()], device, dtype)
    function = flash_attn.layer_norm_fn if centre else flash_attn.rms_norm_fn
    options = {"prenorm": True, "return_dropout_mask": True, "zero_centered_weight": True}
    with kernels_must_run():
        *results, mask, mask1 = function(**{"bias": None} | tensors, dropout_p=share, **options)
    assert [m is not None for m in (mask, mask1)] == [share > 0, share > 0 and "x1" in more]
    assert {result.dtype for result in results} == {dtype}
    assert_matches(results, formula(tensors, (mask, mask1), share, centre, 1), tensors)


@pytest.mark.parametrize("returns_mask", [False, True])
@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("more", ["", "rowscale", "layerscale", "rowscale layerscale"])
def test_the_cuda_functions(device, more, centre, returns_mask):
    tensors = random(["x", "weight", "bias", *more.split()], device, BF16)
    x, weight, bias, *_ = tensors.values()
    function = flash_attn.dropout_add_layer_norm if centre else flash_attn.dropout_add_rms_norm
    scales = [tensors.get(name) for name in ("rowscale", "layerscale")]
    with kernels_must_run() as names:
        out, summed, *masks = function(
            x, None, weight, bias, 0.4, 1e-6, *scales, True, True, returns_mask
        )
    assert (len(names), out.dtype, summed.dtype) == (1, BF16, FP32)
    assert [mask.dtype for mask in masks] == [torch.uint8] * returns_mask
    kept = masks[0] if masks else summed != 0
    assert kept.double().mean().item() == pytest.approx(0.6, abs=0.04)
    assert_matches([out, summed], formula(tensors, (kept, None), 0.4, centre), tensors)


def test_a_parallel_residual_returns_every_slot(device):
    tensors = random(["x", "x1", "residual", "weight", "bias"], device, FP32)
    out, absent, summed, *masks = flash_attn.dropout_add_layer_norm_parallel_residual(
        *tensors.values(), None, None, 0.2, 1e-6, prenorm=True, return_dropout_mask=True
    )
    assert absent is None
    assert not torch.equal(*masks)
    assert_matches([out, summed], formula(tensors, masks, 0.2, True), tensors)


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("more", ["", "residual layerscale"])
def test_the_branch_and_the_output_may_hold_only_some_samples(device, more, centre):
    def places(samples):
        is_held = torch.zeros(SHAPE[:-1], dtype=torch.bool, device=device)
        is_held[samples] = True
        return is_held.flatten().cumsum(0).int().view_as(is_held) * is_held

    tensors, read, written = random(["x", "weight", *more.split()], device, BF16), [0, 2], [1, 2]
    function = getattr(flash_attn, f"dropout_add_{'layer' if centre else 'rms'}_norm_subset")
    operands = (tensors["x"][read], tensors.get("residual"), tensors["weight"], None, 0.3, 1e-6)
    with kernels_must_run():
        out, summed, mask = function(
            *operands, tensors.get("layerscale"), places(read), places(written), 1.5, 2 * SHAPE[1],
            prenorm=True, return_dropout_mask=True,
        )  # fmt: skip
    factor = torch.zeros(SHAPE, device=device)
    factor[read] = 1.5 * mask
    exact, exact_sum = formula(tensors, (factor, None), 0.3, centre)
    assert mask.double().mean().item() == pytest.approx(0.7, abs=0.04)
    assert_matches([out, summed], [exact[written], exact_sum], tensors)
    with pytest.raises(ValueError, match="both x0_subset and out_subset"):
        function(*operands, x0_subset=places(read))


@pytest.mark.parametrize("trains", [False, True])
def test_the_residual_sets_the_sums_dtype_and_given_outputs_are_written(device, trains):
    x, weight = random(["x", "weight"], device, FP32).values()
    residual, out = torch.randn(2, *SHAPE, device=device).to(BF16).clone().unbind()
    residual, out = residual.clone(), out.clone()
    summed = (x + residual).to(BF16)
    with torch.set_grad_enabled(trains), kernels_must_run():
        results = flash_attn.rms_norm_fn(
            x, weight, None, residual, prenorm=True, out=out, residual_out=residual
        )
    assert results[0] is out
    assert torch.equal(residual, summed)
    assert_near(out, normalised(summed, 1e-6) * weight)
    if trains:
        assert torch.autograd.grad(out.sum(), x)[0].any()


@pytest.mark.parametrize(
    ("build", "keys"),
    [
        (lambda: flash_attn.RMSNorm(48, 1e-6, 0.5, zero_centered_weight=True), ["weight"]),
        (lambda: flash_attn.DropoutAddRMSNorm(48, p=0.5, eps=1e-6), ["weight"]),
        (lambda: flash_attn.DropoutAddLayerNorm(48, p=0.5, eps=1e-6), ["weight", "bias"]),
    ],
)
def test_the_modules_drop_only_in_training(device, build, keys):
    module, (x, residual) = build().to(device), torch.randn(2, *SHAPE, device=device)
    assert list(module.state_dict()) == keys
    assert not torch.equal(module(x, residual), module(x, residual))
    with kernels_must_run():
        assert_near(module.eval()(x, residual), normalised(x + residual, 1e-6, len(keys) == 2))


def test_the_input_is_the_sum_even_if_it_is_overwritten(device):
    x, weight = (t.detach() for t in random(["x", "weight"], device, FP32).values())
    before, summed = x.clone(), torch.empty_like(x)
    flash_attn.rms_norm_fn(x, weight, None, out=x, residual_out=summed)
    assert torch.equal(summed, before)
    assert_near(x, normalised(before, 1e-6) * weight)
    with pytest.raises(ValueError, match="out overlaps residual"):
        flash_attn.rms_norm_fn(x, weight, None, summed, out=summed)


def test_a_linear_layer_may_follow(device):
    tensors = random(["x", "weight", "bias", "residual"], device, FP32)
    x, weight, bias, residual = tensors.values()
    matrix = torch.randn(7, 48, device=device)
    results = flash_attn.layer_norm_linear_fn(x, weight, bias, matrix, None, residual, prenorm=True)
    y, summed = formula(tensors, (None, None), 0, True)
    assert_matches(results, [y @ matrix.double().t(), summed], tensors)
