"""Bad arguments raise an exception that names the cause, before any launch."""

import pytest
import torch

import fusednorm
from tests.support.calls import BF16, FUSIONS, make_call
from tests.support.compare import check
from tests.support.launches import recorded_launches

SHAPE = (2, 6, 64)
OPERANDS = [(fusion, name) for fusion, (_, operands, _) in FUSIONS.items() for name in operands]


def assert_refused(call, *words):
    for variant in (call, call.mapped(_requiring_grad)):
        with (
            recorded_launches() as launches,
            pytest.raises((TypeError, ValueError, IndexError, RuntimeError)) as raised,
        ):
            variant()
        assert launches == []
        for word in words:
            assert word in str(raised.value)
    check(make_call("layer", SHAPE, BF16, call.x.device))  # The CUDA context lives on.


def _requiring_grad(tensor):
    return tensor.detach().requires_grad_(tensor.is_floating_point())


@pytest.mark.parametrize("width", [56, 72])
@pytest.mark.parametrize(("fusion", "name"), OPERANDS)
def test_an_operand_of_the_wrong_width(device, fusion, name, width):
    call = make_call(fusion, SHAPE, BF16, device)
    call = call.mapped(lambda t: t.new_ones(*t.shape[:-1], width), [name])
    assert_refused(call, name, str(width), "64")


@pytest.mark.parametrize(
    ("fusion", "name"),
    [pair for pair in OPERANDS if pair[1] in ("residual", "gate", "scale", "shift")],
)
def test_an_operand_with_the_wrong_batch(device, fusion, name):
    call = make_call(fusion, SHAPE, BF16, device)
    assert_refused(call.mapped(lambda t: t.new_ones(5, *t.shape[1:]), [name]), name, "[5, ", "[2, ")


@pytest.mark.parametrize(("fusion", "name"), OPERANDS)
def test_an_operand_on_another_device(device, fusion, name):
    elsewhere = "cpu" if device == "cuda" else "meta"
    call = make_call(fusion, SHAPE, BF16, device).mapped(lambda t: t.to(elsewhere), [name])
    assert_refused(call, name, elsewhere)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.bool])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_operands_that_are_not_floating_point(device, fusion, dtype):
    call = make_call(fusion, SHAPE, BF16, device)
    for name in call.tensors:
        assert_refused(call.mapped(lambda t: t.to(dtype), [name]), str(dtype))


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize(
    ("option", "value"),
    [("rounding", "twice"), ("out_dtype", torch.int32), ("eps", "small"), ("no_such_option", 1)],
)
def test_bad_common_options(device, fusion, option, value):
    assert_refused(make_call(fusion, SHAPE, BF16, device).with_options(**{option: value}), option)


@pytest.mark.parametrize(
    ("fusion", "options", "words"),
    [
        ("layer", {"normalized_shape": (32,)}, ["normalized_shape", "32", "64"]),
        ("rms", {"normalized_shape": (5, 64)}, ["normalized_shape", "5"]),
        ("rms", {"normalized_shape": (1, 2, 6, 64)}, ["normalized_shape"]),
        ("rms", {"normalized_shape": ()}, ["normalized_shape"]),
        ("add_rms", {"normalized_shape": (32,)}, ["normalized_shape", "32", "64"]),
        ("add_rms", {"residual_dtype": torch.int64}, ["residual_dtype"]),
        ("add_layer", {"dim": 1}, ["dim"]),
        ("channel_layer", {"dim": 3, "normalized_shape": (64,)}, ["dim", "3"]),
        ("channel_layer", {"dim": 2, "normalized_shape": (64,)}, ["normalized_shape", "64"]),
        ("channel_layer", {"normalized_shape": (64, 6)}, ["normalized_shape"]),
        ("ada_frame", {"frame_seqlen": 4}, ["frame_seqlen", "4", "6"]),
        ("ada_frame", {"frame_seqlen": 3}, ["scale", "[2, 3, 1, 64]", "[2, 6, 64]"]),
        ("ada_frame", {"frame_seqlen": 0}, ["frame_seqlen"]),
        ("ada_sample", {"norm": "batch"}, ["norm", "batch"]),
        ("gate_after", {"activation": "gelu"}, ["activation", "gelu"]),
        ("gate_after", {"dim": 1}, ["dim"]),
        ("gate_first", {"group_size": 48}, ["group_size", "48", "64"]),
        ("gate_first", {"group_size": 0}, ["group_size"]),
        ("gate_first", {"group_size": -8}, ["group_size"]),
    ],
    ids=str,
)
def test_options_that_do_not_fit(device, fusion, options, words):
    assert_refused(make_call(fusion, SHAPE, BF16, device).with_options(**options), *words)


def test_adaln_needs_batch_length_and_channels(device):
    call = make_call("ada_sample", SHAPE, BF16, device)
    assert_refused(call.with_tensors(x=call.x[0, 0]), "x", "[64]")


def test_the_message_names_the_function_and_both_shapes(device):
    x, weight = torch.randn(4, 1024, device=device), torch.randn(512, device=device)
    with pytest.raises((ValueError, RuntimeError)) as raised:
        fusednorm.rms_norm(x, (1024,), weight)
    assert "rms_norm: weight has shape [512], but normalized_shape is [1024]" in str(raised.value)
