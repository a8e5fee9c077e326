"""A label for each text, pair of texts or conversation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.on_demand import declared_task, exported_folder
from onnxruntime_ep_amx.running.model import Model, Output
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
from onnxruntime_ep_amx.tasks.embed import EmbedTask
from onnxruntime_ep_amx.tasks.zero_shot import kind_of
from onnxruntime_ep_amx.tasks.zero_shot.calibration import DEFAULT_TEMPLATE, Calibration
from onnxruntime_ep_amx.tasks.zero_shot.entailment import Entailment
from onnxruntime_ep_amx.tasks.zero_shot.method import Method
from onnxruntime_ep_amx.tasks.zero_shot.similarity import Similarity
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery, Text
from onnxruntime_ep_amx.text.spellings import (
    Labels,
    SpelledLabels,
    Spellings,
    as_pairs,
    from_pairs,
    read_spellings,
    spelled,
)
from onnxruntime_ep_amx.text.templates import template_hints

_WHO_TAKES_LABELS = (
    "Labels of your own, and a template for them, are for a language model, an NLI model or an "
    "embedder"
)


@dataclass(frozen=True, kw_only=True)
class ClassifySettings(Settings):
    template: Annotated[
        str | None,
        Flag(
            "For a language model, a prompt with {text}. For others, a sentence with {label}.",
            "TEXT",
            file_help="The template, to the last character.",
        ),
    ] = None
    labels: Annotated[
        SpelledLabels | None,
        Flag(
            "Your own, for a language model, an NLI model or an embedder; or one flag for each "
            "NAME or NAME=SPELLING.",
            "A,B,...",
            item=spelled,
        ),
    ] = None
    multi_label: Annotated[bool, Flag("Score each of your labels on its own.")] = False
    calibrate: Annotated[
        bool | None,
        Flag("Correct a language model for each label's prior. On for over two labels."),
    ] = None

    def __post_init__(self) -> None:
        if not isinstance(self.template, str | None):
            raise AmxError(f"A template must be a string, not {type(self.template).__name__}")
        names = list(self.spellings)
        if not names and (self.multi_label or self.calibrate):
            raise AmxError("multi_label and calibrate need labels of your own")
        if len(names) == 1 and not self.multi_label:
            raise AmxError(
                f"Give two labels or more, not only {names[0]!r:.200}, or set multi_label to "
                "score it on its own"
            )

    @property
    def spellings(self) -> Spellings:
        return read_spellings(from_pairs(self.labels)) if self.labels else {}


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(ScoreOptions, TextOptions):
    pass


class ClassifyTask(LabellingTask[ClassifyOptions, Scores]):
    NAME, OTHER_EXPORTS = "classify", ("rerank", "generate")
    SETTINGS, OPTIONS = ClassifySettings, ClassifyOptions

    def __init__(self, model: Model, settings: ClassifySettings) -> None:
        self._method = Method()
        if model.manifest.whole_vocabulary:
            self._spell_labels(model, settings)
        elif settings.labels or settings.template is not None:
            self._compare_with_labels(model, settings)
        else:
            super().__init__(model, settings)
        self.rows_per_input = self._method.rows_per_input
        if settings.labels:
            function = self._method.multi_label_function if settings.multi_label else "softmax"
            self.manifest = replace(self.manifest, score_function=function)

    def _spell_labels(self, model: Model, settings: ClassifySettings) -> None:
        spellings, template, calibrates = settings.spellings, settings.template, settings.calibrate
        if calibrates is None:
            calibrates = len(spellings) > 2 or settings.multi_label
        is_formatted = template is not None or model.manifest.template or settings.special_tokens
        if calibrates:
            template = template if is_formatted else DEFAULT_TEMPLATE
            self._method = Calibration(len(spellings), None if is_formatted else model.manifest)
            self.change_since_job_2 = "it did not correct for each label's prior"
        super().__init__(model, settings, template, spellings or None)

    def _compare_with_labels(self, model: Model, settings: ClassifySettings) -> None:
        kind, spellings, template = kind_of(model), settings.spellings, settings.template
        if not (kind and spellings):
            raise AmxError(f"{model.folder} has its labels built in. {_WHO_TAKES_LABELS}")
        if settings.calibrate:
            raise AmxError(f"calibrate is for a language model, and {model.folder} is an {kind}")
        super().__init__(model, settings)
        self.labels, self.width, multi_label = list(spellings), model.width, settings.multi_label
        if kind == "embedder":
            self._method = Similarity(
                self.encoder, self.manifest, spellings, template, multi_label=multi_label
            )
        else:
            self._method = Entailment(model, spellings, template, multi_label=multi_label)

    @classmethod
    def locate(cls, model: StrPath, settings: Any, revision: str | None = None) -> Path:
        task = declared_task(model, revision) if settings.labels else cls.NAME
        if task in (cls.NAME, "embed", "generate"):
            return exported_folder(model, task, revision)
        try:  # A causal reranker is a language model too.
            return exported_folder(model, "generate", revision)
        except AmxError as error:
            raise AmxError(f"{_WHO_TAKES_LABELS}. {error}") from error

    @classmethod
    def check_export(cls, folder: Path, manifest: Manifest, settings: Any) -> None:
        if manifest.whole_vocabulary:
            if not (settings.labels or manifest.labels):
                raise AmxError(f"{folder} is a language model: give labels to classify")
            for hint in template_hints(settings.template or ""):
                log.warning(hint)
        if not (manifest.task == "embed" and settings.labels):
            super().check_export(folder, manifest, settings)

    @classmethod
    def output_of(cls, manifest: Manifest) -> Output:
        return EmbedTask.OUTPUT if manifest.task == "embed" else cls.OUTPUT

    def encode(
        self, inputs: Iterable[Input], options: ClassifyOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        return self._method.encode(self.encoder, inputs, options, query)

    def rounds(
        self, inputs: Sequence[Encoded], options: ClassifyOptions, usage: Usage
    ) -> Rounds[Scores]:
        logits = yield from self._method.logits(inputs)
        return Scores(logits, SCORE_FUNCTIONS[self.manifest.score_function](logits))

    def is_windowed(self, options: ClassifyOptions) -> bool:
        return self._method.works_between_rounds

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
        labels: Labels | None = None,
        template: str | None = None,
        multi_label: bool = False,
        calibrate: bool | None = None,
        **settings: Any,
    ) -> None:
        """
        Args:
            labels: Your own, for a language model, an NLI model or an embedder: a list of names,
                or each name's spellings.
            template: For a language model, a prompt that holds {text}, and that a label follows.
                For the others, a sentence that holds {label}.
            multi_label: Scores each of your labels on its own, where any number may apply.
            calibrate: Takes a language model's prior for each label off. Left out, it does for
                more than two labels, or with multi_label.
            settings: revision, threads, max_tokens, special_tokens and kv_cache_mb.
        """
        super().__init__(
            model,
            labels=None if labels is None else as_pairs(read_spellings(labels)),
            template=template,
            multi_label=multi_label,
            calibrate=calibrate,
            **settings,
        )

    @property
    def held_out_accuracy(self) -> float | None:
        """From 0 to 1, if `fit_classifier` made this and could hold examples out."""
        return self._model.manifest.settings.get("held_out_accuracy")

    def predict(
        self, texts: Iterable[Text | Sequence[Text]], instruction: str | None = None
    ) -> list[Prediction]:
        """`instruction` fills the template's {instruction}."""
        options = ClassifyOptions(instruction=instruction)
        return predictions(self.labels, self._compute(map(_as_input, listed(texts)), options))


def _as_input(item: Any) -> Input:
    single = isinstance(item, str | bytes | Mapping) or is_conversation(item)
    return list(item) if isinstance(item, Iterable) and not single else [item]
