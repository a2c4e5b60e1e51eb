import pytest

from fusednorm import _extension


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
    previous = _extension.loaded
    if previous is not None and previous.device_type == "cpu":
        _extension.install(None)
        yield
        _extension.install(previous)
    else:
        yield
