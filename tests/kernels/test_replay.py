"""A repeated call runs none of our Python, and gives what the Python would have given."""

import concurrent.futures
import contextlib
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusednorm
from fusednorm._op.replay import replayed
from tests.support import fp8
from tests.support.calls import (
    BF16,
    FP16,
    FP32,
    FUSIONS,
    Call,
    make_call,
    make_group_call,
    with_heads,
)
from tests.support.compare import assert_same_bits
from tests.support.frames import must_replay, our_frames
from tests.support.launches import recorded_launches
from tests.support.layouts import LAYOUTS

SHAPE = (2, 6, 32)


def of(fusion, **options):
    return functools.partial(make_call, fusion, SHAPE, BF16, **options)


def transposed_heads(device):
    call = with_heads(of("rope")(device), 2, across=False)
    return call.mapped(lambda t: t.transpose(-3, -2), ["x", "cos", "sin"]).with_tensors(weight=None)


EVERY_OPERAND = ("weight", "bias", "pre_bias", "scale", "shift")
# Beside the usual fusions, these have calls whose Python takes views, copies or new tensors.
CALLS = {name: of(name) for name in (*FUSIONS, "damped")} | {
    "group": functools.partial(make_group_call, (2, 8, 3, 3), 2, BF16, operands=EVERY_OPERAND),
    "instance": functools.partial(make_group_call, (2, 8, 5), None, FP32, operands=["shift"]),
    "merged": of("add_rms", operands={"weight": "LC"}, normalized_shape=SHAPE[1:]),
    "grouped_gate": of("gate_after", group_size=8),
    "broadcast_residual": of("add_rms", operands={"residual": "C"}),
    "first_block": of("add_rms", operands={"residual": None}, residual=None),
    "scalar_scale": lambda d: of("drop_path")(d).mapped(lambda t: t[0, 0, 0], ["branch_scale"]),
    "tables_by_pair": of("rope", rotary_width=16, rotary_dim=32),
    "across_heads": lambda device: with_heads(of("rope")(device), 2, across=True),
    "transposed_heads": transposed_heads,
}


def in_python(function):
    """Returns the function as it is without its wrappers, which never replays."""
    return function.__wrapped__


def observed(call: Call):
    """Runs the call, and returns all that a user could tell about its results."""
    results = call()
    facts = {
        name: (t.stride(), t._is_view(), t.is_inference(), type(t.grad_fn).__name__)
        for name, t in results.items()
    }
    return results, facts


def with_gradients(call, results):
    trained = {name: t for name, t in call.tensors.items() if t.requires_grad}
    if not trained:
        return results
    outputs = list(results.values())
    grads = torch.autograd.grad(outputs, list(trained.values()), [t.detach() for t in outputs])
    return results | dict(zip(trained, grads, strict=True))


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", CALLS)
def test_a_second_call_is_replayed_on_its_own_tensors(device, name, trains):
    first, second = (CALLS[name](device).requiring_grad(None if trains else []) for _ in range(2))
    expected, expected_facts = observed(second)
    getattr(fusednorm, first.function).memo.clear()
    first()
    with must_replay():
        results, facts = observed(second)
    assert facts == expected_facts
    assert_same_bits(with_gradients(second, results), with_gradients(second, expected))


@pytest.mark.parametrize("layout", fp8.SCALINGS)
@pytest.mark.parametrize("is_in_place", [False, True])
def test_fp8_output_is_replayed(device, layout, is_in_place):
    def run(call, options):
        given = {"residual_out": call.tensors["residual"]} if is_in_place else {}
        return fp8.apply(call, **options, **given)

    first, second = (make_call("add_rms", (2, 3, 256), BF16, device) for _ in range(2))
    options = fp8.options_for(layout, device)
    run(first, fp8.options_for(layout, device))
    originals = second.mapped(torch.clone)
    with must_replay():
        results = run(second, options)
    fp8.assert_matches_formula(originals, results, **options)
    assert (results["summed"] is second.tensors["residual"]) == is_in_place
    assert (results["scales"] is options.get("scale")) == (layout == "static")


