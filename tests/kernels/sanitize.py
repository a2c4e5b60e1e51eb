"""Launches every kernel family on small tensors, for `make sanitize` to watch.

Inputs are made and results checked on the CPU, so the tool spends its time on our kernels. Nothing
is poisoned, which would hide an unwritten element from initcheck.
"""

import itertools
import os

import torch

from fusednorm._build import extension as build
from tests.support import families, fp8, oracle
from tests.support.calls import DTYPES, ROPES, make_call, make_group_call, with_heads
from tests.support.compare import assert_matches_formula, random_upstream
from tests.support.devices import SLOW_MEMORY, plan_for
from tests.support.launches import kernels_must_run
from tests.support.layouts import transposed

EVERY_STAGE = (
    "layer",
    "rms",
    "add_rms",
    "add_ada",
    "ada_token",
    "gate_first",
    "channel_layer",
    "channel_l2",
    "channel_silu",
    "layer_pre_bias",
    "dropout",
    "dropout_drop_path",
    *ROPES,
)


def exercise(extension):
    """Returns the names of the kernels launched."""
    device, launched = extension.device_type, set()
    for i, fusion in enumerate(EVERY_STAGE):
        for j, family in enumerate(families.families_of(fusion, combined=True)):
            case = families.Case(fusion, family, "cpu")
            case.plan(extension)
            launched.update(checked(case.call(DTYPES[(i + j) % len(DTYPES)]), device))
    for family in families.families_of("add_rms", combined=True):
        case = families.Case("add_rms", family, "cpu")
        case.plan(extension)
        launched.update(checked_over_its_inputs(case.call(DTYPES[1]), device))
    plan_for(extension, multiprocessors=8, clusters=False)
    for fusion, dtype in itertools.product(("layer", "add_rms"), DTYPES[1:]):
        launched.update(checked(make_call(fusion, (2, 9, 18440), dtype, "cpu"), device))
    plan_for(extension)
    for fusion, width, across in itertools.product(ROPES[1:], (1536, 75), (False, True)):
        call = make_call(fusion, (2, 5, width), DTYPES[1], "cpu")
        launched.update(checked(with_heads(call, 3, across), device))
    plan_for(extension, bytes_per_cycle=SLOW_MEMORY)
    os.environ["FUSEDNORM_SPARE_SMS"] = "2"
    for fusion, width in (("layer", 768), ("layer", 1001), ("channel_layer", 128)):
        call = make_call(fusion, (1, 200_000 // width, width), DTYPES[1], "cpu")
        launched.update(checked(call, device))
    del os.environ["FUSEDNORM_SPARE_SMS"]
    plan_for(extension, multiprocessors=1)
    for fusion, shape, dtype in itertools.product(
        ("layer", "layer_silu"), ((2, 132, 72), (2, 49, 72), (2, 20, 768)), DTYPES[1:]
    ):
        call = make_call(fusion, shape, dtype, "cpu")
        launched.update(checked(call.mapped(transposed, ["x"]), device))
    plan_for(extension)
    call = make_call("rope", (2, 5, 72), DTYPES[1], "cpu", rotary_width=72)
    launched.update(checked(call, device))
    launched.update(checked(make_call("add_ada", (64, 5, 256), DTYPES[1], "cpu"), device))
    operands = ("weight", "bias", "pre_bias", "scale", "shift")
    shapes = [(2, 24, 40, 56), (2, 30, 19, 23)]
    for shape, dtype, last in itertools.product(shapes, DTYPES[1:], (False, True)):
        call = make_group_call(shape, 3, dtype, "cpu", operands, last, activation="silu")
        launched.update(checked(call, device))
    return launched | exercise_fp8(extension)


def checked(call, device):
    upstream = random_upstream(call)
    moved = call.mapped(lambda t: t.to(device)).requiring_grad()
    with kernels_must_run() as names:
        outputs = moved()
        grads = {name: grad.to(device) for name, grad in upstream.items()}
        results = oracle.detached(outputs) | oracle.gradients(outputs, grads, moved.tensors)
    assert_matches_formula(call, upstream, {name: t.cpu() for name, t in results.items()})
    return names


def checked_over_its_inputs(call, device):
    moved = call.mapped(lambda t: t.to(device, copy=True))
    with kernels_must_run() as names:
        results = moved.with_options(out=moved.x, residual_out=moved.tensors["residual"])()
    assert_matches_formula(call, {}, {name: t.cpu() for name, t in results.items()})
    return names


def exercise_fp8(extension):
    device, launched = extension.device_type, set()
    for i, (fusion, scaling) in enumerate(itertools.product(("layer", "add_rms"), fp8.SCALINGS)):
        for j, family in enumerate(families.families_of(fusion, combined=True)):
            case = families.Case(fusion, family, "cpu")
            case.plan(extension)
            call = fp8.call_in_family(case, DTYPES[(i + j) % len(DTYPES)], scaling)
            moved = call.mapped(lambda t: t.to(device))
            with kernels_must_run() as names:
                layout = ("row_major", "column_major_aligned")[j % 2]
                results = fp8.apply(moved, scale_layout=layout, **fp8.options_for(scaling, device))
            results = {name: t.cpu() for name, t in results.items()}
            fp8.assert_matches_formula(call, results, **fp8.options_for(scaling, "cpu"))
            launched.update(names)
    return launched


def main():
    if not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA GPU. Without one, the tests run under ASan and UBSan.")
    os.environ["FUSEDNORM_STRICT"] = "1"
    torch.manual_seed(0)
    extension = build.get(torch.device("cuda", torch.cuda.current_device()))
    extension.record_launches(True)
    launched = exercise(extension)
    print(f"{len(launched)} of {len(extension.kernel_names())} kernels ran, with right results")


if __name__ == "__main__":
    main()
