"""How a classifier comes by its logits."""

from collections.abc import Iterable, Sequence

import numpy as np

from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.manifest import ScoreFunction
from onnxruntime_ep_amx.tasks.base.options import TaskOptions
from onnxruntime_ep_amx.tasks.base.rounds import Rounds
from onnxruntime_ep_amx.text.encoding import Encoded, Encoder, Input, LastQuery


class Method:
    """The plain one: an input is a row, whose output is its logits. Many threads may use one."""

    rows_per_input = 1
    works_between_rounds = False  # So much that a server must do it on a thread.
    multi_label_function: ScoreFunction = "sigmoid"

    def encode(
        self,
        encoder: Encoder,
        inputs: Iterable[Input],
        options: TaskOptions,
        query: LastQuery | None = None,
    ) -> list[Encoded]:
        return encoder.encode(inputs, options.instruction, options.prompt_name, query)

    def logits(self, inputs: Sequence[Encoded]) -> Rounds[Floats]:
        """[inputs, labels]."""
        return np.asarray((yield inputs))
