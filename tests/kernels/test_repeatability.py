"""The same row gives the same bits: in any batch, on any run, in any thread order."""

import pytest
import torch

from tests.support.calls import BF16, CHANNEL, FP32, FUSIONS, make_call
from tests.support.compare import assert_same_bits, random_upstream, run
from tests.support.devices import plan_for
from tests.support.families import in_every_family

PER_ROW = ("out", "summed", "d_x", "d_residual", "d_gate")


def assert_chunks_change_no_row(call, chunk):
    """Splits the batch, so every operand but the parameters must have a batch dimension."""
    upstream = random_upstream(call)
    whole = run(call, upstream).results
    batched = [name for name, tensor in call.tensors.items() if tensor.dim() > 1]
    for start in range(0, len(call.x), chunk):

        def part(tensor, start=start):
            return tensor[start : start + chunk]

        results = run(call.mapped(part, batched), {n: part(g) for n, g in upstream.items()}).results
        names = [name for name in PER_ROW if name in results]
        assert_same_bits({n: results[n] for n in names}, {n: part(whole[n]) for n in names})


@in_every_family()
def test_a_row_does_not_depend_on_its_batch(case):
    assert_chunks_change_no_row(case.call(FP32), 1)


@pytest.mark.parametrize("width", [64, 768, 769, 4096])
@pytest.mark.parametrize("fusion", ["layer", "rms", "add_rms", "ada_sample", "gate_first"])
def test_many_rows_at_once_equal_the_same_rows_in_chunks(device, fusion, width):
    rows, chunk = (4096, 255) if device == "cuda" else (40, 13)
    assert_chunks_change_no_row(make_call(fusion, (rows, 1, width), BF16, device), chunk)


@pytest.mark.parametrize("fusion", CHANNEL)
def test_a_position_does_not_depend_on_the_size_of_the_batch(device, fusion):
    images, chunk = (600, 255) if device == "cuda" else (40, 13)
    assert_chunks_change_no_row(make_call(fusion, (images, 16, 96), FP32, device), chunk)


@pytest.mark.parametrize("fusion", ["layer", "add_rms", "layer_scale", "ada_sample", "add_ada"])
def test_a_token_alone_equals_that_token_in_its_sequence(device, fusion):
    call = make_call(fusion, (2, 5, 256), FP32, device, operands={"weight": "C"})
    upstream = random_upstream(call)
    whole = run(call, upstream).results
    for start in (-2, -1):
        tail = call.mapped(lambda t, start=start: t[:, start:], ["x", "residual"])
        alone = run(tail, {name: grad[:, start:] for name, grad in upstream.items()}).results
        names = [name for name in PER_ROW if name in whole]
        if start == -1 and "scale" in call.tensors:
            # One token's modulation is per token, and that has a backward kernel of its own.
            names = [name for name in names if not name.startswith("d_")]
        assert_same_bits({n: alone[n] for n in names}, {n: whole[n][:, start:] for n in names})


@pytest.mark.parametrize("fusion", ["ada_sample", "add_ada"])
def test_a_token_alone_equals_that_token_beside_wider_operands(device, fusion):
    """Compares the saved statistics, since a bf16 output would hide a change in their last bit."""
    call = make_call(fusion, (8, 5, 1024), FP32, device)
    call = call.mapped(lambda t: t.to(BF16), ["x", "residual"])
    token = call.mapped(lambda t: t[:, -1:], ["x", "residual"])
    whole, alone = (saved_statistics(each) for each in (call, token))
    assert torch.equal(alone.flatten(), whole.view(8, 5, 2)[:, -1].flatten())


def saved_statistics(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        call.requiring_grad()()
    (statistics,) = (t for t in saved if t.shape[-1] == 2)
    return statistics


@in_every_family()
def test_inference_gives_the_bits_of_training(case):
    call = case.call(FP32)
    assert_same_bits(run(call, {}, ()).results, run(call, {}).results)


@in_every_family(combined=True)
def test_every_run_gives_the_same_bits(case, extension):
    call = case.call(FP32)
    upstream = random_upstream(call)
    first = run(call, upstream).results
    if case.device == "cpu":
        extension.reverse_threads(True)  # A missing barrier shows in only one order.
    assert_same_bits(run(call, upstream).results, first)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 1001, 4096, 32768])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_every_run_on_a_full_card_gives_the_same_bits(device, fusion, width):
    call = make_call(fusion, (2, 2**22 // width, width), BF16, device)
    call = call.mapped(torch.Tensor.float, ["weight", "bias"])  # 16-bit sums would hide a change.
    upstream = random_upstream(call)
    first = run(call, upstream).results
    for _ in range(3):
        assert_same_bits(run(call, upstream).results, first)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_rows_do_not_depend_on_the_number_of_multiprocessors(extension, device, fusion):
    call = make_call(fusion, (2, 48, 256), FP32, device)
    upstream = random_upstream(call)
    outcomes = []
    for multiprocessors in (1, 132):
        plan_for(extension, multiprocessors)
        results = run(call, upstream).results
        outcomes.append({name: t for name, t in results.items() if name in PER_ROW})
    assert_same_bits(*outcomes)


def test_backward_twice_through_one_graph_gives_the_same_bits(device):
    call = make_call("layer_scale", (2, 48, 256), FP32, device).requiring_grad()
    out, leaves = call()["out"], list(call.tensors.values())
    grad = torch.randn_like(out)
    first, second = (torch.autograd.grad(out, leaves, grad, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
