"""A classifier's labels: those of its own head, or tokens of a causal model's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from onnxruntime_ep_amx.export.metadata.source_model import Notices, SourceModel
from onnxruntime_ep_amx.export.metadata.st_modules import Module
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import ScoreFunction

_LABELS_SHOWN = 6


def head_labels(
    model: SourceModel, options: ExportOptions, count: int, notices: Notices
) -> tuple[str, ...]:
    """The names of a head's `count` logits."""
    numbered = [f"LABEL_{index}" for index in range(count)]
    stored = model.config.get("id2label") or dict(enumerate(numbered))
    ids = {str(id): str(name) for id, name in stored.items()} if isinstance(stored, dict) else {}
    if not isinstance(stored, dict) or set(ids) != set(map(str, range(len(ids)))):
        raise AmxError(f"The config's id2label must name the ids from 0 up: {stored}")
    names = [ids[str(index)] for index in range(len(ids))]
    if options.label_names is not None:
        names = list(options.label_names)
        if count and len(names) != count:
            raise AmxError(f"The head has {count} labels, and {len(names)} names were given")
    for name, uses in Counter(names).items():
        if uses > 1:
            raise AmxError(
                f"{uses} labels are named {name!r}, so their scores could not be told apart: give "
                "each its own name with --label-names"
            )
    is_adapter = len(model.sources) > 1
    if is_adapter and count > 1 and not (options.problem_type or model.config.get("problem_type")):
        unnamed = " and --label-names its labels" if names == numbered else ""
        notices.guesses.append(
            "a text has exactly one label. PEFT does not save what the adapter was trained for: "
            f"--problem-type multi_label_classification gives it independent scores{unnamed}."
        )
    return tuple(names)


def with_distinct_labels(config: Mapping[str, Any], warnings: list[str]) -> dict[str, Any]:
    """ImageNet has two labels named "crane"."""
    stored = config.get("id2label")
    names = {id: str(name) for id, name in stored.items()} if isinstance(stored, dict) else {}
    if not (repeated := [name for name, uses in Counter(names.values()).items() if uses > 1]):
        return dict(config)
    warnings.append(
        f"several labels are named {repeated[0]!r}, so such names now end in their ids."
    )
    distinct = {id: f"{name} ({id})" if name in repeated else name for id, name in names.items()}
    return {**config, "id2label": distinct}


def describe_labels(labels: Sequence[str], function: ScoreFunction) -> str:
    shown = ", ".join(map(repr, labels[:_LABELS_SHOWN]))
    more = f" and {len(labels) - _LABELS_SHOWN} more" if len(labels) > _LABELS_SHOWN else ""
    return f"{'raw logits' if function == 'identity' else function} for {shown}{more}"


def label_token_ids(tokens: Mapping[str, str], tokenizer: Tokenizer) -> tuple[int, ...]:
    """Each label's one token. Empty if any has several, as the whole vocabulary is then needed."""
    ids = [tuple(tokenizer.encode(each, add_special_tokens=False).ids) for each in tokens.values()]
    if len({*filter(None, ids)}) < max(len(ids), 2):
        raise AmxError(f"Give two labels or more, each with a token of its own, not {tokens}")
    return tuple(id for (id,) in ids) if max(map(len, ids)) == 1 else ()


def logit_score_ids(module: Module) -> dict[str, int]:
    """The tokens with which a reranker says no and yes. It may only have the second."""
    settings = module.settings()
    ids = {"no": settings.get("false_token_id", int), "yes": settings.get("true_token_id", int)}
    if ids["yes"] is None or min(id for id in ids.values() if id is not None) < 0:
        raise AmxError(f"{settings.where} must give a true_token_id, and no id below 0")
    return {name: id for name, id in ids.items() if id is not None}
