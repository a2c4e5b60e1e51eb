"""Every compiled kernel runs and is right."""


from tests.support.calls import CHANNEL, DTYPES, FUSIONS, make_call
from tests.support.compare import check, random_upstream, run
from tests.support.devices import LESSER_GPUS, plan_for
from tests.support.layouts import LAYOUTS

# The planner is free to choose any tile, so the kernels are found by trying widths.
WIDTHS = (8, 24, 64, 96, 192, 384, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384)


def candidates(extension):
    """Yields (fusion, width, change to the call), having set the plan that goes with it."""
    plan_for(extension)
    for width in WIDTHS:
        for fusion in FUSIONS:
            if fusion not in CHANNEL or width == WIDTHS[0]:
                yield fusion, width, lambda t: t
                yield fusion, width, LAYOUTS["misaligned"]
    plan_for(extension, **LESSER_GPUS["sm_75"])
    yield "layer", 40000, lambda t: t


def test_every_compiled_kernel_is_launched_and_checked(extension, device):
    checked = set()
    for fusion, width, lay_out in candidates(extension):
        for dtype in DTYPES:

            def call_with(shape, fusion=fusion, dtype=dtype, lay_out=lay_out):
                return make_call(fusion, shape, dtype, device).mapped(lay_out, ["x"])

            trial = call_with((1, 8 if fusion in CHANNEL else 2, width))
            outcome = run(trial, random_upstream(trial))
            if not checked.issuperset(outcome.forward + outcome.backward):
                outcome = check(call_with((2, 8 * max(1024 // width, 1), width)))
                checked.update(outcome.forward + outcome.backward)
    names = extension.kernel_names()
    assert len(names) == len(set(names))
    assert checked == set(names)
