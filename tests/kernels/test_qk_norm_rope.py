"""Queries and keys in one launch. Its oracle is two calls of `rms_norm_rope` (test_rope.py)."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fusednorm
from tests.support.calls import BF16, DTYPES, FP32
from tests.support.compare import assert_same_bits
from tests.support.devices import plan_for
from tests.support.launches import kernels, kernels_must_run, recorded_launches
from tests.support.memory import pytorch_activity
from tests.support.pairs import in_pairs

POSITIONS = 50


class Layer:
    """Six query heads and two key heads, packed beside two value heads."""

    def __init__(self, device, dtype=BF16, tokens=7, head=128, entries=None, table_dtype=None):
        def random(*shape, dtype=dtype):
            return torch.randn(shape, dtype=dtype, device=device)

        self.qkv = random(tokens, 10, head)
        self.weights = [random(head), random(head)]
        self.tables = [*random(2, POSITIONS, entries or head, dtype=table_dtype or dtype)]
        self.positions = torch.randint(POSITIONS, (tokens, 1), device=device)

    @property
    def inputs(self):
        return self.qkv[:, :6], self.qkv[:, 6:8]

    def together(self, **options):
        options.setdefault("positions", self.positions)
        return fusednorm.qk_norm_rope(*self.inputs, *self.weights, *self.tables, 1e-6, **options)

    def one_by_one(self, **options):
        """With tables that have a row for each token, and an entry for each column.

        Rows that are no whole number of vectors stay as they are, since alignment may change bits.
        """
        tables = [table[self.positions] for table in self.tables]
        entries = tables[0].shape[-1]
        if options.get("rotary_dim", 0) == 2 * entries and entries % 8 == 0:
            neighbours = options.get("interleaved")
            tables = [t.repeat_interleave(2, -1) if neighbours else t.tile(2) for t in tables]
        return [
            fusednorm.rms_norm_rope(x, weight, *tables, 1e-6, **options)
            for x, weight in zip(self.inputs, self.weights, strict=True)
        ]

    def leaves(self):
        return [tensor.requires_grad_() for tensor in (self.qkv, *self.weights)]


def same_bits(ours, theirs):
    assert_same_bits(dict(enumerate(ours)), dict(enumerate(theirs)))


@in_pairs(
    sizes=[(128, 128), (64, 64), (256, 256), (128, 32), (72, 72), (96, 48), (120, 120)],
    dtype=DTYPES,
    interleaved=[False, True],
    by_pair=[False, True],
    rounding=["once", "stepwise"],
    tokens=[1, 7, 60],
    index_dtype=[torch.int32, torch.int64],
)
def test_one_launch_has_the_bits_of_two_calls(
    extension, device, sizes, dtype, interleaved, by_pair, rounding, tokens, index_dtype
):
    plan_for(extension, multiprocessors=2)
    head, rotated = sizes
    layer = Layer(device, dtype, tokens, head, entries=rotated // (1 + by_pair))
    layer.positions = layer.positions.to(index_dtype)
    options = {"interleaved": interleaved, "rotary_dim": rotated, "rounding": rounding}
    leaves = layer.leaves()
    upstream = [torch.randn_like(x) for x in layer.inputs]
    with recorded_launches() as forward, pytorch_activity(device) as activity:
        ours = layer.together(**options)
    with recorded_launches() as backward:
        gradients = torch.autograd.grad(ours, leaves, upstream)
    assert (len(forward), activity.work) == (1, [])
    assert sum(kernel.is_backward for kernel in kernels(backward)) == 1 and len(backward) <= 2
    theirs = layer.one_by_one(**options)
    same_bits([*ours, *gradients], [*theirs, *torch.autograd.grad(theirs, leaves, upstream)])


@in_pairs(
    head=[64, 72, 128, 256],
    table_dtype=[BF16, FP32],
    interleaved=[False, True],
    by_pair=[False, True],
    options=[{}, {"rounding": "stepwise", "out_dtype": BF16}, {"weight_offset": 1.0}],
)
def test_a_decode_step_has_the_bits_of_a_prefill(
    extension, device, head, table_dtype, interleaved, by_pair, options
):
    layer = Layer(device, BF16, 40, head, head // (1 + by_pair), table_dtype)
    layer.qkv[1] *= 1e25  # Its squares overflow, so its statistics take a second pass.
    options = options | {"interleaved": interleaved, "rotary_dim": head}
    plan_for(extension, multiprocessors=2)
    with recorded_launches() as names:
        prefill = layer.together(**options)
        layer.qkv, layer.positions = layer.qkv[:2], layer.positions[:2]
        step = layer.together(**options)
    # No short kernel reads fp32 tables of half a head that is no whole number of vectors.
    has_short_kernel = (head, table_dtype) != (72, FP32)
    assert not kernels(names)[0].is_short
    assert kernels(names)[1].is_short or not has_short_kernel
    same_bits(step, [out[:2] for out in prefill])


@in_pairs(head=[128, 72, 30, 2048], tokens=[2, 30], interleaved=[False, True])
def test_in_place_leaves_the_values_alone(extension, device, head, tokens, interleaved):
    plan_for(extension, multiprocessors=1)
    layer = Layer(device, tokens=min(tokens, 2**15 // head), head=head)
    expected = [*layer.together(interleaved=interleaved), layer.qkv[:, 8:].clone()]
    for _ in range(2):  # The second call is replayed.
        other = copy.deepcopy(layer)
        targets = other.inputs
        results = other.together(interleaved=interleaved, out=targets)
        assert all(result is target for result, target in zip(results, targets, strict=True))
        same_bits([*results, other.qkv[:, 8:]], expected)


def test_keys_go_straight_into_a_cache(device):
    layer = Layer(device)
    cache = torch.zeros(2, 20, 128, dtype=BF16, device=device)  # [H, S, D]
    queries = torch.empty_like(layer.inputs[0])
    with recorded_launches() as names, pytorch_activity(device) as activity:
        layer.together(out=(queries, cache[:, 5:12].transpose(0, 1)))
    assert (len(names), activity.work) == (1, [])
    same_bits([queries, cache[:, 5:12].transpose(0, 1)], layer.together())
    assert not cache[:, :5].any() and not cache[:, 12:].any()


@in_pairs(tokens=[4, 40], index_dtype=[torch.int32, torch.int64], head=[128, 30])
def test_a_position_out_of_range_gives_nan_in_its_rows(
    extension, device, tokens, index_dtype, head
):
    plan_for(extension, multiprocessors=1)
    layer = Layer(device, tokens=tokens, head=head, entries=16)
    expected = layer.together(rotary_dim=16)
    layer.positions = layer.positions.to(index_dtype)
    far = 2**32 + 1 if index_dtype == torch.int64 else 2**31 - 1
    layer.positions[:3, 0] = torch.tensor([-1, POSITIONS, far])
    qkv, *_ = layer.leaves()
    results = layer.together(rotary_dim=16)
    [gradient] = torch.autograd.grad(results, qkv, [torch.ones_like(each) for each in results])
    for result in (*results, gradient[:, :8]):
        assert result[:3].isnan().all() and result[3:].isfinite().all()
    same_bits([each[3:] for each in results], [each[3:] for each in expected])


@pytest.mark.parametrize("across_heads", [False, True])
def test_heads_first_with_a_batch(device, across_heads):
    q, k = (torch.randn(2, 5, heads, 64, device=device) for heads in (4, 2))
    weights = [torch.randn(x.shape[-2] * 64 if across_heads else 64, device=device) for x in (q, k)]
    cos, sin = torch.randn(2, POSITIONS, 64, device=device)
    positions = torch.randint(POSITIONS, (2, 5, 1), device=device)
    if not across_heads:
        q, k, positions = (t.transpose(1, 2) for t in (q, k, positions))
    options = {"across_heads": across_heads}
    expected = [
        fusednorm.rms_norm_rope(x, weight, cos[positions], sin[positions], **options)
        for x, weight in zip((q, k), weights, strict=True)
    ]
    with kernels_must_run():
        results = fusednorm.qk_norm_rope(q, k, *weights, cos, sin, positions=positions, **options)
    same_bits(results, expected)
    assert [each.stride() for each in results] == [each.stride() for each in expected]
    fusednorm.qk_norm_rope(q, k, *weights, cos, sin, positions=positions, out=(q, k), **options)
    same_bits([q, k], expected)


@pytest.mark.parametrize("trained", ["q_weight", "tables", "only q is used"])
def test_some_gradients_alone(device, trained):
    layer = Layer(device, FP32, entries=64)
    leaves = {"q_weight": layer.weights[:1], "tables": layer.tables}.get(trained, layer.weights)
    layer.tables = [table.clone() for table in layer.tables]
    leaves = [t.requires_grad_() for t in (layer.tables if trained == "tables" else leaves)]

    def gradients(results):
        used = results if trained == "tables" else results[:1]
        loss = sum(each.sin().sum() for each in used)
        return torch.autograd.grad(loss, leaves, allow_unused=True)

    assert_close(
        gradients(layer.together(rotary_dim=128)), gradients(layer.one_by_one(rotary_dim=128)),
        rtol=1e-4, atol=1e-4,
    )  # fmt: skip


def test_the_fallback_agrees():
    layer = Layer("cpu", torch.float64, entries=64)
    assert_close(layer.together(rotary_dim=128), tuple(layer.one_by_one(rotary_dim=128)))
    layer.positions[0] = POSITIONS
    q, _ = layer.together(rotary_dim=128)
    assert q[0].isnan().all() and q[1:].isfinite().all()


class Rotation(torch.nn.Module):
    def __init__(self, layer, in_place):
        super().__init__()
        self.constants, self.in_place = (*layer.weights, *layer.tables), in_place

    def forward(self, qkv, positions):
        q, k = qkv[:, :6], qkv[:, 6:8]
        out = (q, k) if self.in_place else None
        return fusednorm.qk_norm_rope(q, k, *self.constants, 1e-6, positions=positions, out=out)


TOOLS = {
    "compile": lambda module, _: torch.compile(module, backend="aot_eager", fullgraph=True),
    "inductor": lambda module, _: torch.compile(module, fullgraph=True),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "trace": lambda module, inputs: torch.jit.trace(module, inputs, check_trace=False),
    "vmap": lambda module, _: (
        lambda qkv, at: [t[0] for t in torch.vmap(module, (0, None))(qkv[None], at)]
    ),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_tools_run_the_kernels(device, tool, in_place):
    torch._dynamo.reset()
    layer = Layer(device)
    expected = layer.together()
    function = TOOLS[tool](Rotation(layer, in_place), (layer.qkv.clone(), layer.positions))
    with kernels_must_run():
        same_bits(function(layer.qkv, layer.positions), expected)
    if in_place:
        same_bits(layer.inputs, expected)


def overlapping(layer):
    q, k = layer.inputs
    return {"out": (q, q[:, :2])}


BAD_CALLS = {
    "out\\[0\\] overlaps [qk]": lambda layer: {"out": (layer.qkv[:, 2:8], layer.qkv[:, 8:])},
    "overlaps out\\[1\\]": overlapping,
    "pair of tensors": lambda layer: {"out": layer.inputs[0]},
    "has shape": lambda layer: {"out": layer.inputs[::-1]},
    "int32 or int64": lambda layer: {"positions": layer.positions.float()},
    "does not broadcast": lambda layer: {"positions": layer.positions[:, 0]},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_changes_nothing(device, message):
    layer = Layer(device)
    before = layer.qkv.clone()
    with recorded_launches() as names, pytest.raises((ValueError, TypeError), match=message):
        layer.together(**BAD_CALLS[message](layer))
    assert names == [] and torch.equal(layer.qkv, before)


def test_queries_and_keys_must_be_alike(device):
    layer = Layer(device)
    q, k = layer.inputs
    with pytest.raises(ValueError, match="only in their number of heads"):
        fusednorm.qk_norm_rope(q, k.float(), *layer.weights, *layer.tables)
