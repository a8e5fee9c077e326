import pytest

from tests.load.traffic import Traffic
from tests.support.folders import exported  # noqa: F401


@pytest.fixture
def traffic(exported, isa):  # noqa: F811
    """For a model whose template has a fixed start: the only state that a session keeps."""
    return Traffic(exported("prompted").folder)
