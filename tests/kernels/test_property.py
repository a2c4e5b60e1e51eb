"""Random calls against the formula. `--property-examples 5000 -n 12` is the long run."""

import functools
import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.support import fp8
from tests.support.calls import BRANCHES, CHANNEL, DTYPES, FUSIONS, TABLES, make_call, with_heads
from tests.support.compare import check, random_upstream
from tests.support.devices import KIB, SLOW_MEMORY, plan_for
from tests.support.layouts import laid_out

SHARDS = 12  # Separate tests, so that xdist can spread them.

dtypes = st.sampled_from(DTYPES)
widths = st.one_of(
    st.integers(1, 70),
    st.integers(1, 3000),
    st.integers(1, 40).map(lambda vectors: 8 * vectors),
    st.integers(1, 600).map(lambda vectors: 8 * vectors),
    st.builds(
        lambda power, step: 2**power + step, st.integers(5, 15), st.sampled_from([0, 8, -1, 1])
    ),
)
modulation_spellings = st.sampled_from(["BC", "B1C", "BLC", "BF1C", "1C", "11C", "1LC", "1F1C"])
table_spellings = st.sampled_from(["B1R", "BLR", "1LR", "LR", "R"])


def sometimes(draw, one_in=3):
    return draw(st.integers(1, one_in)) == one_in


def draw_operands(draw, fusion):
    _, spellings, _ = (FUSIONS | BRANCHES)[fusion]
    operands = {name: draw(st.sampled_from(["C", None])) for name in ("weight", "bias")}
    if "cos" in spellings:
        parameters = {name: spelling for name, spelling in operands.items() if name in spellings}
        return {name: draw(table_spellings) for name in TABLES} | parameters
    if "scale" in spellings:
        operands["scale"] = spelling = draw(modulation_spellings)
        operands["shift"] = draw(st.sampled_from([spelling, None]))
        if "branch_scale" in spellings:
            factors = [spelling, None, "C", "B11", "B1C", "BL1"]
            operands["branch_scale"] = draw(st.sampled_from(factors))
    return operands


