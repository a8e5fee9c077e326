"""From tokens' scores to entities."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from onnxruntime_ep_amx.running.schemes import Tag
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.text.words import Word


@dataclass(frozen=True)
class Entity:
    """`text[start:end]`, with its label and the mean of its words' scores."""

    label: str
    score: float
    start: int
    end: int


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


def without_overlaps(entities: Iterable[Entity]) -> list[Entity]:
    """Where two windows found entities in the same place, the longer wins, or else the surer."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: entity.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(entity)
    return kept
