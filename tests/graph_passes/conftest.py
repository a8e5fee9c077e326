import functools

import pytest

from onnxruntime_ep_amx.export import export_model
from tests.support.checkpoints import make_checkpoint

KINDS = {
    "classifier": ("qwen3", "score", {"pad_token_id": 0}, {}),
    "labels": ("qwen2", "causal", {}, {"labels": {"yes": "yes", "no": "no"}, "template": "{text}"}),
    "embedder": ("llama", "none", {"attention_bias": True}, {"task": "embed"}),
}


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """From a key of KINDS to a checkpoint and the file of its standard graph."""

    @functools.cache
    def export(kind):
        family, head, config, arguments = KINDS[kind]
        folder = tmp_path_factory.mktemp(kind)
        checkpoint = make_checkpoint(folder / "checkpoint", family, head, **config)
        export_model(checkpoint, folder / "standard", fuse=False, **arguments)
        return checkpoint, folder / "standard" / "model.onnx"

    return export