def draw_options(draw, call):
    choices = {
        "rounding": st.sampled_from(["once", "stepwise"]),
        "eps": st.sampled_from([1e-6, 1e-5, 0.1]),
    }
    if sometimes(draw, 5):
        choices["out_dtype"] = dtypes
    if "residual" in call.tensors and sometimes(draw, 5):
        choices["residual_dtype"] = dtypes
    if "scale" in call.tensors:
        choices |= {"norm": st.sampled_from(["layer", "rms"]), "add_one_to_scale": st.booleans()}
    elif call.function == "l2_norm":
        choices["eps"] = st.sampled_from([1e-12, 0.1, 3.0])
    else:
        if "cos" not in call.tensors:
            choices["in_place"] = st.booleans()
        if "weight" in call.tensors:
            choices["weight_offset"] = st.sampled_from([0.0, 1.0, -0.25])
    if "gate" in call.tensors:
        width = call.x.shape[-1]
        sizes = [width // groups for groups in (1, 2, 3, 8, width) if width % groups == 0]
        choices["activation"] = st.sampled_from(["silu", "sigmoid"])
        choices["group_size"] = st.sampled_from([None, *sizes])
    return draw(st.fixed_dictionaries(choices))


def draw_rank(draw, call):
    """Regroups the rows of a call whose other operands do not depend on how they are grouped."""
    full_size = [name for name in ("x", "residual", "gate") if name in call.tensors]
    if any(t.dim() > 1 for name, t in call.tensors.items() if name not in full_size):
        return call
    dim = call.options.get("dim", 2)
    width = call.x.shape[dim]
    rows, sizes = call.x.numel() // width, []
    for _ in range(draw(st.integers(0, 4))):
        sizes.append(draw(st.sampled_from([n for n in range(1, rows + 1) if rows % n == 0])))
        rows //= sizes[-1]
    sizes += [rows] if rows > 1 else []
    if "dim" in call.options:
        dim = draw(st.integers(0, len(sizes)))
        call = call.with_options(dim=dim - draw(st.sampled_from([0, len(sizes) + 1])))
    sizes.insert(dim if "dim" in call.options else len(sizes), width)
    return call.mapped(lambda t: t.reshape(sizes), full_size)


def draw_layout(draw, tensor):
    last = tensor.dim() - 1
    orders = st.permutations(range(last)).map(lambda leading: [*leading, last])
    tensor = laid_out(
        tensor,
        order=draw(st.permutations(range(last + 1)) if sometimes(draw, 4) else orders),
        offset=draw(st.sampled_from([0, 8, 1, 2, 3, 4, 7])),
        step=draw(st.sampled_from([1, 1, 1, 2, 3])),
        padding=draw(st.sampled_from([0, 8, 1, 4])),
    )
    if sometimes(draw, 5) and tensor.numel():
        tensor = tensor.narrow(draw(st.integers(0, last)), 0, 1).expand(tensor.shape)
    return tensor


@st.composite
def problems(draw, device):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    fusion, width = draw(st.sampled_from([*FUSIONS, *BRANCHES])), draw(widths)
    most_rows = max((2**19 if device == "cuda" else 2**15) // width, 2)
    batch = draw(st.integers(1, min(most_rows, 5)))
    length = draw(st.integers(1, min(most_rows // batch, 300)))
    if fusion in CHANNEL and length > 8 and draw(st.booleans()):
        length -= length % 8
    operands = draw_operands(draw, fusion)
    pairs = draw(st.integers(0, width // 2)) if "cos" in operands and sometimes(draw) else None
    call = make_call(
        fusion,
        (batch, length, width),
        draw(dtypes),
        device,
        operands=operands,
        rotary_width=pairs and 2 * pairs,
    )
    call = draw_rank(draw, call.with_options(**draw_options(draw, call)))
    if "cos" in operands and draw(st.booleans()):
        heads = draw(st.sampled_from([n for n in range(1, 33) if width % n == 0]))
        call = with_heads(call, heads, across=draw(st.booleans()))

    if sometimes(draw):
        call = call.mapped(lambda t: t.to(draw(dtypes)) if draw(st.booleans()) else t)
    upstream = random_upstream(call)
    if len(upstream) == 2 and sometimes(draw):
        del upstream[draw(st.sampled_from(["summed", "out"]))]
    if draw(st.booleans()):

        def scattered(tensor):
            return draw_layout(draw, tensor) if sometimes(draw, 2) else tensor

        call, upstream = call.mapped(scattered), {n: scattered(g) for n, g in upstream.items()}
    used = [name for name, tensor in call.tensors.items() if tensor.numel()]
    wanted = tuple(name for name in used if sometimes(draw, 4) == (name in TABLES))
    return functools.partial(check, call, upstream if wanted else {}, wanted)


@st.composite
def fp8_problems(draw, device):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    fusion, width = draw(st.sampled_from(fp8.FUSIONS)), draw(widths)
    scaling = draw(st.sampled_from(fp8.SCALINGS))
    if scaling == "group":
        width += -width % fp8.GROUP
    rows = draw(st.integers(1, min(max((2**19 if device == "cuda" else 2**15) // width, 2), 300)))
    operands = draw_operands(draw, fusion)
    call = make_call(fusion, (1, rows, width), draw(dtypes), device, operands=operands)
    options = draw_options(draw, call)
    options = {name: options[name] for name in options.keys() - {"in_place", "out_dtype"}}
    call = draw_rank(draw, call.with_options(**options))
    if sometimes(draw):
        call = call.mapped(lambda t: t.to(draw(dtypes)) if draw(st.booleans()) else t)
    if draw(st.booleans()):
        call = call.mapped(lambda t: draw_layout(draw, t) if sometimes(draw, 2) else t)
    options = fp8.options_for(scaling, device) | {"out_dtype": draw(st.sampled_from(fp8.DTYPES))}
    return functools.partial(fp8.check, call, **options)


@st.composite
def checks(draw, device):
    return draw(fp8_problems(device) if sometimes(draw, 6) else problems(device))


plans = st.none() | st.fixed_dictionaries(
    {
        "multiprocessors": st.sampled_from([3, 8, 132]),
        "shared_bytes": st.sampled_from([227 * KIB, 163 * KIB, 99 * KIB, 64 * KIB, 32 * KIB]),
        "clusters": st.booleans(),
        "bytes_per_cycle": st.sampled_from([13, 19, SLOW_MEMORY]),
    }
)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_calls_match_the_formula(extension, device, pytestconfig, shard, monkeypatch):
    monkeypatch.setenv("FUSEDNORM_SPARE_SMS", "2" * (shard % 2))

    @seed(pytestconfig.getoption("--property-seed") * SHARDS + shard)
    @settings(
        max_examples=math.ceil(pytestconfig.getoption("--property-examples") / SHARDS),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        # A failure prints its call, and shrinking it can take minutes.
        phases=[Phase.generate],
    )
    @given(checks(device), plans)
    def matches_the_formula(check_problem, plan):
        extension.pretend_device(0, 0, True, 0, 0)
        if plan:
            plan_for(extension, **plan)
        check_problem()
        if device == "cpu":
            extension.reverse_threads(True)
            check_problem()
            extension.reverse_threads(False)

    matches_the_formula()
