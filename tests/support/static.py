"""A static model, as Model2Vec saves it."""

import json

import numpy as np
import safetensors.numpy

from tests.support.checkpoints import VOCAB_SIZE, make_tokenizer

TABLE = np.random.default_rng(0).normal(size=(VOCAB_SIZE, 19)).astype(np.float32)


def save_model2vec(folder, path=".", cut_at=None, **tensors):
    (folder / path).mkdir(parents=True)
    tokenizer = make_tokenizer(closing_token=True).backend_tokenizer
    if cut_at:
        tokenizer.enable_truncation(cut_at, direction="left")
    tokenizer.save(str(folder / path / "tokenizer.json"))
    safetensors.numpy.save_file(
        {"embeddings": TABLE} | tensors, folder / path / "model.safetensors"
    )
    (folder / "config.json").write_text('{"model_type": "model2vec", "normalize": true}')
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 8}')  # Which none reads.
    modules = [
        {"name": kind, "path": place, "type": f"sentence_transformers.models.{kind}"}
        for kind, place in (("StaticEmbedding", path), ("Normalize", "1_Normalize"))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder
