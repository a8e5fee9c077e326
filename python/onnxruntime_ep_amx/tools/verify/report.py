"""A comparison, for people."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxruntime_ep_amx.terminal import print_table

if TYPE_CHECKING:
    from onnxruntime_ep_amx.tools.verify.comparison import Comparison

_SIDES = ("exported", "original")
_WORST_ROWS = 5
_TEXT_SHOWN = 60
_TOKENS_SHOWN = 6


def print_report(
    comparison: Comparison[Any], true_labels: Sequence[int] | None, *, checksummed: bool
) -> None:
    model, different = comparison.task.model, comparison.tokenized_differently()
    truncated = sum(row.truncated for row in comparison.encoded)
    told = [it for it in model.manifest.overrides if it != "at_most_tokens"]  # Of formats 1 to 3.
    median, high, largest = np.percentile(comparison.differences, [50, 99, 100])
    spread = f"median {median:.2g}, 99th percentile {high:.2g}, largest {largest:.2g}"
    ours, theirs = comparison.seconds
    lines = {
        "Weights": "match their checksum" if checksummed else "have no checksum",
        "Reference": f"{comparison.reference.name}, in fp32",
        "Passed on, unchecked": ", ".join(told) or "nothing",
        "Rows compared": f"{len(comparison.rows):,} ({truncated:,} truncated)",
        **({"Tokenized differently": f"{len(different):,}"} if different else {}),
        **comparison.agreement(true_labels),
        comparison.MEASURE: spread,
        "Speed-up": f"{theirs / ours:.2f}x ({ours:.2f} s on {model.back_end}, {theirs:.2f} s in "
        "the reference, a row at a time)",
    }
    for name, value in lines.items():
        print(f"{name + ':':23}{value}")
    if different:
        _print_first_difference(comparison, different[0])
    print("\nThe rows that differ most:")
    _print_worst(comparison)


def _print_first_difference(comparison: Comparison[Any], index: int) -> None:
    sides = {name: it.ids for name, it in zip(_SIDES, comparison.pairs()[index], strict=True)}
    pairs = enumerate(zip_longest(*sides.values()))
    first = next(position for position, (ours, theirs) in pairs if ours != theirs)
    print(f"\nThe ids of row {list(comparison.rows)[index]} first differ at token {first + 1}:")
    lines = []
    for name, ids in sides.items():
        shown = ids[first : first + _TOKENS_SHOWN]
        tokens = comparison.reference.tokenizer.convert_ids_to_tokens(shown)
        lines.append([name, len(ids), " ".join(map(str, shown)), " ".join(map(str, tokens))])
    print_table(["model", "length", "ids from there", "tokens"], lines)


def _print_worst(comparison: Comparison[Any]) -> None:
    differences, rows = np.array(comparison.differences), list(comparison.rows.items())
    sides = () if comparison.shown(comparison.exported[0]) is None else _SIDES
    lines = []
    for index in np.argsort(-differences, kind="stable")[:_WORST_ROWS]:
        number, row = rows[index]
        shown = map(comparison.shown, comparison.pairs()[index]) if sides else ()
        texts = (_shortened(str(text)) for text in (*shown, row.texts[-1]))
        lines.append([number, f"{differences[index]:.2g}", *texts])
    print_table(["row", "difference", *sides, "text"], lines)


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _TEXT_SHOWN else text[: _TEXT_SHOWN - 3] + "..."
