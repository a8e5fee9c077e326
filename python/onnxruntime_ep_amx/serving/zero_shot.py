"""The classifier that a request asks for: a served one, or a language model with its labels."""

from typing import Annotated, Any, ClassVar

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.serving.bodies import Many, described_as
from onnxruntime_ep_amx.serving.limits import MAX_LABEL_BYTES, too_large
from onnxruntime_ep_amx.serving.models import ZERO_SHOT, ServedModel
from onnxruntime_ep_amx.serving.scoring import TextFields
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.tasks.classify import ClassifySettings, ClassifyTask
from onnxruntime_ep_amx.text.spellings import as_pairs, read_spellings
from onnxruntime_ep_amx.text.templates import template_hints
from onnxruntime_ep_amx.text.truncation import no_room

_DEFAULT_HYPOTHESIS = "This example is {}."  # As in transformers' pipeline.


class LabelFields(TextFields):
    """Classifier's two arguments, or else those of huggingface_hub's zero-shot classification."""

    NEUTRAL: ClassVar = {"multi_label": False}
    template: str | None = None
    labels: Annotated[Any, described_as(list[str] | dict[str, str | list[str]])] = None
    hypothesis_template: str | None = None
    candidate_labels: Many[str] | None = None


async def classifier(call: Call, fields: LabelFields) -> tuple[ServedModel, ClassifyTask]:
    template, labels = _template_and_labels(fields)
    if labels is None:
        if template is not None:
            raise AmxError("A template needs labels")
        served = call.model(fields.model, ["classify"])
        return served, served.as_task(ClassifyTask)
    served = call.model(fields.model, [ZERO_SHOT])
    _check_size(len(labels) if isinstance(labels, list | dict) else 0)  # Before each is read.
    spellings = read_spellings(labels)
    _check_size(sum(len(word.encode()) for name, its in spellings.items() for word in {name, *its}))
    settings = ClassifySettings(template=template, labels=as_pairs(spellings))
    task = await call.compute(_with_settings, served, settings)
    if found := template_hints(template or ""):  # They quote the client, so they are not logged.
        call.headers["X-Template-Hint"] = ". ".join(found).encode("unicode_escape").decode()[:1000]
    return served, task


def _with_settings(served: ServedModel, settings: ClassifySettings) -> ClassifyTask:
    template, limit = settings.template, served.model.max_tokens
    if template and served.model.tokenizer.clip(template, limit, "right") != template:
        raise no_room(limit)  # Without tokenizing all of it.
    return served.as_task(ClassifyTask, settings)


def _template_and_labels(fields: LabelFields) -> tuple[str | None, Any]:
    if fields.candidate_labels is None and fields.hypothesis_template is None:
        return fields.template, fields.labels
    if fields.candidate_labels is None or (fields.template, fields.labels) != (None, None):
        raise AmxError("Give labels with template, or candidate_labels with hypothesis_template")
    before, gap, after = (fields.hypothesis_template or _DEFAULT_HYPOTHESIS).partition("{}")
    if not gap:
        raise AmxError("hypothesis_template must hold {}, where the label goes")
    _check_size(len(fields.candidate_labels) * (1 + len(after)))  # Before each gets a copy.
    read_spellings(fields.candidate_labels)  # Refuses a label that is given twice.
    return f"{{text}}\n{before}", {name: name + after for name in fields.candidate_labels}


def _check_size(label_bytes: int) -> None:
    if label_bytes > MAX_LABEL_BYTES:
        raise too_large(f"The labels and their spellings exceed {MAX_LABEL_BYTES:,} bytes in all")
