"""Misaligned, strided and broadcast operands, read where they lie."""

import itertools

import pytest
import torch

from tests.support import oracle
from tests.support.calls import BF16, FP16, FP32, FUSIONS, Call, make_call
from tests.support.compare import assert_matches_formula, check, random_upstream
from tests.support.families import in_every_family
from tests.support.launches import copies, kernels_must_run
from tests.support.layouts import LAYOUTS, laid_out
from tests.support.pairs import in_pairs

# Between them, every operand and every stage.
EVERY_OPERAND = (
    "layer",
    "layer_scale",
    "ada_frame",
    "ada_token",
    "gate_first",
    "rope",
    "channel_layer",
)


def assert_read_in_place(call, upstream):
    assert copies(call, upstream) == [], call


@in_every_family(*EVERY_OPERAND, layout=LAYOUTS)
def test_all_operands_may_be_strided_at_once(case, layout):
    call = case.call(BF16).mapped(LAYOUTS[layout])
    upstream = {name: LAYOUTS[layout](grad) for name, grad in random_upstream(call).items()}
    check(call, upstream)
    if layout != "transposed":  # See test_transposed.py.
        assert_read_in_place(call, upstream)


@in_pairs(fusion=FUSIONS, dtype=[FP16, FP32], layout=LAYOUTS)
def test_any_one_operand_may_be_strided(device, fusion, dtype, layout):
    call = make_call(fusion, (2, 8, 72), dtype, device)
    upstream = random_upstream(call)
    for name in call.tensors:
        check(call.mapped(LAYOUTS[layout], [name]), upstream)
    for name, grad in upstream.items():
        check(call, upstream | {name: LAYOUTS[layout](grad)})


@pytest.mark.parametrize("offset", range(1, 9))
@pytest.mark.parametrize("width", [7, 64, 1001, 1024])
def test_every_misalignment(device, width, offset):
    for fusion, dtype in (("layer", BF16), ("add_rms", FP16), ("rms", FP32)):
        call = make_call(fusion, (1, 11, width), dtype, device)
        upstream = {
            n: laid_out(grad, offset=9 - offset) for n, grad in random_upstream(call).items()
        }
        check(call.mapped(lambda t: laid_out(t, offset=offset)), upstream)


@pytest.mark.parametrize("part", range(3), ids=["q", "k", "v"])
@pytest.mark.parametrize("heads_first", [False, True])
def test_heads_are_read_from_packed_qkv_without_a_copy(device, part, heads_first):
    tokens = 1024 if device == "cuda" else 10
    packed = torch.randn(tokens, 4096, dtype=BF16, device=device)
    heads = packed.split([2048, 1024, 1024], -1)[part].view(2, tokens // 2, -1, 128)
    tensors = {
        "x": heads.transpose(1, 2) if heads_first else heads,
        "weight": torch.randn(128, dtype=BF16, device=device),
    }
    call = Call("rms_norm", tensors, {})
    check(call)
    assert_read_in_place(call, random_upstream(call))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_permuted_4d_inputs_are_read_in_place_while_their_rows_are_contiguous(device, order):
    call = make_call("layer", (3, 35, 64), BF16, device)
    call = call.with_tensors(x=laid_out(call.x.unflatten(1, (5, 7)), order=order))
    assert check(call).results["out"].is_contiguous()
    if order[-1] == 3:
        assert_read_in_place(call, random_upstream(call))


@pytest.mark.parametrize("fusion", ["layer", "add_rms", "gate_after"])
def test_a_layout_with_many_separate_strides_is_still_right(device, fusion):
    call = make_call(fusion, (2, 72, 16), FP32, device)

    def scatter(t):
        return laid_out(t.unflatten(1, (2, 3, 2, 3, 2)), order=(5, 3, 1, 4, 2, 0, 6), padding=4)

    call = call.mapped(scatter, ["x", "residual", "gate"])
    check(call, {n: scatter(g.flatten(1, 5)) for n, g in random_upstream(call).items()})


def test_overlapping_rows(device):
    call = make_call("layer", (1, 25, 64), FP32, device)
    check(call.with_tensors(x=torch.randn(256, device=device).unfold(0, 64, 8)))


def test_a_lazily_negated_input(device):
    call = make_call("layer", (1, 5, 64), FP32, device)
    x = torch.complex(call.x, call.x).conj().imag
    assert x.is_neg()
    with kernels_must_run():
        outputs = call.with_tensors(x=x)()
    assert_matches_formula(call.with_tensors(x=-call.x), {}, outputs)


@in_every_family()
def test_backward_from_a_plain_sum(case):
    call = case.call(FP16).requiring_grad()
    outputs = call()
    with kernels_must_run():
        sum(output.sum() for output in outputs.values()).backward()
    results = oracle.detached(outputs) | {f"d_{n}": t.grad for n, t in call.trainable.items()}
    assert_matches_formula(call, {n: torch.ones_like(t) for n, t in outputs.items()}, results)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fusion", FUSIONS)
def test_fake_and_real_outputs_have_the_same_strides(device, fusion, layout):
    call = make_call(fusion, (2, 6, 16), BF16, device).mapped(LAYOUTS[layout])
    with kernels_must_run():
        real = call()
    with torch._subclasses.FakeTensorMode() as mode:
        fake = call.mapped(mode.from_tensor)()
    for name, tensor in real.items():
        assert (fake[name].stride(), fake[name].dtype) == (tensor.stride(), tensor.dtype)
