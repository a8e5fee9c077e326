"""The entities in a text of any length, which goes through the model in overlapping windows."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean

from onnxruntime_ep_amx.running.model import Model, Output
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats
from onnxruntime_ep_amx.stored.manifest import label_names
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, Values
from onnxruntime_ep_amx.tasks.base.options import Settings, TaskOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.rounds import Computation, Rounds, Usage, in_rounds
from onnxruntime_ep_amx.tasks.base.task import Task
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery
from onnxruntime_ep_amx.text.schemes import Tag, read_tags
from onnxruntime_ep_amx.text.windows import Windows
from onnxruntime_ep_amx.text.words import Word

_ENTITY_BYTES = 200


@dataclass(frozen=True)
class Entity:
    """`text[start:end]`, with its label and the mean of its words' scores."""

    label: str
    score: float
    start: int
    end: int


Entities = list[list[Entity]]  # For each text.


class TagTask(Task[TaskOptions, Entities]):
    NAME, OUTPUT = "tag", Output(("logits",), per_token=True)
    change_since_job_2 = "it grouped entities in another way"

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self.labels = label_names(model.config)
        self.windows = Windows(model.tokenizer, self.max_tokens)
        self._tags = read_tags(self.labels)

    def encode(
        self, inputs: Iterable[Input], options: TaskOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        super().encode([], options)  # Refuses an instruction or a prompt.
        return self.windows.encode(inputs)

    def is_windowed(self, options: TaskOptions) -> bool:
        return True

    def rounds(
        self, inputs: Sequence[Encoded], options: TaskOptions, usage: Usage
    ) -> Rounds[Entities]:
        found: Entities = [[] for _ in inputs]
        windows = (
            (entities, window)
            for entities, input in zip(found, inputs, strict=True)
            for window in self.windows.split(input.text)
        )
        for some in in_rounds(windows, row_of=lambda pair: pair[1].row):
            outputs = yield [window.row for _, window in some]
            for (entities, window), logits in zip(some, outputs, strict=True):
                new = find_entities(window.words, self.token_scores(logits), self._tags)
                entities += new
                usage.result_bytes += len(new) * _ENTITY_BYTES
        return [*map(_without_overlaps, found)]

    def token_scores(self, logits: Floats) -> Floats:
        """A window's [tokens, labels], without its frame."""
        return SCORE_FUNCTIONS["softmax"](logits[self.windows.own_tokens(len(logits))])

    def columns(self, options: TaskOptions) -> list[Column]:
        def values(done: Computation[Entities]) -> Values:
            return [[*map(asdict, each)] for each in done.results]

        offsets = ("start", Kind.OFFSET), ("end", Kind.OFFSET)
        fields = ("label", Kind.TEXT), ("score", Kind.SCORE), *offsets
        return [Column("entities", Kind.RECORDS, values, fields)]


class TokenClassifier(Pipeline[TagTask]):
    """Finds entities. A text longer than `max_tokens` is covered in overlapping windows."""

    TASK = TagTask

    def predict(self, texts: Iterable[str]) -> list[list[Entity]]:
        found: Entities = self._compute(([text] for text in listed(texts)), TaskOptions()).results
        return found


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