def test_each_replay_of_dropout_draws_as_python_would(device):
    x, residual = torch.randn(2, 4, 64, device=device)
    torch.manual_seed(1)
    run = in_python(fusednorm.add_rms_norm)
    expected = [run(x, residual, 64, dropout_p=0.5) for _ in range(2)]
    fusednorm.add_rms_norm(x, residual, 64, dropout_p=0.5)
    torch.manual_seed(1)
    with must_replay():
        results = [fusednorm.add_rms_norm(x, residual, 64, dropout_p=0.5) for _ in range(2)]
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert not torch.equal(results[0][1], results[1][1])


class Subclass(torch.Tensor):
    pass


def outcome(function, arguments):
    """Returns what a call gives: its error, or its results with their types and layouts."""
    try:
        results = function(**arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        return type(error), str(error)
    with torch._C.DisableTorchFunctionSubclass():
        return [(type(t), t.dtype, t.stride(), t.requires_grad, t.tolist()) for t in results]


CHANGES = {
    "dtype": ("weight", lambda t: t.to(FP32)),
    "float64": ("input", lambda t: t.double()),
    "integers": ("input", lambda t: t.view(torch.int16)),
    "shape": ("weight", lambda t: t[:-1].clone()),
    "rank": ("weight", lambda t: t[None]),
    "broadcast": ("residual", lambda t: t[:1].clone()),
    "strides": ("input", lambda t: t.mT.contiguous().mT),
    "alignment": ("input", LAYOUTS["misaligned"]),
    "device": ("weight", lambda t: t.to("meta")),
    "gradient": ("weight", lambda t: t.requires_grad_()),
    "negated view": ("residual", torch._neg_view),
    "sparse": ("residual", lambda t: t.to_sparse()),
    "subclass": ("input", lambda t: t.as_subclass(Subclass)),
    "absent": ("residual", lambda t: None),
    "eps": ("eps", lambda eps: 0.5),
    "type of a number": ("normalized_shape", lambda shape: [32.0]),
    "inside a list": ("normalized_shape", lambda shape: shape.insert(0, 6) or shape),
    "string": ("rounding", lambda text: "stepwisE"),
    "keyword": ("weight_offset", lambda _: 1.0),
    "dtype option": ("residual_dtype", lambda _: FP16),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_argument_gives_pythons_result_or_error(device, change):
    x, residual, weight = of("add_rms")(device).tensors.values()
    arguments = {
        "input": x, "residual": residual, "normalized_shape": [32], "weight": weight, "eps": 1e-6,
        "rounding": "stepwise", "residual_dtype": BF16,
    }  # fmt: skip
    outcome(fusednorm.add_rms_norm, arguments)
    name, changed = CHANGES[change]
    arguments[name] = changed(arguments.get(name))
    expected = outcome(in_python(fusednorm.add_rms_norm), arguments)
    assert [outcome(fusednorm.add_rms_norm, arguments) for _ in range(2)] == [expected] * 2


def test_arguments_that_were_one_tensor_may_then_be_two(device):
    x = torch.randn(4, 32, device=device, requires_grad=True)
    fusednorm.add_rms_norm(x, x, 32)
    for residual in (x.detach().requires_grad_(), torch.randn_like(x, requires_grad=True)):
        _, summed = fusednorm.add_rms_norm(x, residual, 32)
        assert torch.equal(summed, x + residual)
        assert all(grad.eq(1).all() for grad in torch.autograd.grad(summed.sum(), (x, residual)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_that_was_allowed_without_gradients_is_refused_with_them(device, mode):
    x, weight = torch.randn(4, 32, device=device), torch.ones(32, device=device).requires_grad_()
    with mode():
        fusednorm.rms_norm(x, 32, weight, out=x)
    with pytest.raises(ValueError, match="out= records no gradient"):
        fusednorm.rms_norm(x, 32, weight, out=x)


def test_autocast_is_part_of_a_calls_kind(device, monkeypatch):
    monkeypatch.setattr("fusednorm.functional.plain._AUTOCAST_WIDENS", {(True, device)})
    x = torch.randn(4, 32, dtype=BF16, device=device)
    for is_on in (False, True, False, True):
        with torch.autocast(device, BF16, enabled=is_on):
            assert fusednorm.layer_norm(x, 32).dtype == (FP32 if is_on else BF16)


def test_a_tangent_is_carried_after_a_call_without_one(device):
    x, tangent = torch.randn(4, 32, device=device), torch.randn(4, 32, device=device)
    fusednorm.rms_norm(x, 32)
    with forward_ad.dual_level():
        results = [
            forward_ad.unpack_dual(norm(forward_ad.make_dual(x, tangent), (32,)))
            for norm in (fusednorm.rms_norm, torch.rms_norm)
        ]
    torch.testing.assert_close(*results)


def test_modes_and_tracers_see_a_call_that_has_been_recorded(device):
    seen = []

    def note(self, func, types, args=(), kwargs=None):
        seen.append(getattr(func, "__name__", ""))
        return func(*args, **kwargs or {})

    x, scale = torch.randn(2, 3, 32, device=device), torch.randn(2, 32, device=device)
    fusednorm.adaln_modulate(x, scale)
    with type("Dispatches", (TorchDispatchMode,), {"__torch_dispatch__": note})():
        fusednorm.adaln_modulate(x, scale)
    assert "norm.default" in seen
    with type("Functions", (TorchFunctionMode,), {"__torch_function__": note})():
        fusednorm.adaln_modulate(x, scale)
    assert "unsqueeze" in seen
    traced = torch.jit.trace(lambda *args: fusednorm.adaln_modulate(*args), (x, scale))
    assert "fusednorm::adaln_modulate" in str(traced.graph)


def test_a_default_device_and_the_profiler_leave_calls_fast(device):
    x = torch.randn(4, 32, device=device)
    with torch.device(device), torch.profiler.profile() as profile:
        fusednorm.rms_norm(x, 32)
        with must_replay():
            fusednorm.rms_norm(x, 32)
    assert [event.name for event in profile.events()].count("fusednorm::norm") == 2


def test_a_replayed_write_returns_its_targets_and_tells_autograd(device):
    def run(x, residual):
        return fusednorm.add_rms_norm(x, residual, 32, out=x, residual_out=residual)

    run(*[torch.randn(4, 32, device=device) for _ in range(2)])
    x, residual = (torch.randn(4, 32, device=device) for _ in range(2))
    expected = fusednorm.add_rms_norm(x, residual, 32)
    with must_replay():
        out, summed = run(x, residual)
    assert out is x and summed is residual and (x._version, residual._version) == (1, 1)
    torch.testing.assert_close((x, residual), expected, rtol=0, atol=0)


def test_a_write_that_needs_a_copy_is_replayed_with_it(device):
    for check in (contextlib.nullcontext, must_replay):
        x, out = torch.randn(3, 4, 8, device=device), torch.zeros(3, 8, 4, device=device).mT
        with check():
            fusednorm.rms_norm(x, (4, 8), out=out)
        torch.testing.assert_close(out, torch.rms_norm(x, (4, 8)))


@pytest.mark.parametrize("shares_storage", [True, False])
def test_an_overlap_is_refused_after_a_call_that_had_none(device, shares_storage):
    memory = torch.randn(12, 32, device=device)
    target = memory if shares_storage else torch.from_dlpack(memory)
    fusednorm.rms_norm(memory[:4], 32, out=torch.empty_like(memory[:4]))
    fusednorm.rms_norm(memory[:4], 32, out=target[4:8])
    fusednorm.rms_norm(memory[:4], 32, out=target[:4])
    with recorded_launches() as names, pytest.raises(ValueError, match="out overlaps input"):
        fusednorm.rms_norm(memory[:4], 32, out=target[3:7])
    assert not names


def test_slices_of_a_cache_share_one_recording(device):
    x, cache = torch.randn(1, 32, device=device), torch.zeros(5, 1, 32, device=device)
    fusednorm.rms_norm(x, 32, out=cache[0])
    with must_replay():
        for position in range(1, 5):
            fusednorm.rms_norm(x, 32, out=cache[position])
    assert torch.equal(cache, fusednorm.rms_norm(x, 32).expand_as(cache))


def test_a_weight_whose_memory_was_freed_is_refused(device):
    x, weight = torch.randn(4, 32, device=device), torch.ones(32, device=device)
    fusednorm.rms_norm(x, 32, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="weight has no storage"):
        fusednorm.rms_norm(x, 32, weight)


def test_a_checkpoint_may_record_in_one_pass_and_replay_in_the_other(device):
    x = torch.randn(2, 3, 32, device=device, requires_grad=True)
    scale = torch.randn(2, 32, device=device, requires_grad=True)
    out = checkpoint(fusednorm.adaln_modulate, x, scale, use_reentrant=False)
    expected = in_python(fusednorm.adaln_modulate)(x, scale)
    grads = [torch.autograd.grad(y, (x, scale), x.detach()) for y in (out, expected)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_a_recording_keeps_no_tensor_alive(device):
    call = of("ada_sample")(device).requiring_grad()
    references = [weakref.ref(t) for t in (*call.tensors.values(), *call().values())]
    del call
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_the_memo_is_bounded_and_threads_may_share_it(extension, device):
    x = torch.randn(1, 8, device=device)

    def is_right(number):
        # Every other call is of one kind, which is replayed while other threads empty the memo.
        eps = float(number * (number % 2))
        out, expected = fusednorm.rms_norm(x, 8, eps=eps), torch.rms_norm(x, (8,), eps=eps)
        return len(fusednorm.rms_norm.memo) <= extension.most_programs and out.allclose(expected)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(2 * extension.most_programs + 100)))


class Doubled(torch.autograd.Function):
    """Its forward is the identity, so only its gradient tells whether it ran."""

    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def without_gradient(x):
    with torch.no_grad():
        return x.clone()


def through_the_operator(x):
    with torch.no_grad():
        options = (False, 0.0, -1, 0.0, 0.0, None, FP32, None, "silu", False, False)
        return torch.ops.fusednorm.norm(x, *[None] * 9, *options)[0]


UNREPEATABLE = {
    "a value": lambda x: x.roll(int(x.argmax())),
    "Python's data": lambda x: x + torch.tensor([1.0] * 8, device=x.device),
    "an outside tensor": lambda x: x.data,
    "a Function": Doubled.apply,
    "another gradient mode": without_gradient,
    "another library's operator": through_the_operator,
}


@pytest.mark.parametrize("step", UNREPEATABLE)
def test_a_function_that_cannot_be_repeated_runs_every_time(device, step):
    runs = []

    @replayed
    def function(x):
        runs.append(x)
        return fusednorm.rms_norm(UNREPEATABLE[step](x), 8)

    for _ in range(3):
        function(torch.randn(2, 8, device=device, requires_grad=True))
    assert len(runs) == 3


def test_a_function_may_make_several_calls_and_return_nested_results(device):
    def both(q, k):
        return (fusednorm.rms_norm(q, 8), None), torch.cat([fusednorm.layer_norm(k, 8), q])

    function = replayed(both)
    function(*torch.randn(2, 3, 8, device=device))
    q, k = torch.randn(2, 3, 8, device=device)
    with must_replay():
        results = function(q, k)
    torch.testing.assert_close(results, both(q, k), rtol=0, atol=0)


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_patched_modules_are_replayed(device, trains):
    model = nn.Sequential(nn.GroupNorm(2, 16), nn.LayerNorm(32)).to(device)
    first, second = (torch.randn(2, 16, 32, device=device) for _ in range(2))
    expected = model(second)
    fusednorm.patch(model)
    with torch.set_grad_enabled(trains):
        model(first)
        with our_frames() as names, recorded_launches() as launches:
            out = model(second)
    assert names.count("replay") == len(launches) == 2 and "run" not in names
    assert out.requires_grad == trains
    torch.testing.assert_close(out, expected)


def test_a_patched_modules_copy_of_its_input_is_replayed(device):
    norm = nn.GroupNorm(2, 16).to(device)
    first, second = (torch.randn(2, 32, 16, device=device).mT for _ in range(2))
    expected = norm(second)
    fusednorm.patch(norm)
    with torch.no_grad():
        norm(first)
        with our_frames() as names:
            out = norm(second)
    assert "replay" in names and "run" not in names
    torch.testing.assert_close(out, expected)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x):
        return self.linear(self.norm(x + self.linear(x)))


@torch.no_grad()
def test_a_fused_call_is_replayed(device):
    model = nn.Sequential(Block(), Block()).to(device)
    x = torch.randn(4, 32, device=device)
    expected = model(x)
    report = fusednorm.fuse(model)
    for _ in range(3):
        model(torch.randn_like(x))
    with our_frames() as names:
        out = model(x)
    assert report.fused and names.count("replay") == 2 and "fused_norm" not in names
    torch.testing.assert_close(out, expected)
