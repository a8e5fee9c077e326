"""From labelled texts to a classifier's folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.on_demand import exported_folder
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.folder import StrPath, replacing
from onnxruntime_ep_amx.tasks.base.pipeline import listed
from onnxruntime_ep_amx.tasks.classify import Classifier
from onnxruntime_ep_amx.tasks.embed import Embedder
from onnxruntime_ep_amx.text.encoding import Text, TextError
from onnxruntime_ep_amx.tools.fitting.examples import Examples
from onnxruntime_ep_amx.tools.fitting.folder import Trunk
from onnxruntime_ep_amx.tools.fitting.regression import fit_head


class HeldOut(NamedTuple):
    """How heads did on examples that they were not trained on."""

    right: int
    tested: int

    @property
    def accuracy(self) -> float | None:
        return self.right / self.tested if self.tested else None

    def __str__(self) -> str:
        if not self.tested:
            return "No accuracy can be told: that needs two different texts of one label"
        return f"Accuracy on {self.tested:,} held-out texts: {self.accuracy:.1%}"


def fit_classifier(
    model: StrPath,
    texts: Iterable[Text],
    labels: Iterable[Any],
    output: StrPath,
    *,
    revision: str | None = None,
    threads: int | None = None,
) -> Classifier:
    """Train a head on an embedder, and write both as one exported classifier.

    The classifier's `held_out_accuracy` says how well that went.

    Args:
        model: An embedder: its hub name, its checkpoint's folder, or an export.
        labels: One for each text. A number stands for its digits.
        output: A new or empty folder, or an earlier export, which is replaced.
    """
    if isinstance(labels, str):
        raise AmxError("Give a list of labels, with one for each text")
    examples = Examples(listed(texts), listed(labels))
    log.info(write_classifier(model, examples, output, revision, threads))
    return Classifier(Path(output), threads=threads)


def write_classifier(
    model: StrPath, examples: Examples, output: StrPath, revision: str | None, threads: int | None
) -> HeldOut:
    folder = exported_folder(model, "embed", revision)
    embedder, trunk = Embedder(folder, threads=threads), Trunk(folder)
    with replacing(output, sources=[folder]) as staged:
        log.info(f"Fitting {len(examples.labels):,} labels to {len(examples.texts):,} texts")
        try:
            vectors = embedder.encode(examples.texts, prompt_name=trunk.prompt_name)
        except TextError as error:
            raise AmxError(f"Text {error.index}: {error}") from error
        held_out = _cross_validate(vectors, examples)
        head = fit_head(vectors, examples.targets, len(examples.labels))
        trunk.write(staged, head, examples.labels, held_out.accuracy)
    return held_out


def _cross_validate(vectors: Floats, examples: Examples) -> HeldOut:
    targets, right, tested = examples.targets, 0, 0
    for held_out in examples.folds():
        head = fit_head(vectors[~held_out], targets[~held_out], len(examples.labels))
        right += int(np.sum(head.best(vectors[held_out]) == targets[held_out]))
        tested += int(held_out.sum())
    return HeldOut(right, tested)
