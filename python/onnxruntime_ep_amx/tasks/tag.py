"""The entities in a text of any length, which goes through the model in overlapping windows."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Annotated

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model, Output
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats
from onnxruntime_ep_amx.stored.manifest import label_names
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, Values
from onnxruntime_ep_amx.tasks.base.options import Flag, Settings, TaskOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.rounds import Computation, Rounds, Usage, in_rounds
from onnxruntime_ep_amx.tasks.base.task import Task
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery
from onnxruntime_ep_amx.text.schemes import Tag, read_tags
from onnxruntime_ep_amx.text.windows import Window, Windows, whole_texts
from onnxruntime_ep_amx.text.words import Word

_ENTITY_BYTES = 200


@dataclass(frozen=True)
class Entity:
    """The `text` from `start` to `end`, with its label and the mean of its words' scores."""

    label: str
    score: float
    start: int
    end: int
    text: str = field(default="", compare=False)


Entities = list[list[Entity]]  # For each text.


@dataclass(frozen=True, kw_only=True)
class TagOptions(TaskOptions):
    redact: Annotated[
        bool, Flag("Write each text with [PER] and the like for its entities, and not as it was.")
    ] = False
    labels: Annotated[
        tuple[str, ...] | None, Flag("Only the entities of these types.", "A,B,...", item=str)
    ] = None


class TagTask(Task[TagOptions, Entities]):
    NAME, OUTPUT = "tag", Output(("logits",), per_token=True)
    OPTIONS = TagOptions
    change_since_job_2 = "it grouped entities in another way"

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self.labels = label_names(model.config)
        self.windows = Windows(model.tokenizer, self.max_tokens)
        self._tags = read_tags(self.labels)

    def encode(
        self, inputs: Iterable[Input], options: TagOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        super().encode([], options)  # Refuses an instruction or a prompt.
        types = dict.fromkeys(tag.type for tag in self._tags if tag.type is not None)
        # A mistyped label, or none, would leave a text unredacted.
        if options.labels is not None and not (
            options.labels and types.keys() >= {*options.labels}
        ):
            raise AmxError(f"labels must be some of {', '.join(types)}, not {[*options.labels]}")
        return whole_texts(inputs, self.model.tokenizer)

    def is_windowed(self, options: TagOptions) -> bool:
        return True

    def rounds(
        self, inputs: Sequence[Encoded], options: TagOptions, usage: Usage
    ) -> Rounds[Entities]:
        found: Entities = [[] for _ in inputs]
        windows = (
            (entities, input.text, window)
            for entities, input in zip(found, inputs, strict=True)
            for window in self.windows.split(input.text)
        )
        for some in in_rounds(windows, row_of=lambda each: each[-1].row):
            outputs = yield [window.row for *_, window in some]
            for (entities, text, window), logits in zip(some, outputs, strict=True):
                for entity in find_entities(window.words, token_scores(window, logits), self._tags):
                    if options.labels is None or entity.label in options.labels:
                        entities.append(replace(entity, text=text[entity.start : entity.end]))
                        usage.result_bytes += _ENTITY_BYTES + entity.end - entity.start
        return found if options.redact else [*map(_without_overlaps, found)]

    def columns(self, options: TagOptions) -> list[Column]:
        if options.redact:
            return [Column("redacted", Kind.REDACTED, _redacted_texts)]

        def values(done: Computation[Entities]) -> Values:
            return [[*map(asdict, each)] for each in done.results]

        offsets = ("start", Kind.OFFSET), ("end", Kind.OFFSET)
        fields = ("label", Kind.TEXT), ("score", Kind.SCORE), *offsets, ("text", Kind.TEXT)
        return [Column("entities", Kind.RECORDS, values, fields)]


class TokenClassifier(Pipeline[TagTask]):
    """Finds entities. A text longer than `max_tokens` is covered in overlapping windows."""

    TASK = TagTask

    def predict(self, texts: Iterable[str]) -> list[list[Entity]]:
        found: Entities = self._compute(([text] for text in listed(texts)), TagOptions()).results
        return found

    def redact(self, texts: Iterable[str], labels: Iterable[str] | None = None) -> list[str]:
        """Each text with `[PER]` and the like for its entities, or for those with `labels`."""
        options = TagOptions(redact=True, labels=None if labels is None else (*listed(labels),))
        return _redacted_texts(self._compute(([text] for text in listed(texts)), options))


def token_scores(window: Window, logits: Floats) -> Floats:
    """[tokens, labels], without the window's frame."""
    return SCORE_FUNCTIONS["softmax"](logits[window.own_tokens])


def find_entities(words: Iterable[Word], scores: Floats, tags: Sequence[Tag]) -> list[Entity]:
    """A word takes its first token's tag. Words of one type join, unless a tag parts them."""
    best, best_score = scores.argmax(1).tolist(), scores.max(1).tolist()
    groups: list[tuple[str, list[Word]]] = []
    before = Tag(None)
    for word in words:
        tag = tags[best[word.first_token]]
        if tag.type is not None:
            if tag.type != before.type or tag.opens or before.closes:
                groups.append((tag.type, []))
            groups[-1][1].append(word)
        before = tag
    return [
        Entity(type, fmean(best_score[it.first_token] for it in its), its[0].start, its[-1].end)
        for type, its in groups
    ]


def _without_overlaps(entities: Iterable[Entity]) -> list[Entity]:
    """Where two windows found entities in the same place, the longer wins, or else the surer."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: entity.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept


def _redacted_texts(done: Computation[Entities]) -> list[str]:
    return [*map(redacted, (input.text for input in done.inputs), done.results)]


def redacted(text: str, entities: Iterable[Entity]) -> str:
    """Where two windows' entities overlap, all that either found goes, under the first's label."""
    parts, end = list[str](), 0
    for entity in sorted(entities, key=lambda each: (each.start, -each.end, -each.score)):
        if entity.start >= end:
            parts += text[end : entity.start], f"[{entity.label}]"
        end = max(end, entity.end)
    return "".join([*parts, text[end:]])
