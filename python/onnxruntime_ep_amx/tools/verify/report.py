"""A comparison, for people."""

from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.terminal import print_table
from onnxruntime_ep_amx.tools.verify.comparison import Comparison, Side, tokenized_differently
from onnxruntime_ep_amx.tools.verify.reference import REPLY_TOKENS
from onnxruntime_ep_amx.tools.verify.replies import ReplyComparison

_SIDES = ("exported", "original")
_WORST_ROWS = 5
_TEXT_SHOWN = 60
_TOKENS_SHOWN = 6


def print_report(comparison: Comparison | ReplyComparison) -> None:
    for name, value in _summary(comparison).items():
        print(f"{name + ':':23}{value}")
    if different := tokenized_differently(comparison):
        _print_first_difference(comparison, different[0])
    print("\nThe rows that differ most:")
    _print_worst(comparison)


def _summary(comparison: Comparison | ReplyComparison) -> dict[str, str]:
    count, differences = len(comparison.rows), comparison.differences
    truncated = sum(row.truncated for row in comparison.encoded)
    overrides = comparison.task.manifest.overrides
    told = [name for name in overrides if name != "at_most_tokens"]  # Of formats 1 to 3.
    lines = {
        "Weights": "match their checksum" if comparison.checksummed else "have no checksum",
        "Reference": f"{comparison.reference.name}, in fp32",
        "Passed on, unchecked": ", ".join(told) or "nothing",
        "Rows compared": f"{count:,} ({truncated:,} truncated)",
    }
    if different := tokenized_differently(comparison):
        lines["Tokenized differently"] = f"{len(different):,}"
    if isinstance(comparison, ReplyComparison):
        lines |= _reply_agreement(comparison)
        ours, theirs = np.sum([each.seconds for each in comparison.results], axis=0)
    else:
        lines |= _agreement(comparison)
        ours, theirs = comparison.exported.seconds, comparison.original.seconds
    median, high, largest = np.percentile(differences, [50, 99, 100])
    measure = "Distance of vectors" if comparison.task.NAME == "embed" else "Score difference"
    lines[measure] = f"median {median:.2g}, 99th percentile {high:.2g}, largest {largest:.2g}"
    lines["Speed-up"] = (
        f"{theirs / ours:.2f}x ({ours:.2f} s on {comparison.task.model.back_end}, "
        f"{theirs:.2f} s in the reference, a row at a time)"
    )
    return lines


def _agreement(comparison: Comparison) -> dict[str, str]:
    exported, original, count = comparison.exported, comparison.original, len(comparison.rows)
    lines = {}
    if comparison.task.NAME == "tag":
        differ = sum(a != b for a, b in zip(exported.entities, original.entities, strict=True))
        lines["The same entities"] = f"{1 - differ / count:.2%} of rows ({differ} differ)"
    elif comparison.task.NAME != "embed":
        manifest, reranks = comparison.task.manifest, comparison.task.NAME == "rerank"
        function = manifest.relevance_function if reranks else manifest.score_function
        threshold = 0.5 if function == "sigmoid" else 0
        ours, theirs = _choices(exported, threshold), _choices(original, threshold)
        lines["Label agreement"] = f"{np.mean(ours == theirs):.2%} ({sum(ours != theirs)} differ)"
        if (truth := comparison.true_labels) is not None:
            lines["Accuracy"] = (
                f"{np.mean(ours == truth):.2%} exported, {np.mean(theirs == truth):.2%} original"
            )
    return lines


def _reply_agreement(comparison: ReplyComparison) -> dict[str, str]:
    replies = [each.replies for each in comparison.results]
    differ = sum(ours != theirs for ours, theirs in replies)
    share = f"{1 - differ / len(replies):.2%} of rows, in up to {REPLY_TOKENS} greedy tokens"
    return {"The same reply": f"{share} ({differ} differ)"}


def _choices(side: Side, threshold: float) -> NDArray[np.int64]:
    scores = side.scores
    return (scores[:, 0] > threshold).astype(np.int64) if scores.shape[1] == 1 else scores.argmax(1)


def _print_first_difference(comparison: Comparison | ReplyComparison, index: int) -> None:
    sides = dict(zip(_SIDES, comparison.prompts[index], strict=True))
    pairs = enumerate(zip_longest(*sides.values()))
    first = next(position for position, (ours, theirs) in pairs if ours != theirs)
    print(f"\nThe ids of row {list(comparison.rows)[index]} first differ at token {first + 1}:")
    lines = []
    for name, ids in sides.items():
        shown = ids[first : first + _TOKENS_SHOWN]
        tokens = comparison.reference.tokenizer.convert_ids_to_tokens(shown)
        lines.append([name, len(ids), " ".join(map(str, shown)), " ".join(map(str, tokens))])
    print_table(["model", "length", "ids from there", "tokens"], lines)


def _print_worst(comparison: Comparison | ReplyComparison) -> None:
    differences, rows = comparison.differences, list(comparison.rows.items())
    sides = () if comparison.task.NAME in ("embed", "tag") else _SIDES
    lines = []
    for index in np.argsort(-differences, kind="stable")[:_WORST_ROWS]:
        number, row = rows[index]
        shown = _results(comparison, index) if sides else []
        lines.append([number, f"{differences[index]:.2g}", *shown, _shortened(str(row.texts[-1]))])
    print_table(["row", "difference", *sides, "text"], lines)


def _results(comparison: Comparison | ReplyComparison, index: int) -> list[str]:
    if isinstance(comparison, ReplyComparison):
        replies = comparison.results[index].replies
        return [_shortened(comparison.reference.tokenizer.decode(ids)) for ids in replies]
    sides = comparison.exported, comparison.original
    labels = comparison.task.labels if comparison.task.NAME == "classify" else [""]
    rows = (side.scores[index] for side in sides)
    return [f"{labels[row.argmax()]} {row.max():.4f}".lstrip() for row in rows]


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _TEXT_SHOWN else text[: _TEXT_SHOWN - 3] + "..."
