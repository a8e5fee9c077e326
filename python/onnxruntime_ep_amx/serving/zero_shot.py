"""The classifier that a request asks for: a served one, or a model with the request's labels."""

from typing import Annotated, Any

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.serving.bodies import Many, described_as
from onnxruntime_ep_amx.serving.limits import MAX_LABEL_BYTES, too_large
from onnxruntime_ep_amx.serving.models import ZERO_SHOT, ServedModel
from onnxruntime_ep_amx.serving.scoring import TextFields
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.tasks.classify import ClassifySettings, ClassifyTask
from onnxruntime_ep_amx.tasks.zero_shot.entailment import DEFAULT_HYPOTHESIS
from onnxruntime_ep_amx.tasks.zero_shot.sentences import PLACEHOLDER
from onnxruntime_ep_amx.text.spellings import as_pairs, read_spellings
from onnxruntime_ep_amx.text.templates import template_hints
from onnxruntime_ep_amx.text.tokenizing import valid_unicode
from onnxruntime_ep_amx.text.truncation import no_room


class LabelFields(TextFields):
    """Classifier's arguments, or else those of huggingface_hub's zero-shot classification."""

    template: str | None = None
    labels: Annotated[Any, described_as(list[str] | dict[str, str | list[str]])] = None
    multi_label: bool = False
    calibrate: bool | None = None
    hypothesis_template: str | None = None
    candidate_labels: Many[str] | None = None


async def classifier(call: Call, fields: LabelFields) -> tuple[ServedModel, ClassifyTask]:
    if fields.labels is None and fields.candidate_labels is None:
        for name in ("template", "hypothesis_template", "multi_label", "calibrate"):
            if getattr(fields, name) not in (None, False):
                raise AmxError(f"The option {name} needs labels")
        served = call.model(fields.model, ["classify"])
        return served, served.as_task(ClassifyTask)
    served = call.model(fields.model, [ZERO_SHOT, "generate"])  # Which so comes first.
    spells = served.model.manifest.whole_vocabulary
    template, labels = _template_and_labels(fields, spells)
    _check_size(len(labels) if isinstance(labels, list | dict) else 0)  # Before each is read.
    pairs = as_pairs(spellings := read_spellings(labels))
    size = sum(len(word.encode()) for name, its in spellings.items() for word in {name, *its})
    around_each = "" if spells else valid_unicode(template or "").replace(PLACEHOLDER, "", 1)
    _check_size(size + len(pairs) * len(around_each.encode()))
    settings = ClassifySettings(
        template=template, labels=pairs, multi_label=fields.multi_label, calibrate=fields.calibrate
    )
    key = fields.prompt_cache_key or fields.cache_salt
    task = await call.compute(_with_settings, served, settings, key)
    # They quote the client, so they are not logged.
    if spells and (found := template_hints(template or "")):
        call.headers["X-Template-Hint"] = ". ".join(found).encode("unicode_escape").decode()[:1000]
    return served, task


def _with_settings(
    served: ServedModel, settings: ClassifySettings, cache_key: str | None
) -> ClassifyTask:
    template, limit = settings.template, served.model.max_tokens
    if template and served.model.tokenizer.clip(template, limit, "right") != template:
        raise no_room(limit)  # Without tokenizing all of it.
    return served.as_task(ClassifyTask, settings, cache_key)


def _template_and_labels(fields: LabelFields, spells: bool) -> tuple[str | None, Any]:
    names, hypothesis = fields.candidate_labels, fields.hypothesis_template
    if names is None and hypothesis is None:
        return fields.template, fields.labels
    if names is None or (fields.template, fields.labels) != (None, None):
        raise AmxError("Give labels with template, or candidate_labels with hypothesis_template")
    if hypothesis and "{}" not in hypothesis:
        raise AmxError("hypothesis_template must hold {}, where the label goes")
    if not spells:
        return hypothesis.replace("{}", PLACEHOLDER, 1) if hypothesis else None, names
    before, _, after = (hypothesis or DEFAULT_HYPOTHESIS.format(label="{}")).partition("{}")
    _check_size(len(names) * (1 + len(after)))  # Before each gets a copy.
    read_spellings(names)  # Refuses a label that is given twice.
    return f"{{text}}\n{before}", {name: name + after for name in names}


def _check_size(label_bytes: int) -> None:
    if label_bytes > MAX_LABEL_BYTES:
        raise too_large(f"The labels and their spellings exceed {MAX_LABEL_BYTES:,} bytes in all")
