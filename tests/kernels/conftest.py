import pytest

from tests.support import families


@pytest.fixture
def case(request, extension):
    """One fusion in one kernel family; see `in_every_family`."""
    return families.prepare(extension, *request.param)
