"""From tokens' scores to entities, as transformers' `aggregation_strategy="first"` groups them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.text.tokenizing import Span

_OUTSIDE = "O"


@dataclass(frozen=True)
class Entity:
    """`text[start:end]`, with its label and the mean of its words' scores."""

    label: str
    score: float
    start: int
    end: int


def find_entities(spans: Sequence[Span], scores: Floats, labels: Sequence[str]) -> list[Entity]:
    """A word takes its first token's label. Words of one type join, until one is marked B-."""
    groups: list[list[Entity]] = []
    for word in _words(spans, scores, labels):
        if groups and not word.label.startswith("B-") and _type(word) == _type(groups[-1][-1]):
            groups[-1].append(word)
        else:
            groups.append([word])
    return [
        Entity(label, fmean(word.score for word in words), words[0].start, words[-1].end)
        for words in groups
        if (label := words[0].label.split("-", 1)[-1]) != _OUTSIDE
    ]


def without_overlaps(entities: Iterable[Entity]) -> list[Entity]:
    """Where two windows found entities in the same place, the longer wins, or else the surer."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: entity.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept


def _words(spans: Sequence[Span], scores: Floats, labels: Sequence[str]) -> Iterator[Entity]:
    firsts = [index for index, span in enumerate(spans) if index == 0 or not span.continues_word]
    best, its_score = scores.argmax(1).tolist(), scores.max(1).tolist()
    for first, after in zip(firsts, [*firsts[1:], len(spans)], strict=False):
        yield Entity(
            labels[best[first]], its_score[first], spans[first].start, spans[after - 1].end
        )


def _type(word: Entity) -> str:
    return word.label[2:] if word.label.startswith(("B-", "I-")) else word.label
