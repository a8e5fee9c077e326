"""Both models' greedy replies to a sample of a file's texts, compared."""

import time
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.batching import LogitsRow
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats
from onnxruntime_ep_amx.tasks.generate import GenerateTask
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify.reference import REPLY_TOKENS, Reference


class Replies(NamedTuple):
    """Of one row. Each pair has the exported model's first."""

    prompts: tuple[list[int], list[int]]
    replies: tuple[list[int], list[int]]
    seconds: tuple[float, float]
    difference: float


@dataclass(frozen=True)
class ReplyComparison:
    task: GenerateTask
    reference: Reference
    rows: dict[int, Row]  # By their number in the file, from 1.
    encoded: list[Encoded]
    results: list[Replies]
    checksummed: bool

    @property
    def differences(self) -> Floats:
        return np.array([each.difference for each in self.results], np.float32)

    @property
    def prompts(self) -> list[tuple[list[int], list[int]]]:
        return [each.prompts for each in self.results]


def compare_replies(
    task: GenerateTask,
    reference: Reference,
    rows: dict[int, Row],
    encoded: list[Encoded],
    checksummed: bool,
) -> ReplyComparison:
    model, pairs = task.model, zip(rows, encoded, strict=True)
    fitting = {n: it for n, it in pairs if not it.truncated and len(it.ids) < model.max_tokens}
    if not fitting:
        raise AmxError(f"No text leaves room for a reply in {model.max_tokens:,} tokens")
    if left_out := len(rows) - len(fitting):
        log.warning(f"Texts left out, as they leave no room for a reply: {left_out:,}")
    results = [_compare(model, reference, rows[n], it.ids) for n, it in fitting.items()]
    rows = {number: rows[number] for number in fitting}
    return ReplyComparison(task, reference, rows, [*fitting.values()], results, checksummed)


def _compare(model: LanguageModel, reference: Reference, row: Row, prompt: list[int]) -> Replies:
    """The difference is the largest in any token's probability, along the reference's reply.

    If the replies part, it is at least how much likelier the reference found its own token, and 1
    if only one of them ends.
    """
    began, engine = time.perf_counter(), Engine(model)
    reply = engine.add(prompt, Options(REPLY_TOKENS))
    while engine:
        engine.step()
    halfway = time.perf_counter()
    its_prompt, (expected, penalised), _ = reference.run(row.texts)
    seconds = halfway - began, time.perf_counter() - halfway
    if expected.shape[1] != model.vocab_size:
        raise AmxError("The checkpoint's vocabulary has another size than the exported model's")

    ours, theirs = reply.ids[len(prompt) :], penalised.argmax(1).tolist()
    (logits,) = model.next_token_logits([LogitsRow(its_prompt + theirs[:-1], len(theirs))])
    difference = np.abs(SCORE_FUNCTIONS["softmax"](logits) - expected).max()
    for step, (one, other) in enumerate(zip_longest(ours, theirs)):
        if one != other:
            lead = 1 if None in (one, other) else penalised[step, other] - penalised[step, one]
            difference = max(difference, lead)
            break
    return Replies((prompt, its_prompt), (ours, theirs), seconds, float(difference))
