import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    yield
    torch.compiler.reset()
