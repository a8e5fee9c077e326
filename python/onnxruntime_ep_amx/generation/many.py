"""Replies to many prompts, of which a new one joins the batch whenever another has ended."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.reply import Reply
from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET
from onnxruntime_ep_amx.text.encoding import Encoded

# By then the multiplies set a step's pace, and no longer reading the weights.
REPLIES_AT_ONCE = 32


def replies_to(
    model: LanguageModel, prompts: Sequence[Encoded], options: Options
) -> Iterator[tuple[int, Reply | Exception]]:
    """Each good prompt's index, with its reply or why it has none, as they end."""
    engine = Engine(model, prefill_tokens=TOKEN_BUDGET)
    waiting = ((number, row) for number, row in enumerate(prompts) if not row.error)
    numbers: dict[Reply, int] = {}
    while True:
        for number, row in islice(waiting, REPLIES_AT_ONCE - len(engine)):
            numbers[engine.add(row.ids, replace(options, is_message=row.is_chat))] = number
        if not engine:
            return
        failures: dict[Reply, Exception] = {}
        for delta in engine.step(on_failure=failures.__setitem__):
            if delta.finish_reason:
                yield numbers.pop(delta.reply), delta.reply
        for reply, failure in failures.items():
            yield numbers.pop(reply), failure
