"""The task that a checkpoint declares for itself.

Qwen3-Reranker and Qwen3-Embedding both call themselves causal models in `config.json`. What they
are stands in their sentence-transformers modules or, in a copy without those, only in their name.
"""

import re
from typing import Any

from onnxruntime_ep_amx.export.checkpoint import Checkpoint
from onnxruntime_ep_amx.folder import read_json
from onnxruntime_ep_amx.messages import AmxError

_PUBLISHED_NAME = re.compile(r"qwen3-(reranker|embedding)", re.IGNORECASE)


def declared_task(checkpoint: Checkpoint) -> str | None:
    if checkpoint.is_classifier:
        # Either model is also a popular base for classifiers, which keep its name.
        one_logit = checkpoint.score_rows == 1
        return "rerank" if one_logit and named_task(checkpoint) == "rerank" else None
    if checkpoint.find("1_LogitScore/config.json"):
        return "rerank"
    if checkpoint.find("1_Pooling/config.json"):
        return "embed"
    return named_task(checkpoint)


def named_task(checkpoint: Checkpoint) -> str | None:
    names = [source.name for source in checkpoint.sources]
    for name in (*names, str(checkpoint.config.get("_name_or_path"))):
        if checkpoint.architecture.family == "qwen3" and (found := _PUBLISHED_NAME.findall(name)):
            return "rerank" if found[-1].lower() == "reranker" else "embed"
    return None


def declared_answers(checkpoint: Checkpoint) -> list[Any] | None:
    """The ids of the tokens with which a reranker says no and yes."""
    if (file := checkpoint.find("1_LogitScore/config.json")) is None:
        return None
    declared = read_json(file)
    return [declared.get("false_token_id"), declared.get("true_token_id")]


def check_embedder(checkpoint: Checkpoint) -> None:
    """Refuse an embedder that was trained to do more, or other, than take its last token."""
    if checkpoint.find("2_Dense/config.json"):
        raise AmxError("An embedder with a Dense module (2_Dense) is not supported")
    if file := checkpoint.find("1_Pooling/config.json"):
        pooling = read_json(file)
        modes = [key for key, value in pooling.items() if key.startswith("pooling_mode_") and value]
        mode = pooling.get("pooling_mode", " and ".join(modes))
        if mode not in ("lasttoken", ["lasttoken"], "pooling_mode_lasttoken"):
            raise AmxError(f"The embedder's pooling, {mode}, is not supported: only lasttoken is")
