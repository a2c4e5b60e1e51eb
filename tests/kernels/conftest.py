import pytest

from tests.support.families import Case


@pytest.fixture
def case(request, extension):
    """One fusion in one kernel family; see `in_every_family`."""
    case = Case(*request.param, extension.device_type)
    case.plan(extension)
    return case
