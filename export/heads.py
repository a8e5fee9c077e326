"""What a model does after its decoder: the task, its head and its template."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenizers import Tokenizer

from onnxruntime_ep_amx.export import declared
from onnxruntime_ep_amx.export.checkpoint import LM_HEAD, SCORE_HEAD, Checkpoint
from onnxruntime_ep_amx.export.tensors import Tensor
from onnxruntime_ep_amx.messages import AmxError, notice
from onnxruntime_ep_amx.prompts import (
    QWEN3_RERANKER_LABELS,
    QWEN3_RERANKER_TEMPLATE,
    load_tokenizer,
)

TASKS = ("classify", "rerank", "embed")


@dataclass(frozen=True)
class Head:
    task: str
    template: str | None
    weights: Tensor | None = None  # [labels, hidden]. An embedder has none.
    names: tuple[str, ...] = ()
    tokens: dict[str, str] | None = None
    pad_id: int | None = None  # A token that is never pooled.


def choose_head(
    checkpoint: Checkpoint, task: str | None, labels: Mapping[str, str] | None, template: str | None
) -> Head:
    if labels and not (
        isinstance(labels, Mapping) and all(isinstance(s, str) for s in (*labels, *labels.values()))
    ):
        raise AmxError(f"Labels must map each label's name to its token, as strings, not {labels}")
    if task is None:
        task = _default_task(checkpoint, labels, template)
    if task not in TASKS:
        raise AmxError(f"The task must be one of {', '.join(TASKS)}, not {task!r}")

    if task == "embed":
        if labels:
            raise AmxError("An embedder has no labels")
        declared.check_embedder(checkpoint)
        return Head(task, template)
    if checkpoint.is_classifier and labels:
        raise AmxError("Labels are for a causal model, and this checkpoint has a head of its own")
    if checkpoint.is_classifier:
        head = _score_head(checkpoint, task, template)
    else:
        head = _token_head(checkpoint, task, labels, template)
    if task == "rerank" and len(head.names) > 2:
        raise AmxError(f"A reranker has one logit or two labels, not {len(head.names)}")
    return head


def _default_task(
    checkpoint: Checkpoint, labels: Mapping[str, str] | None, template: str | None
) -> str:
    task = declared.declared_task(checkpoint)
    # Labels make a classifier of any causal model, but for a reranker's, which judge a pair.
    if task is None or (labels and (task == "embed" or "{text}" in (template or ""))):
        return "classify"
    notice(f"Exporting for the task that the checkpoint declares: {task}")
    return task


def _score_head(checkpoint: Checkpoint, task: str, template: str | None) -> Head:
    config = checkpoint.config
    unnamed = {str(index): f"LABEL_{index}" for index in range(checkpoint.score_rows)}
    id2label = config.get("id2label") or unnamed
    if not isinstance(id2label, dict) or set(id2label) != set(map(str, range(len(id2label)))):
        raise AmxError(f"The config's id2label must name the ids from 0 up: {id2label}")
    names = tuple(str(id2label[str(index)]) for index in range(len(id2label)))
    pad_id = config.get("pad_token_id")
    if not isinstance(pad_id, int | None):
        raise AmxError(f"The config's pad_token_id must be an integer, not {pad_id!r}")
    weights = checkpoint.take(SCORE_HEAD, len(names), checkpoint.architecture.hidden)
    if task == declared.named_task(checkpoint) == "rerank" and template is None:
        template = _published_template()
    return Head(task, template, weights, names, pad_id=pad_id)


def _token_head(
    checkpoint: Checkpoint, task: str, labels: Mapping[str, str] | None, template: str | None
) -> Head:
    architecture = checkpoint.architecture
    if task == "classify" and not labels:
        raise AmxError(
            "This checkpoint has no classification head: name a token for each label "
            "(--label NAME=TOKEN, with --template), or another --task"
        )
    tokenizer = load_tokenizer(checkpoint.tokenizer_file())
    tokens = dict(labels or _reranker_labels(checkpoint, tokenizer))
    if task == "rerank" and template is None:
        if architecture.family != "qwen3" or list(tokens.values()) != ["no", "yes"]:
            raise AmxError("This reranker needs a template with {query} and {document}")
        template = _published_template()

    ids = [_token_id(tokenizer, token, architecture.vocab_size) for token in tokens.values()]
    if len(set(ids)) < max(len(ids), 2):
        raise AmxError(f"Give two labels or more, each with a token of its own, not {tokens}")
    whole = checkpoint.take(LM_HEAD, architecture.vocab_size, architecture.hidden)
    rows = whole.read()[ids]
    return Head(task, template, Tensor(rows.shape, lambda: rows), tuple(tokens), tokens)


def _reranker_labels(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, str]:
    if (ids := declared.declared_answers(checkpoint)) is None:
        return QWEN3_RERANKER_LABELS
    if not all(isinstance(id, int) and 0 <= id < tokenizer.get_vocab_size() for id in ids):
        raise AmxError(f"A reranker needs a false_token_id and a true_token_id, not {ids}")
    return {"no": tokenizer.decode(ids[:1]), "yes": tokenizer.decode(ids[1:])}


def _published_template() -> str:
    notice("Using the template of Qwen3-Reranker; --template sets another")
    return QWEN3_RERANKER_TEMPLATE


def _token_id(tokenizer: Tokenizer, token: str, vocab_size: int) -> int:
    ids: list[int] = tokenizer.encode(token, add_special_tokens=False).ids
    if len(ids) != 1:
        pieces = [tokenizer.decode([id]) for id in ids]
        raise AmxError(f"A label must be one token, and {token!r} is {len(ids)}: {pieces}")
    if ids[0] >= vocab_size:
        raise AmxError(f"The token {token!r} lies outside the model's vocabulary")
    return ids[0]
