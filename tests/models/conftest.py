import functools

import pytest

from onnxruntime_ep_amx.export import export_model
from tests.support.checkpoints import declare_mean_pooling, make_checkpoint
from tests.support.families import CASES


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """`make_checkpoint`, run once for each set of options."""
    return functools.cache(
        lambda **options: make_checkpoint(tmp_path_factory.mktemp("c"), **options)
    )


@pytest.fixture(scope="package")
def family(tmp_path_factory):
    """The checkpoint of a case of tests/support/families.py, for a task. Made once."""

    @functools.cache
    def save(case, task):
        folder = tmp_path_factory.mktemp("f")
        if task == "embed":
            declare_mean_pooling(CASES[case].save(folder, "none"))
            return folder
        return CASES[case].save(folder, "tag" if task == "tag" else "score", num_labels=19)

    return save


@pytest.fixture(scope="package")
def exported(tmp_path_factory):
    """`export_model`, run once for each set of options. `labels` is a tuple of tokens."""

    @functools.cache
    def export(checkpoint, labels=(), **options):
        labels = {token: token for token in labels}
        return export_model(checkpoint, tmp_path_factory.mktemp("e"), labels=labels, **options)

    return export
