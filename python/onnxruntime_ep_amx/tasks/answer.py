"""The span that answers a question, in a context of any length, which is read in windows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model, Output
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind
from onnxruntime_ep_amx.tasks.base.options import Flag, Settings, TaskOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.rounds import Rounds, Usage, in_rounds
from onnxruntime_ep_amx.tasks.base.task import Task
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery
from onnxruntime_ep_amx.text.tokenizing import CUT_WORD_TOKENS
from onnxruntime_ep_amx.text.truncation import no_room
from onnxruntime_ep_amx.text.windows import Window, Windows, one_text

# As in transformers' pipeline.
_OVERLAP = 128
_SPANS_PER_WINDOW = 12
MAX_ANSWER_TOKENS = 15

_CANDIDATE_BYTES = 400


@dataclass(frozen=True)
class Answer:
    """The `text` from `start` to `end` of its context, and its probability. It may be empty."""

    text: str
    score: float
    start: int
    end: int


_NO_ANSWER = Answer("", 0.0, 0, 0)


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(TaskOptions):
    max_answer_tokens: Annotated[int, Flag("The longest answer.", "N", min=1)] = MAX_ANSWER_TOKENS
    allow_no_answer: Annotated[
        bool, Flag("Let a model that was trained for it, as on SQuAD 2, give an empty answer.")
    ] = False


class AnswerTask(Task[AnswerOptions, list[Answer]]):
    NAME, OPTIONS, OUTPUT = "answer", AnswerOptions, Output(("logits",), per_token=True)
    QUERY, COLUMN = "question", "context"

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self._frame, self._overlap = model.tokenizer.frames[2], min(_OVERLAP, self.max_tokens // 2)
        # The rest is how far each window moves on, at the least.
        self._question_tokens = (self.max_tokens - self._frame.size - self._overlap) * 3 // 4
        if self._question_tokens < 1:
            raise no_room(self.max_tokens)

    def encode(
        self, inputs: Iterable[Input], options: AnswerOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        """Each has its question's ids, and its context as the text."""
        super().encode([], options)  # Refuses an instruction or a prompt.
        if options.max_answer_tokens < 1:
            raise AmxError(f"max_answer_tokens must be at least 1, not {options.max_answer_tokens}")
        encoded, asked = [], lru_cache(1)(self._question)
        for index, items in enumerate(inputs):
            question, context = asked(one_text(items[:1], index)), one_text(items[1:], index)
            spells = question.spells_special or bool(self.model.tokenizer.spelling.search(context))
            encoded.append(question._replace(text=context, spells_special=spells))
        return encoded

    def cut_at(self, options: AnswerOptions) -> int:
        return self._question_tokens

    def is_windowed(self, options: AnswerOptions) -> bool:
        return True

    def rounds(
        self, inputs: Sequence[Encoded], options: AnswerOptions, usage: Usage
    ) -> Rounds[list[Answer]]:
        found = [_Candidates(input.text) for input in inputs]
        windows = (
            (candidates, window)
            for candidates, input in zip(found, inputs, strict=True)
            for window in self.windows(input)
        )
        for some in in_rounds(windows, row_of=lambda pair: pair[1].row):
            outputs = yield [window.row for _, window in some]
            for (candidates, window), logits in zip(some, outputs, strict=True):
                candidates.add(window, self.token_scores(window, logits), options.max_answer_tokens)
                usage.result_bytes += _SPANS_PER_WINDOW * _CANDIDATE_BYTES
        return [candidates.best(options.allow_no_answer) for candidates in found]

    def windows(self, input: Encoded) -> Iterator[Window]:
        """A blank question or context has none."""
        if input.ids:
            tokenizer, typed = self.model.tokenizer, self.manifest.token_types
            windows = Windows(
                tokenizer, self.max_tokens, self._overlap, input.ids, token_types=typed
            )
            yield from (window for window in windows.split(input.text) if window.words)

    def token_scores(self, window: Window, logits: Floats) -> Floats:
        """[2, 1 + the context's tokens]: where the answer starts and ends. Place 0 is nowhere."""
        nowhere = logits[:1] if self._frame.opening else np.full_like(logits[:1], -np.inf)
        places = np.concatenate([nowhere, logits[window.own_tokens]])
        return SCORE_FUNCTIONS["softmax"](places.T)

    def columns(self, options: AnswerOptions) -> list[Column]:
        return [
            Column("answer", Kind.TEXT, lambda done: [it.text for it in done.results]),
            Column(
                "score", Kind.SCORE, lambda done: np.array([it.score for it in done.results], "f")
            ),
            Column("start", Kind.OFFSET, lambda done: [it.start for it in done.results]),
            Column("end", Kind.OFFSET, lambda done: [it.end for it in done.results]),
        ]

    def _question(self, text: str) -> Encoded:
        tokenizer, most = self.model.tokenizer, self._question_tokens
        clipped = tokenizer.clip(text, most + CUT_WORD_TOKENS, "right")
        (ids,) = tokenizer.ids([clipped if text.strip() else ""])
        return Encoded(ids[:most], len(ids) > most, bool(tokenizer.spelling.search(clipped)))


