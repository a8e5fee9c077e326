"""A multi-vector model in the three layouts that sentence-transformers reads.

Those are its own, PyLate's, and that of Stanford's ColBERT.
"""

import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import Settings, SourceModel
from onnxruntime_ep_amx.export.metadata.st_modules import (
    Module,
    Normalize,
    Step,
    read_step,
    width_after,
)
from onnxruntime_ep_amx.messages import AmxError

STANFORD_CLASS = "HF_ColBERT"
STANFORD_FILE = "artifact.metadata"
PYLATE_DENSE = "pylate.models.Dense.Dense"

_TOKENS = "token_embeddings"
_QUERY_LENGTH = 32
_PUNCTUATION = list(string.punctuation)
_LENGTH_KEYS = ("query_length", "document_length")
# Any of these makes a folder's queries expand, unless it says otherwise.
_PYLATE_KEYS = {
    *(*_LENGTH_KEYS, "do_query_expansion", "attend_to_expansion_tokens", "attend_to_mask_tokens"),
    *("query_prefix", "document_prefix", "skiplist_words"),
}


@dataclass(frozen=True)
class Colbert:
    """In the terms of sentence-transformers' own layout."""

    transformer: Settings  # Its `query_length`, `document_length` and `query_expansion`.
    mask: Settings | None  # Those of MultiVectorMask, if there is one.
    steps: Sequence[Step]  # On every token.
    prefixes: dict[str, str] = field(default_factory=dict)  # They open each role's prompt.
    projects_inline: bool = False  # Whether the model's own `linear` comes before the steps.


def is_stanford(model: SourceModel) -> bool:
    return STANFORD_CLASS in model.settings.get("architectures", list, [])


def read_stanford(model: SourceModel) -> Colbert:
    source = model.sources[0]
    source.download(STANFORD_FILE)
    stored = Settings.read(source.folder / STANFORD_FILE)
    transformer = {
        "document_length": stored.get("doc_maxlen", int),
        "query_expansion": _fixed_expansion(
            stored.get("query_maxlen", int), stored.values.get("attend_to_mask_tokens")
        ),
    }
    prefixes = {
        "query": f"{stored.get('query_token_id', str) or '[unused0]'} ",
        "document": f"{stored.get('doc_token_id', str) or '[unused1]'} ",
    }
    skipped = _PUNCTUATION if stored.values.get("mask_punctuation", True) else []
    mask = Settings(stored.where, {"skiplist_words": skipped})
    return Colbert(Settings(stored.where, transformer), mask, [Normalize()], prefixes, True)


def read_modules(model: SourceModel, st: SentenceTransformersConfig) -> Colbert:
    stored = st.model
    kind = stored.get("model_type", str, None if is_stanford(model) else "SentenceTransformer")
    # PyLate's first folders are those of a dense embedder, whose projection goes to each token.
    converts = kind == "SentenceTransformer"
    steps, mask = _token_steps(st.modules, model.hidden, converts)
    if converts and all(isinstance(step, Normalize) for step in steps):
        raise AmxError(f"{model.name} has no projection, so it is no multi-vector model")

    keys = {role: f"{role}_prefix" for role in ("query", "document")}
    prefixes = {
        role: stored.get(key, str, "") for role, key in keys.items() if key in stored.values
    }
    if converts or kind == "ColBERT":
        usual = _PUNCTUATION if prefixes or not converts else []
        skipped = stored.get("skiplist_words", list[str], usual)
        if mask:
            raise AmxError(f"{model.name} has both a MultiVectorMask and PyLate's own")
        mask, steps = Settings(stored.where, {"skiplist_words": skipped}), [*steps, Normalize()]
    transformer = Settings(stored.where, {**_pylate_arguments(stored), **st.transformer.values})
    return Colbert(transformer, mask, steps, prefixes)


def _pylate_arguments(stored: Settings) -> dict[str, Any]:
    values = stored.values
    arguments = {key: values[key] for key in (*_LENGTH_KEYS, "query_expansion") if key in values}
    expands = _PYLATE_KEYS & values.keys() and values.get("do_query_expansion") is not False
    if expands and "query_expansion" not in values:
        attends = values.get("attend_to_expansion_tokens", values.get("attend_to_mask_tokens"))
        length = arguments.pop("query_length", None)
        arguments["query_expansion"] = _fixed_expansion(length, attends)
    return arguments


def _fixed_expansion(length: int | None, attends: object) -> dict[str, Any]:
    return {"strategy": "fixed", "length": length or _QUERY_LENGTH, "attend": bool(attends)}


def _token_steps(
    modules: Sequence[Module], width: int, converts: bool
) -> tuple[list[Step], Settings | None]:
    steps: list[Step] = []
    mask = None
    for module in modules:
        options, kind = module.settings(), module.kind.replace(PYLATE_DENSE, "Dense")
        reads = options.get("module_input_name", str, _TOKENS if kind == "Dense" else None)
        if (kind == "Normalize" and reads != _TOKENS) or (kind == "Pooling" and converts):
            continue
        if kind == "MultiVectorMask" and mask is None:
            mask = options
            continue
        if kind not in ("Dense", "Normalize"):
            raise AmxError(
                f"The module {kind} in {module.source.folder / module.path} is not supported. In a "
                "multi-vector model, Dense, Normalize and one MultiVectorMask are"
            )
        if not (converts and reads == "sentence_embedding"):
            options.get("module_input_name", Literal["token_embeddings"])
            options.get("module_output_name", Literal["token_embeddings"])
        steps.append(step := read_step(module._replace(kind=kind), options, width))
        width = width_after([step], width)
    return steps, mask
