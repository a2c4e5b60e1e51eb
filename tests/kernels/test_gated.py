"""Gated RMSNorm."""

import pytest
import torch

import fusednorm
from tests.support.calls import BF16, DTYPES, FP32, make_call
from tests.support.compare import assert_same_bits, check
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run
from tests.support.pairs import in_pairs

GATES = ("gate_after", "gate_first")


@in_every_family(*GATES, weight=["C", None])
def test_sigmoid_gates(case, weight):
    check(case.call(FP32, activation="sigmoid", operands={"weight": weight}))


@in_every_family(*GATES, rounding=["once", "stepwise"])
def test_a_gated_norm_may_have_a_bias(case, rounding):
    check(case.call(BF16, operands={"bias": "C"}, rounding=rounding))


@in_every_family(*GATES)
def test_groups_have_their_own_statistics_and_weights(case):
    _, length, width = case.shape
    check(case.call(BF16, (1, length, 3 * width), group_size=width))


@in_pairs(
    fusion=GATES,
    sizes=[(8192, 1024), (512, 128), (128, 128), (35, 7), (96, 1), (2048, 8)],
    dtype=DTYPES,
)
def test_any_group_size_that_divides_the_width(device, fusion, sizes, dtype):
    width, group_size = sizes
    call = make_call(fusion, (2, 5, width), dtype, device, group_size=group_size)
    check(call)
    check(call.with_tensors(weight=None))


@in_every_family(*GATES, activation=["silu", "sigmoid"])
def test_saturated_gates_stay_finite(case, activation):
    call = case.call(FP32, activation=activation)
    extremes = torch.tensor([-1e4, -200.0, 0.0, 30.0, 200.0, 1e4], device=case.device)
    call.tensors["gate"][..., :6] = extremes
    check(call)


@pytest.mark.parametrize("fusion", GATES)
def test_input_and_gate_may_be_halves_of_one_projection(device, fusion):
    call = make_call(fusion, (2, 7, 256), BF16, device, group_size=64)
    x, gate = torch.randn(2, 7, 512, dtype=BF16, device=device).chunk(2, dim=-1)
    check(call.with_tensors(x=x, gate=gate))


def test_the_module_runs_the_function(device):
    options = {"gate_first": True, "group_size": 32, "activation": "sigmoid"}
    call = make_call("gate_first", (2, 6, 128), BF16, device, **options)
    norm = fusednorm.GatedRMSNorm(128, device=device, dtype=BF16, **options)
    norm.load_state_dict({"weight": call.tensors["weight"]})
    with kernels_must_run(), torch.no_grad():
        out = norm(call.x, call.tensors["gate"])
    assert_same_bits({"out": out}, call())
