import pytest


@pytest.fixture(scope="module", autouse=True)
def files_made_in_this_process():
    """A new process for each would spend ten seconds on importing torch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bench.inputs.models.in_new_process", lambda write, *given: write(*given))
        yield
