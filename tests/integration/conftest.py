import pytest

from fusednorm._build import extension as build


@pytest.fixture
def fresh_compiler():
    """No graph from another test or an earlier run, which would skip the code under test."""
    import torch._inductor.config

    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1):
        yield
    torch.compiler.reset()


@pytest.fixture
def without_kernels():
    """CPU tensors take the fallback, as they do for users."""
    previous = build.loaded
    if previous is not None and previous.device_type == "cpu":
        build.install(None)
        yield
        build.install(previous)
    else:
        yield
