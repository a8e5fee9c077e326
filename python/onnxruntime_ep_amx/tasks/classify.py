"""A label for each text, pair of texts or conversation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.on_demand import exported_folder
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS
from onnxruntime_ep_amx.stored.folder import StrPath
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.tasks.base.columns import Column, truncation_column
from onnxruntime_ep_amx.tasks.base.labelling import LabellingTask
from onnxruntime_ep_amx.tasks.base.options import Flag, Settings, TextOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.predictions import Prediction as Prediction
from onnxruntime_ep_amx.tasks.base.predictions import (
    ScoreOptions,
    Scores,
    predictions,
    score_columns,
    warn_of_unwritten_labels,
)
from onnxruntime_ep_amx.tasks.base.rounds import Rounds, Usage
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Encoded, Input, Text
from onnxruntime_ep_amx.text.spellings import (
    Labels,
    SpelledLabels,
    as_pairs,
    from_pairs,
    read_spellings,
)
from onnxruntime_ep_amx.text.templates import template_hints


def _spelled(flag: str) -> tuple[str, str]:
    name, is_spelled, spelling = flag.partition("=")
    return name, spelling if is_spelled else name


@dataclass(frozen=True, kw_only=True)
class ClassifySettings(Settings):
    template: Annotated[
        str | None,
        Flag(
            "A prompt with {text}, or {query} and {document}.",
            "TEXT",
            file_help="The template, to the last character.",
        ),
    ] = None
    labels: Annotated[
        SpelledLabels | None,
        Flag(
            "What a language model may answer; or one flag for each NAME or NAME=SPELLING.",
            "A,B,...",
            item=_spelled,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(ScoreOptions, TextOptions):
    pass


class ClassifyTask(LabellingTask[ClassifyOptions, Scores]):
    NAME, OTHER_EXPORTS = "classify", ("rerank", "generate")
    SETTINGS, OPTIONS = ClassifySettings, ClassifyOptions

    def __init__(self, model: Model, settings: ClassifySettings) -> None:
        labels = from_pairs(settings.labels) if settings.labels else None
        super().__init__(model, settings, settings.template, labels)

    @classmethod
    def locate(cls, model: StrPath, settings: Any, revision: str | None = None) -> Path:
        return exported_folder(model, "generate" if settings.labels else cls.NAME, revision)

    @classmethod
    def check_export(cls, folder: Path, manifest: Manifest, settings: Any) -> None:
        if not manifest.whole_vocabulary and (settings.labels or settings.template is not None):
            raise AmxError(
                f"{folder} has its labels built in. To give a template or labels when it runs, "
                "export a causal model with --task generate"
            )
        if manifest.whole_vocabulary and not (settings.labels or manifest.labels):
            raise AmxError(f"{folder} is a language model: give labels and a template to classify")
        if not isinstance(settings.template, str | None):
            raise AmxError(f"A template must be a string, not {type(settings.template).__name__}")
        for hint in template_hints(settings.template or ""):
            log.warning(hint)
        super().check_export(folder, manifest, settings)

    def rounds(
        self, inputs: Sequence[Encoded], options: ClassifyOptions, usage: Usage
    ) -> Rounds[Scores]:
        logits = np.asarray((yield inputs))
        return Scores(logits, SCORE_FUNCTIONS[self.manifest.score_function](logits))

    def columns(self, options: ClassifyOptions) -> list[Column]:
        return score_columns(self.labels, options) + truncation_column(options)

    def check_job(self, options: ClassifyOptions, texts: int) -> None:
        super().check_job(options, texts)
        warn_of_unwritten_labels(self.labels, self.manifest.score_function, options)


class Classifier(Pipeline[ClassifyTask]):
    """Labels texts, pairs of texts or conversations."""

    TASK = ClassifyTask

    def __init__(
        self,
        model: StrPath,
        *,
        template: str | None = None,
        labels: Labels | None = None,
        **settings: Any,
    ) -> None:
        """
        Args:
            template: For a language model: a prompt that holds {text}.
            labels: The answers to that prompt: a list of names, or each name's spellings.
            settings: revision, threads, max_tokens, special_tokens and kv_cache_mb.
        """
        pairs = None if labels is None else as_pairs(read_spellings(labels))
        super().__init__(model, template=template, labels=pairs, **settings)

    def predict(
        self, texts: Iterable[Text | Sequence[Text]], instruction: str | None = None
    ) -> list[Prediction]:
        """`instruction` fills the template's {instruction}."""
        options = ClassifyOptions(instruction=instruction)
        return predictions(self.labels, self._compute(map(_as_input, listed(texts)), options))


def _as_input(item: Any) -> Input:
    single = isinstance(item, str | bytes | Mapping) or is_conversation(item)
    return list(item) if isinstance(item, Iterable) and not single else [item]
