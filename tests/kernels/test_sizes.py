"""Empty tensors, launch limits and tensors too large for 32-bit offsets."""

import pytest
import torch

import fusednorm
from tests.support.calls import BF16, DTYPES, FP16, FUSIONS, ROW_FUSIONS, make_call
from tests.support.compare import (
    assert_matches_formula,
    assert_same_bits,
    check,
    random_upstream,
    run,
)
from tests.support.devices import large_memory, reserve
from tests.support.families import in_every_family
from tests.support.launches import Kernel, kernels_must_run, recorded_launches
from tests.support.memory import pytorch_activity


@pytest.mark.parametrize("shape", [(3, 0, 2520), (0, 6, 64), (1, 1, 0), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("fusion", FUSIONS)
def test_empty_inputs_give_empty_outputs_and_zero_gradients(device, fusion, shape):
    call = make_call(fusion, shape, BF16, device)
    results = run(call, random_upstream(call)).results
    assert (results["out"].shape, results["out"].dtype) == (call.x.shape, BF16)
    for name, tensor in call.trainable.items():
        assert torch.equal(results[f"d_{name}"], torch.zeros_like(tensor)), name


@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_single_row(device, fusion):
    for width in (1, 8, 4096):
        check(make_call(fusion, (1, 1, width), BF16, device))


@pytest.mark.parametrize("fusion", ["layer", "ada_sample"])
def test_a_batch_beyond_the_grid_limit(device, fusion):
    check(make_call(fusion, (65537, 1, 8), BF16, device))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(65537, 2, 72), (1, 131073, 65)], ids=str)
@pytest.mark.parametrize("fusion", FUSIONS)
def test_batches_and_sequences_beyond_the_grid_limit(device, fusion, shape):
    with large_memory(4):
        check(make_call(fusion, shape, BF16, device))


@pytest.mark.gpu
def test_more_groups_than_the_grid_limit(device):
    check(make_call("gate_after", (1, 3, 65537 * 8), BF16, device, group_size=8))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fusion", ROW_FUSIONS)
def test_the_largest_blocks_launch(device, fusion, dtype):
    for width in (8192, 16383, 16384, 65536, 131072) if device == "cuda" else (16384,):
        check(make_call(fusion, (2, 2, width), dtype, device))


@in_every_family("layer", "add_ada", "gate_first", "rope", "channel_layer")
def test_strides_beyond_32_bits(case):
    """Two samples 2**32 elements apart. On the CPU the gap between them is never paged in."""
    call = case.call(BF16, (2, *case.shape[1:]))
    upstream = random_upstream(call)
    expected = run(call, upstream).results

    def compare():
        storage = reserve(2**32 + 2**22, BF16, case.device)
        offsets = iter(range(0, 2**21, 2**17))

        def spread(t):
            strides = (2**32 + 2**21, *t.stride()[1:])
            return storage.as_strided(t.shape, strides, next(offsets)).copy_(t)

        far = call.mapped(spread, [name for name, t in call.tensors.items() if t.dim() > 1])
        assert_same_bits(run(far, {n: spread(g) for n, g in upstream.items()}).results, expected)

    with large_memory(9):
        compare()


@pytest.mark.parametrize("far", range(3))
def test_each_row_dimension_can_step_beyond_32_bits(device, far):
    """The strides do not merge, so the kernels see all three dimensions."""
    near = torch.randn(2, 2, 2, 64, device=device).to(BF16)
    strides = [4096, 1024, 128, 1]
    strides[far] = 2**32 + 2**14

    def step(x):
        out = fusednorm.layer_norm(x.requires_grad_(), 64)
        return {"out": out.detach(), "d_x": torch.autograd.grad(out, x, near.flip(-1))[0]}

    with large_memory(9), kernels_must_run():
        x = reserve(2**32 + 2**15, BF16, device).as_strided(near.shape, strides).copy_(near)
        assert_same_bits(step(x), step(near.clone()))
        del x


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fusion", "shape", "dtype"),
    [
        ("layer", (1048641, 1, 4096), FP16),
        ("rms", (2**23 + 16, 1, 256), BF16),
        ("rms", (2**22 + 16, 1, 1025), BF16),
        ("layer", (2**17 + 16, 1, 32768), BF16),
        ("rms", (2**12 + 16, 1, 2**20), BF16),
        ("add_ada", (2**12 + 2, 256, 4096), BF16),
        ("gate_first", (2**20 + 16, 1, 4096), BF16),
        ("channel_layer", (2**12 + 2, 4096, 256), BF16),
    ],
    ids=str,
)
def test_the_last_rows_of_a_huge_tensor_equal_those_rows_alone(device, fusion, shape, dtype):
    """One tensor serves as every full-size input, which leaves memory for the outputs."""
    tail = make_call(fusion, (2, *shape[1:]), dtype, device)
    full_size = [name for name, tensor in tail.tensors.items() if tensor.shape == tail.x.shape]
    tail, upstream = tail.mapped(lambda _: tail.x, full_size), {"out": tail.x}
    expected = check(tail, upstream).results
    batched = [name for name, tensor in tail.tensors.items() if tensor.dim() > 1]

    def grown(tensor):
        """Zeros before the tail add nothing to the parameters' gradients."""
        whole = tensor.new_zeros(shape[0], *tensor.shape[1:])
        whole[-2:] = tensor
        return whole

    def compare():
        x = grown(tail.x)
        call = tail.mapped(lambda t: x if t is tail.x else grown(t), batched)
        results = run(call, {"out": x}).results
        rows = {n: results[n][-2:] for n in ("out", "summed", "d_x", "d_gate") if n in results}
        assert_same_bits(rows, expected)
        gradients = {f"d_{name}": results[f"d_{name}"] for name in tail.tensors}
        gradients |= {f"d_{name}": gradients[f"d_{name}"][-2:] for name in batched}
        assert_matches_formula(tail, upstream, rows | gradients)

    copies = 1 + len(random_upstream(tail)) + len(full_size)
    with large_memory(2 + copies * shape[0] * tail.x[0].nbytes // 2**30):
        compare()


@pytest.mark.parametrize(
    ("shape", "cause"), [((2**31, 8), "rows"), ((2**16, 2**16, 1), "rows"), ((1, 2**30 + 8), "wid")]
)
@pytest.mark.parametrize("function", [fusednorm.layer_norm, fusednorm.rms_norm])
def test_sizes_past_the_limits_are_refused_before_allocating(device, function, shape, cause):
    x = torch.zeros((), device=device).expand(shape)
    with (
        recorded_launches() as launches,
        pytorch_activity(device) as activity,
        pytest.raises((ValueError, RuntimeError), match=cause),
    ):
        function(x, shape[-1:])
    assert (launches, activity.allocated) == ([], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [2**29, 2**30 - 1])
def test_the_most_channels_have_a_plan(device, channels):
    with large_memory(34):
        x = reserve(4 * channels, torch.float32, device).view(1, channels, 4)
        assert Kernel.parse(fusednorm.explain(x, channels, dim=1)).is_streaming