class QuestionAnswerer(Pipeline[AnswerTask]):
    """Finds answers. A context longer than `max_tokens` is covered in overlapping windows."""

    TASK = AnswerTask

    def answer(
        self,
        question: str,
        contexts: Iterable[str],
        *,
        max_answer_tokens: int = MAX_ANSWER_TOKENS,
        allow_no_answer: bool = False,
    ) -> list[Answer]:
        """The best answer in each context.

        Args:
            allow_no_answer: Lets a model that was trained for it give an empty answer.
        """
        options = AnswerOptions(
            max_answer_tokens=max_answer_tokens, allow_no_answer=allow_no_answer
        )
        pairs = ([question, context] for context in listed(contexts))
        answers: list[Answer] = self._compute(pairs, options).results
        return answers

    def _gives(self) -> str:
        return "spans"


class _Candidates:
    """One context's. Spans with the same words are one answer, and their probabilities add up."""

    def __init__(self, context: str) -> None:
        self._context, self._none = context, 1.0
        self._totals: dict[str, float] = {}
        self._surest: dict[str, Answer] = {}

    def add(self, window: Window, scores: Floats, longest: int) -> None:
        self._none = min(self._none, float(scores[:, 0].prod()))
        pieces, words = window.pieces, window.words
        for first, last, score in _best_spans(scores[0, 1:], scores[1, 1:], longest):
            begin = bisect_right(words, pieces[first].start, key=lambda word: word.end)
            stop = bisect_left(words, pieces[last].end, key=lambda word: word.start)
            if begin < stop:  # Or else it is white space.
                start, end = words[begin].start, words[stop - 1].end
                key = (text := self._context[start:end]).lower()
                self._totals[key] = self._totals.get(key, 0) + score
                if key not in self._surest or score > self._surest[key].score:
                    self._surest[key] = Answer(text, score, start, end)

    def best(self, allow_none: bool) -> Answer:
        if not self._totals:
            return _NO_ANSWER
        key, total = max(self._totals.items(), key=lambda item: item[1])
        if allow_none and self._none > total:
            return replace(_NO_ANSWER, score=self._none)
        return replace(self._surest[key], score=min(total, 1.0))  # Several windows may add to it.


def _best_spans(starts: Floats, ends: Floats, longest: int) -> Iterator[tuple[int, int, float]]:
    """Their first and last tokens, and their probabilities."""
    longest = min(longest, len(ends))
    scores = starts[:, None] * sliding_window_view(np.pad(ends, (0, longest - 1)), longest)
    for index in np.argsort(-scores, axis=None, kind="stable")[:_SPANS_PER_WINDOW].tolist():
        first, further = divmod(index, longest)
        if first + further < len(ends):
            yield first, first + further, scores.item(index)
