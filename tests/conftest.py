"""Runs each kernel test on the GPU, or on the CPU emulator when there is none."""

import os
from collections import defaultdict

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

# Inductor takes much longer to compile vectorised CPU code, whose speed no test depends on.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

HAS_GPU = torch.cuda.is_available()
# Memory that one xdist worker keeps cached is lost to another's tests of huge tensors.
_MOST_CACHED_BYTES = 2**30
_SAMPLED_CASES = 5


def pytest_addoption(parser):
    group = parser.getgroup("fusednorm")
    group.addoption(
        "--property-examples",
        type=int,
        default=240,
        help="random calls that the property test tries, shared between the xdist workers",
    )
    group.addoption(
        "--property-seed", type=int, default=0, help="which random calls the property test tries"
    )
    group.addoption(
        "--sample",
        metavar="FOLDER",
        help=f"run only {_SAMPLED_CASES} cases of each test function in this folder of tests/",
    )
    group.addoption(
        "--sanitized-emulator",
        action="store_true",
        help="use the emulator built with ASan and UBSan, whose runtimes must be preloaded",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and skips without one")
    config.addinivalue_line("markers", "emulator: needs the CPU emulator, and skips on a GPU")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # The xdist workers already fill the cores.


def _sampled(items, folder):
    """Keeps every test function, and spreads its remaining cases evenly over its list."""
    by_function = defaultdict(list)
    for item in items:
        by_function[item.path, item.originalname].append(item)
    for (path, _), cases in by_function.items():
        step = -(-len(cases) // _SAMPLED_CASES) if path.parent.name == folder else 1
        yield from cases[::step]


def pytest_collection_modifyitems(config, items):
    if folder := config.getoption("--sample"):
        items[:] = list(_sampled(items, folder))
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("emulator") and HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs the emulator, used only without a GPU"))


def pytest_make_parametrize_id(val):
    return str(val).removeprefix("torch.") if isinstance(val, torch.dtype) else None


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_is_recorded_yet():
    """Whether a call is replayed must not depend on which tests ran before."""
    from fusednorm import functional

    for name in functional.__all__:
        getattr(functional, name).memo.clear()


@pytest.fixture
def extension(request, monkeypatch):
    """The module whose kernels this test runs, recording its launches. Fallbacks raise."""
    from fusednorm._build import extension as build

    monkeypatch.setenv("FUSEDNORM_STRICT", "1")
    monkeypatch.delenv("FUSEDNORM_DISABLE", raising=False)
    previous = build.loaded
    if HAS_GPU:
        module = build.get(torch.device("cuda", torch.cuda.current_device()))
        assert module is not None, build.why_not(torch.device("cuda"))
    else:
        from tests import emulator

        module = emulator.load(sanitize=request.config.getoption("--sanitized-emulator"))
        build.install(module)
    module.record_launches(True)
    module.take_launches()

    yield module

    module.record_launches(False)
    module.pretend_device(0, 0, True, 0, 0)
    if not HAS_GPU:
        module.reverse_threads(False)
        build.install(previous)
    elif torch.cuda.memory_reserved() > _MOST_CACHED_BYTES:
        torch.cuda.empty_cache()


@pytest.fixture
def device(extension):
    """Where tensors must be for the kernels to run: "cuda", or "cpu" under the emulator."""
    return extension.device_type


@pytest.fixture
def case(request, extension):
    """One fusion in one kernel family; see `in_every_family`."""
    from tests.support.families import Case

    case = Case(*request.param, extension.device_type)
    case.plan(extension)
    return case
