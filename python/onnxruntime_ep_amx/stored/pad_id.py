"""The id that a graph's callers pad with, as the files beside it tell."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE, TOKENIZER_FILE, read_json

_NAMES = (TOKENIZER_FILE, "tokenizer_config.json", "special_tokens_map.json", CONFIG_FILE)
_USUAL_MASK_TOKENS = ("[MASK]", "<mask>")


def pad_id_files(graph: Path) -> list[Path]:
    """The nearest of each kind. On the hub, graphs lie in onnx/, below their tokenizer."""
    folders = graph.parents[: 2 if graph.parent.name == "onnx" else 1]
    found = {name: file for x in folders[::-1] for name in _NAMES if (file := x / name).is_file()}
    return list(found.values())


def read_pad_id(files: list[Path]) -> int | None:
    """The tokenizer's word comes before the config's, which may be another model's default.

    The mask token is never taken for padding. ColBERT's tokenizers pad with it, and each of those
    places is then read.
    """
    # These files are no part of the graph, which runs without them.
    with suppress(AmxError, AttributeError, KeyError, TypeError, ValueError):
        contents = {file.name: read_json(file) for file in files}
        tokenizer, settings, special, config = (contents.get(name, {}) for name in _NAMES)
        ids = {x["content"]: int(id) for id, x in settings.get("added_tokens_decoder", {}).items()}
        ids |= {x["content"]: x["id"] for x in tokenizer.get("added_tokens", ())}
        tokens = special | settings
        masks = [ids.get(x) for x in (_text(tokens.get("mask_token")), *_USUAL_MASK_TOKENS)]
        candidates = (
            (tokenizer.get("padding") or {}).get("pad_id"),
            ids.get(_text(tokens.get("pad_token"))),
            config.get("pad_token_id"),
        )
        return next((x for x in candidates if type(x) is int and x not in masks), None)
    return None


def _text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token
