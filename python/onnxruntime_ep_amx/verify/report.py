"""A comparison, for people."""

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.terminal import print_table
from onnxruntime_ep_amx.verify.comparison import Comparison, Side

_WORST_ROWS = 5
_TEXT_SHOWN = 60


def print_report(comparison: Comparison) -> None:
    for name, value in _summary(comparison).items():
        print(f"{name + ':':23}{value}")
    print("\nThe rows that differ most:")
    _print_worst(comparison)


def _summary(comparison: Comparison) -> dict[str, str]:
    exported, original = comparison.exported, comparison.original
    count, differences = len(comparison.rows), comparison.differences
    lines = {"Rows compared": f"{count:,} ({comparison.truncated:,} truncated)"}
    if comparison.tokenized_differently:
        lines["Tokenized differently"] = f"{comparison.tokenized_differently:,}"
    if comparison.model.task != "embed":
        ours, theirs = _choices(exported), _choices(original)
        lines["Label agreement"] = f"{np.mean(ours == theirs):.2%} ({sum(ours != theirs)} differ)"
        if (truth := comparison.true_labels) is not None:
            lines["Accuracy"] = (
                f"{np.mean(ours == truth):.2%} exported, {np.mean(theirs == truth):.2%} original"
            )
    median, high, largest = np.percentile(differences, [50, 99, 100])
    measure = "Distance of vectors" if comparison.model.task == "embed" else "Score difference"
    lines[measure] = f"median {median:.2g}, 99th percentile {high:.2g}, largest {largest:.2g}"
    lines["Speed-up"] = (
        f"{original.seconds / exported.seconds:.2f}x ({exported.seconds:.2f} s on "
        f"{comparison.model.back_end}, {original.seconds:.2f} s in transformers, fp32)"
    )
    return lines


def _choices(side: Side) -> NDArray[np.int64]:
    scores = side.scores
    return (scores[:, 0] > 0.5).astype(np.int64) if scores.shape[1] == 1 else scores.argmax(1)


def _print_worst(comparison: Comparison) -> None:
    model, differences = comparison.model, comparison.differences
    sides = {"exported": comparison.exported, "original": comparison.original}
    if model.task == "embed":
        sides = {}
    rows = list(comparison.rows.items())
    lines = []
    for index in np.argsort(-differences, kind="stable")[:_WORST_ROWS]:
        number, row = rows[index]
        results = (model.columns(side.scores[[index]]) for side in sides.values())
        shown = [
            " ".join([*(label[0] for label in labels), f"{score[0]:.4f}"])
            for *labels, score in results
        ]
        text = " ".join(row.texts[-1].split())
        text = text if len(text) <= _TEXT_SHOWN else text[: _TEXT_SHOWN - 3] + "..."
        lines.append([number, f"{differences[index]:.2g}", *shown, text])
    print_table(["row", "difference", *sides, "text"], lines)
