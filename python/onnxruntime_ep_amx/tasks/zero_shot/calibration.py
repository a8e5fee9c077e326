"""A language model finds some labels likely after any text. This takes that prior off.

The prior is what it says of texts with no content, as in Zhao et al., "Calibrate Before Use", 2021.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby, takewhile

import numpy as np

from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.tasks.base.options import TaskOptions
from onnxruntime_ep_amx.tasks.base.rounds import Rounds
from onnxruntime_ep_amx.tasks.zero_shot.method import Method
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Encoded, Encoder, Input, LastQuery, Text, TextError

# After a bare text a model expects no label, and its priors say little.
DEFAULT_TEMPLATE = "Someone writes: {text}\nThe topic is "

_BLANKS = ("", "N/A", "[MASK]")
_KEPT_PRIORS = 64  # Each instruction and system message has its own.

_Key = tuple[tuple[int, ...], ...]


class Calibration(Method):
    def __init__(self, labels: int, chat: Manifest | None) -> None:
        """`chat` lays conversations out, where the template is the default and so not for them."""
        self._labels, self._chat = labels, chat
        self._priors: dict[_Key, Floats] = {}

    def encode(
        self,
        encoder: Encoder,
        inputs: Iterable[Input],
        options: TaskOptions,
        query: LastQuery | None = None,
    ) -> list[Encoded]:
        @cache
        def encoder_for(is_chat: bool) -> Encoder:
            if is_chat and self._chat:
                return encoder.varied(template=None, chat_variables=self._chat.chat_variables)
            return encoder

        rows, blanks = list[Encoded](), dict[str, list[Encoded]]()
        for is_chat, group in groupby(inputs, lambda it: len(it) == 1 and is_conversation(it[0])):
            some, its_encoder = list(group), encoder_for(is_chat)
            try:
                encoded = super().encode(its_encoder, some, options, query)
            except TextError as error:
                raise TextError(str(error), len(rows) + error.index) from error
            for items, row in zip(some, encoded, strict=True):
                emptied = [[_emptied(item, blank) for item in items] for blank in _BLANKS]
                if (key := repr(emptied[0])) not in blanks:
                    # A row needs a token to carry the scope that keeps a client's labels private.
                    found = super().encode(its_encoder, emptied, options)
                    blanks[key] = [Encoded(each.ids or [0]) for each in found]
                rows.append(row._replace(related=blanks[key]))
        return rows

    def logits(self, inputs: Sequence[Encoded]) -> Rounds[Floats]:
        sharing: dict[int, list[int]] = {}  # The inputs that have the same blanks.
        for index, row in enumerate(inputs):
            sharing.setdefault(id(row.related), []).append(index)
        priors = np.empty((len(inputs), self._labels), np.float32)
        for indices in sharing.values():
            priors[indices] = yield from self._prior(list(inputs[indices[0]].related))
        return np.asarray((yield inputs)) - priors

    def _prior(self, blanks: list[Encoded]) -> Rounds[Floats]:
        key = tuple(tuple(row.ids) for row in blanks)
        if (prior := self._priors.get(key)) is None:
            prior = np.asarray((yield blanks)).mean(0)
            if len(self._priors) >= _KEPT_PRIORS:
                self._priors.clear()
            self._priors[key] = prior
        return prior


def _emptied(item: Text, blank: str) -> Text:
    """A conversation's system messages say what to do, as a template does, and so they stay."""
    if isinstance(item, str):
        return blank
    system = takewhile(lambda message: message["role"] == "system", item)
    return [*system, {"role": "user", "content": blank}]
