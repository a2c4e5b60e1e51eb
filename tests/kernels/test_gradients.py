"""Which gradients are computed, and what backward may overwrite."""

import itertools

import pytest
import torch

from tests.support import oracle
from tests.support.calls import BF16, FP32, FUSIONS, PLAIN, ROPES, make_call
from tests.support.compare import assert_matches_formula, check, random_upstream, run
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run
from tests.support.layouts import LAYOUTS
from tests.support.memory import pytorch_activity

TAKES_IN_PLACE = [n for n in FUSIONS if "ada" not in n and "l2" not in n and n not in ROPES]


@pytest.mark.parametrize("fusion", FUSIONS)
def test_every_subset_of_gradients(device, fusion):
    call = make_call(fusion, (2, 6, 72), FP32, device)
    upstream = {"out": random_upstream(call)["out"]}
    for count in range(len(call.tensors) + 1):
        for wanted in itertools.combinations(call.tensors, count):
            results = check(call, upstream, wanted).results
            assert {name[2:] for name in results if name.startswith("d_")} == set(wanted)


@in_every_family("layer", "layer_scale", "ada_frame", "ada_token", "gate_first", "channel_layer")
def test_each_gradient_alone(case):
    call = case.call(BF16)
    for name in call.tensors:
        check(call, {"out": random_upstream(call)["out"]}, (name,))


@in_every_family()
def test_frozen_parameters_cost_no_second_launch(case):
    call = case.call(BF16)
    assert len(run(call, random_upstream(call), ("x",)).backward) == 1


@pytest.mark.parametrize(
    "fusion", [name for name in FUSIONS if name not in ("ada_sample", "add_ada")]
)
def test_no_input_gradient_is_made_when_only_the_weight_trains(device, fusion):
    sizes = []
    for length in (3000, 6000) if device == "cpu" else (2**19, 2**20):
        call = make_call(fusion, (1, length, 16), BF16, device).requiring_grad(["weight"])
        out = call()["out"]
        upstream = torch.randn_like(out)
        with kernels_must_run(), pytorch_activity(device) as activity:
            out.backward(upstream)
        sizes.append(activity.allocated)
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("fusion", PLAIN)
def test_backward_leaves_a_shared_gradient_untouched(device, fusion):
    call = make_call(fusion, (2, 5, 256), FP32, device).requiring_grad()
    branch = call.x.clone()
    branch.retain_grad()
    grad = torch.randn_like(call.x)
    original = grad.clone()
    with kernels_must_run():
        (call.x + call.with_tensors(x=branch)()["out"]).backward(grad)
    assert torch.equal(grad, original)
    assert torch.equal(call.x.grad, original + branch.grad)
    assert_matches_formula(call, {"out": original}, {"d_x": branch.grad})


@in_every_family(*TAKES_IN_PLACE)
def test_in_place_gives_the_same_gradients(case):
    check(case.call(BF16, in_place=True))


@in_every_family(*PLAIN)
def test_in_place_writes_the_input_gradient_over_the_output_gradient(case):
    call = case.call(BF16, in_place=True)
    upstream = random_upstream(call)
    assert check(call, upstream).results["d_x"].data_ptr() == upstream["out"].data_ptr()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fusion", TAKES_IN_PLACE)
def test_in_place_is_right_for_a_gradient_that_cannot_be_reused(device, fusion, layout):
    call = make_call(fusion, (2, 6, 72), BF16, device, in_place=True)
    check(call, {name: LAYOUTS[layout](grad) for name, grad in random_upstream(call).items()})
    check(call.with_options(out_dtype=FP32))


@pytest.mark.parametrize("fusion", ["add_rms", "layer_scale"])
def test_in_place_is_right_when_both_outputs_share_one_gradient(device, fusion):
    call = make_call(fusion, (2, 6, 72), FP32, device, in_place=True)
    upstream = dict.fromkeys(("out", "summed"), torch.randn_like(call.x))
    original = dict.fromkeys(upstream, upstream["out"].clone())
    assert_matches_formula(call, original, run(call, upstream).results)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_the_output_may_be_modified_before_backward(device, fusion):
    call = make_call(fusion, (2, 6, 72), FP32, device).requiring_grad()
    upstream = {"out": random_upstream(call)["out"]}
    outputs = call()
    outputs["out"].mul_(2)
    with kernels_must_run():
        results = oracle.gradients(outputs, upstream, call.tensors)
    assert_matches_formula(call, {"out": 2 * upstream["out"]}, results)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_modifying_a_saved_tensor_before_backward_is_an_error(device, fusion):
    call = make_call(fusion, (2, 6, 72), FP32, device).requiring_grad()
    with kernels_must_run():
        outputs = call()
    with torch.no_grad():
        outputs.get("summed", call.x).mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        outputs["out"].sum().backward()
