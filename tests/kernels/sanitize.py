"""Launches every kernel family on small tensors, for `make sanitize` to watch.

Inputs are made and results checked on the CPU, so the tool spends its time on our kernels. Nothing
is poisoned, which would hide an unwritten element from initcheck.
"""

import itertools
import os

import torch

from benchmarks import latency
from fusednorm._build import extension as build
from tests.kernels.test_qk_norm_rope import Layer
from tests.support import elementwise, families, fp8, oracle, unnormed
from tests.support.calls import DTYPES, ROPES, make_call, make_group_call, with_heads
from tests.support.compare import assert_matches_formula, random_upstream
from tests.support.devices import SLOW_MEMORY, plan_for, plan_two_visits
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
    launched |= exercise_short_calls(extension) | exercise_without_norm(extension)
    for dtype in DTYPES[1:]:
        launched.update(elementwise.check_epilogues(extension, dtype))
    launched.update(elementwise.check_wide_sums(extension, DTYPES[1]))
    return launched | exercise_groups(extension) | exercise_fp8(extension)


def exercise_short_calls(extension):
    """Serving's calls, as decode steps and with more tokens than the short kernels take."""
    device, launched = extension.device_type, set()
    plan_for(extension, multiprocessors=2)
    for op, sizes in itertools.product(("rms", "add", "fp8", "addfp8"), ("2x1152", "1x7168")):
        with kernels_must_run() as names:
            latency.checked_call(latency.ours, f"{op}:{sizes}", device)
        launched.update(names)
    for tokens, interleaved, head in itertools.product((2, 20), (False, True), (128, 72)):
        layer = Layer(device, tokens=tokens, head=head, entries=head // (1 + interleaved))
        layer.positions[0] = -1
        leaves = layer.leaves()
        with kernels_must_run() as names:
            results = layer.together(interleaved=interleaved, rotary_dim=head)
            torch.autograd.grad(results, leaves, [torch.ones_like(each) for each in results])
        launched.update(names)
    return launched


def exercise_without_norm(extension):
    plan_for(extension, multiprocessors=2)
    problems = unnormed.gate, unnormed.rotation, unnormed.scaled_add
    shapes = (3, 9, 72), (2, 5, 769), (2, 2, 18440), (2, 1, 9001)
    return {
        kernel.name
        for make, shape, dtype in itertools.product(problems, shapes, DTYPES[1:])
        for kernel in unnormed.check(make(shape, dtype), extension.device_type)
    }


def exercise_groups(extension):
    device, launched = extension.device_type, set()
    operands = ("weight", "bias", "pre_bias", "scale", "shift")
    # The first shape takes a cluster, and the second cannot move in vectors. In the contiguous
    # format, the other three pass their output through shared memory.
    shapes = [(2, 24, 40, 56), (2, 30, 19, 23), (2, 48, 7, 7), (2, 48, 6, 6), (2, 48, 4, 4)]
    for plan, planned_shapes in ((plan_for, shapes), (plan_two_visits, shapes[:1])):
        plan(extension)
        for shape, dtype, last in itertools.product(planned_shapes, DTYPES[1:], (False, True)):
            call = make_group_call(shape, 3, dtype, "cpu", operands, last, activation="silu")
            call.x[1] += 20  # This sample's statistics take more than one pass.
            launched.update(checked(call, device))
    return launched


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
