"""Labels and their spellings, and a spelling's tokens as they follow a prompt."""

from collections.abc import Iterable, Mapping, Sequence

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer, common_length, valid_unicode

# Names that are their own spellings, or each name's spelling or spellings.
Labels = Iterable[str] | Mapping[str, str | Sequence[str]]
Spellings = dict[str, list[str]]
SpelledLabels = tuple[tuple[str, str], ...]  # Each spelling, after its label's name.

# No token reaches back over this many others, so they are all that a label's tokens depend on.
TAIL_TOKENS = 16


def read_spellings(labels: Labels) -> Spellings:
    if isinstance(labels, Iterable) and not isinstance(labels, Mapping | str | set | frozenset):
        labels = [str(name) if isinstance(name, str) else name for name in labels]  # Not NumPy's.
    if isinstance(labels, list) and _are_texts(labels):
        if len(set(labels)) < len(labels):
            raise AmxError(f"A label is given twice: {labels!r:.200}")
        labels = {name: name for name in labels}
    if isinstance(labels, list | Mapping) and "" in labels:
        raise AmxError("A label's name is empty")
    if not isinstance(labels, Mapping) or not _are_texts(list(labels)):
        raise AmxError(
            f"labels must be a list of names, or map each name to its spellings: {labels!r:.200}"
        )
    spellings = {name: [its] if isinstance(its, str) else its for name, its in labels.items()}
    for name, its in spellings.items():
        if not (isinstance(its, list | tuple) and _are_texts(its)):
            raise AmxError(f"The label {name!r} needs one spelling or more, and no empty one")
    return {name: [*map(valid_unicode, its)] for name, its in spellings.items()}


def spelled(flag: str) -> tuple[str, str]:
    """From NAME or NAME=SPELLING."""
    name, is_spelled, spelling = flag.partition("=")
    return name, spelling if is_spelled else name


def as_pairs(spellings: Spellings) -> SpelledLabels:
    return tuple((name, each) for name, its in spellings.items() for each in its)


def from_pairs(pairs: SpelledLabels) -> Spellings:
    spellings: Spellings = {}
    for name, spelling in pairs:
        spellings.setdefault(name, []).append(spelling)
    return spellings


def most_tokens(spellings: Spellings) -> int:
    """A bound on what a label adds to a prompt, wherever it stands: no token is under a byte."""
    return max(len(each.encode()) for its in spellings.values() for each in its)


def with_spaces(template: str | None, spellings: Spellings) -> Spellings:
    """After "Topic:" a model writes " sport", and gives "sport" a probability of no meaning."""
    if not template or not (template[-1].isalnum() or template.endswith(":")):
        return spellings
    given = {each for its in spellings.values() for each in its}
    return {
        name: its + [f" {each}" for each in its if each[0].isalnum() and f" {each}" not in given]
        for name, its in spellings.items()
    }


def continuations(
    tokenizer: TextTokenizer, tail: Sequence[int], spellings: Spellings
) -> tuple[int, dict[tuple[int, ...], str]]:
    """How many of a prompt's last tokens give way, and the label of each sequence that follows.

    A label is tokenized with the prompt's `tail`, as the model would have met it: ": " and "yes"
    become ":" and " yes". What any label changes is thus scored as a part of all of them.
    """
    named = as_pairs(spellings)
    text = tokenizer.mark(tokenizer.join([tokenizer.token(id) or "" for id in tail]))
    marked = [tokenizer.mark(each) for _, each in named]
    alone, *joined = map(tokenizer.unmark, tokenizer.ids([text, *(text + s for s in marked)]))
    kept = min(min(common_length(alone, ids), len(ids) - 1) for ids in joined)
    replaced = alone[kept:]
    if len(replaced) < len(tail) and list(tail[len(tail) - len(replaced) :]) == replaced:
        sequences = [ids[kept:] for ids in joined]
    else:  # No token would be left to follow, or the tail is not what its text gives.
        replaced, sequences = [], [*map(tokenizer.unmark, tokenizer.ids(marked))]

    label_of: dict[tuple[int, ...], str] = {}
    for (name, spelling), ids in zip(named, sequences, strict=True):
        if not ids:
            raise AmxError(f"The tokenizer has no tokens for {spelling!r}, of the label {name!r}")
        if (other := label_of.setdefault(tuple(ids), name)) != name:
            raise AmxError(f"The labels {other!r} and {name!r} are both spelled {spelling!r}")
    return len(replaced), label_of


def _are_texts(values: Sequence[object]) -> bool:
    return bool(values) and all(isinstance(value, str) and value for value in values)
