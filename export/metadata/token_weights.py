"""sentence-transformers' SparseStaticEmbedding: a weight for each token, in place of a model."""

import glob
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxruntime_ep_amx.export.metadata.source_model import Notices, SourceModel
from onnxruntime_ep_amx.export.metadata.st_modules import Module
from onnxruntime_ep_amx.export.metadata.tokenizer import SavedTokenizer, read_tokenizer
from onnxruntime_ep_amx.export.tensors import Floats
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import read_json
from onnxruntime_ep_amx.stored.validation import has_type

_IDF_FILE = "idf.json"
_UNLIMITED = 2**63


class TokenWeights(NamedTuple):
    weights: Floats
    max_length: int


def read_token_weights(module: Module, model: SourceModel, shared: SavedTokenizer) -> TokenWeights:
    """The module has a tokenizer of its own, which must split texts as the model's does."""
    own = read_tokenizer(model.inside(module.path), {}, False, Notices())
    if own is None or _splitting(own) != _splitting(shared):
        raise AmxError(f"{model.name} has another tokenizer in {module.path} than its model has")
    size = shared.tokenizer.get_vocab_size()
    if module.settings().get("path", str, "").endswith(".json"):
        weights = _read_idf(module, shared, size)
    else:
        weights = module.tensors({"weight": (size,)})[0].read()
    return TokenWeights(weights, own.max_length or _UNLIMITED)


def _splitting(saved: SavedTokenizer) -> object:
    parts = json.loads(saved.tokenizer.to_str())
    added = {token["content"]: token["id"] for token in parts["added_tokens"]}
    return parts["normalizer"], parts["pre_tokenizer"], parts["model"], added


def _read_idf(module: Module, saved: SavedTokenizer, size: int) -> Floats:
    """The config's `path` is where the authors had it. A published model holds it at its top."""
    module.source.download(glob.escape(_IDF_FILE))
    stored = read_json(file := Path(module.source.folder, _IDF_FILE))
    if not has_type(stored, dict[str, float]):
        raise AmxError(f"{file} does not map tokens to numbers")
    weights = np.zeros(size, np.float32)
    for token, weight in stored.items():
        if (id := saved.tokenizer.token_to_id(token)) is None:
            raise AmxError(f"{file} weighs {token!r}, which is not in the vocabulary")
        weights[id] = weight
    return weights
