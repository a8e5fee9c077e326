import functools

import pytest

from onnxruntime_ep_amx.export import export_model
from tests.support.checkpoints import make_checkpoint


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """`make_checkpoint`, run once for each set of options."""
    return functools.cache(
        lambda **options: make_checkpoint(tmp_path_factory.mktemp("c"), **options)
    )


@pytest.fixture(scope="package")
def exported(tmp_path_factory):
    """`export_model`, run once for each set of options. `labels` is a tuple of tokens."""

    @functools.cache
    def export(checkpoint, labels=(), **options):
        labels = {token: token for token in labels}
        return export_model(checkpoint, tmp_path_factory.mktemp("e"), labels=labels, **options)

    return export
