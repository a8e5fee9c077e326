"""A model with no layers: Model2Vec's, or sentence-transformers' StaticEmbedding.

It has a vector for each token, and a text's is their mean. No config need tell of it.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnxruntime_ep_amx.export.architecture import Architecture
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import bert
from onnxruntime_ep_amx.export.metadata.st_modules import MODULES_FILE, Module, list_modules
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.export.tensors import NUMBERS, Floats, Tensor, open_tensors
from onnxruntime_ep_amx.messages import AmxError

MAX_LENGTH = 32_768  # It has no positions to run out of, but a text's vectors are held at once.
NAMES = replace(bert.NAMES, words="embedding", positions=None, embedding_norm=None)
_TABLE = f"{NAMES.words}.weight"


class StaticModel(NamedTuple):
    config: dict[str, Any]
    architecture: Architecture
    tensors: dict[str, Tensor]


def static_module(source: Source) -> Module | None:
    modules = list_modules(source) if (source.folder / MODULES_FILE).is_file() else []
    return modules[0] if modules and modules[0].kind == "StaticEmbedding" else None


def read_static(source: Source) -> StaticModel:
    table = _table(source)
    sizes = dict(zip(("vocab_size", "hidden_size"), table.shape, strict=True))
    config = {"model_type": "static_embedding", **sizes, "max_position_embeddings": MAX_LENGTH}
    unused = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "intermediate_size"), 1)
    base = bert.describe(Config(config | unused))
    architecture = replace(base, names=NAMES, layers=[], token_types=0, masked_head=None)
    return StaticModel(config, architecture, {_TABLE: table})


def _table(source: Source) -> Tensor:
    """Model2Vec may store a weight for each token, and a mapping to rows that tokens share."""
    stored = open_tensors(source, "model", NUMBERS)
    vectors = stored.get(_TABLE) or stored.get("embeddings")
    if vectors is None or len(vectors.shape) != 2:
        raise AmxError(f"{source.name} holds no table named {_TABLE} or embeddings")
    mapping, weights = stored.get("mapping"), stored.get("weights")
    tokens = (mapping or vectors).rows
    if any(each and each.shape != (tokens,) for each in (mapping, weights)):
        raise AmxError(f"The mapping and weights of {source.name} need a number for each token")

    def read() -> Floats:
        table = vectors.read()
        if mapping:
            if not np.isin(rows := mapping.read(), np.arange(len(table))).all():
                raise AmxError(f"The mapping of {source.name} names rows that its table lacks")
            table = table[rows.astype(np.int64)]
        return table * weights.read()[:, None] if weights else table

    return Tensor((tokens, vectors.shape[1]), read)
