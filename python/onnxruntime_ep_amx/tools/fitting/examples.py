"""Labelled texts, from a caller or from a file, and which of them to hold out."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.jobs.cells import as_text, is_missing
from onnxruntime_ep_amx.jobs.header import plain_name
from onnxruntime_ep_amx.jobs.input_files import InputSpec
from onnxruntime_ep_amx.jobs.reading import open_table
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.text.encoding import Text
from onnxruntime_ep_amx.text.tokenizing import valid_unicode

MAX_LABELS = 4096

_MOST_FOLDS = 5
_ENOUGH_HELD_OUT = 2000  # The accuracy on so many is good to a point.
_NAMES_SHOWN = 5


class Examples:
    def __init__(self, texts: Sequence[Text], labels: Sequence[Any]) -> None:
        if len(texts) != len(labels):
            raise AmxError(f"There are {len(texts):,} texts, and {len(labels):,} labels")
        names = _spelt_alike([_name(label, f"Text {index}") for index, label in enumerate(labels)])
        if "" in names:
            raise AmxError(f"Text {names.index('')} has no label")
        self.texts, self.labels = texts, sorted(set(names))
        if len(self.labels) < 2:
            found = f"all have {self.labels[0]!r:.200}" if names else "there are none"
            raise AmxError(f"Give examples of two labels or more: {found}")
        if len(self.labels) > MAX_LABELS:
            raise AmxError(
                f"There are {len(self.labels):,} different labels, such as {names[0]!r:.200}, and "
                f"a head may have {MAX_LABELS:,}"
            )
        index_of = {name: index for index, name in enumerate(self.labels)}
        self.targets = np.array([index_of[name] for name in names])

        if lone := [name for name, count in Counter(names).items() if count == 1]:
            log.warning(f"Labels with one example, which cannot be tested: {_some(lone)}")

    def folds(self) -> Iterator[NDArray[np.bool_]]:
        """Which examples to hold out, a share of each label's at a time, until enough have been.

        A text's copies stay together, or it would be tested on itself. No label loses its last.
        """
        fold_of: dict[str, int] = {}
        keys, targets = [*map(repr, self.texts)], self.targets
        # With more folds than examples, only the labels under test would lose one, and so lose.
        fold_count = int(np.clip(np.median(np.bincount(targets)), 2, _MOST_FOLDS))
        shuffled = np.random.default_rng(0).permutation(len(keys))
        for index in shuffled[np.argsort(targets[shuffled], kind="stable")]:
            fold_of.setdefault(keys[index], len(fold_of) % fold_count)
        folds, count = np.array([fold_of[key] for key in keys]), 0
        for fold in range(fold_count):
            held_out = (folds == fold) & np.isin(targets, targets[folds != fold])
            if held_out.any() and count < _ENOUGH_HELD_OUT:
                count += int(held_out.sum())
                yield held_out


def read_examples(spec: InputSpec, label_column: str) -> Examples:
    """Rows without a text or a label are passed over, as in a file that is partly labelled."""
    texts, labels, skipped = [], [], 0
    with open_table(spec) as table:
        key = table.find(label_column)
        if key in table.text_keys:
            raise AmxError(f"The column {label_column} cannot hold both the texts and their labels")
        for row in table.rows():
            (text,) = row.texts
            label = _name(row.cells.get(key), f"The text on {row.place}")
            if label and (text.strip() if isinstance(text, str) else text):
                texts.append(text)
                labels.append(label)
            else:
                skipped += 1
    if skipped:
        log.warning(f"Rows without a text or a label, left out: {skipped:,}")
    return Examples(texts, labels)


def _name(label: Any, whose: str) -> str:
    """Empty if there is none. pandas makes floats of whole numbers, where one is missing."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, Iterable) and not isinstance(label, str):
        raise AmxError(f"{whose} must have one label, not a {type(label).__name__}")
    if is_missing(label) or type(label).__name__ == "NAType":  # That of pandas.
        return ""
    is_whole = isinstance(label, Real) and not isinstance(label, bool) and label % 1 == 0
    return valid_unicode(as_text(int(label) if is_whole else label) or "").strip()


def _spelt_alike(names: Sequence[str]) -> list[str]:
    """Each in its commonest spelling, or a slip in typing would be a class of its own."""
    commonest: dict[str, str] = {}
    spelling = {}
    for name, _ in Counter(names).most_common():
        plain = plain_name(unicodedata.normalize("NFKC", name)).removesuffix(".")
        spelling[name] = commonest.setdefault(plain or name, name)
    if others := [name for name, common in spelling.items() if name != common]:
        log.warning(f"Read as other spellings of a label: {_some(others)}")
    return [spelling[name] for name in names]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"{name!r:.200}" for name in names[:_NAMES_SHOWN]) + more
