"""A language model's greedy reply, and its probabilities along it, from transformers."""

import time
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.batching import LogitsRow
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS
from onnxruntime_ep_amx.tasks.generate import GenerateTask
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify import comparison, loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import (
    Library,
    Overrides,
    refuse_prompts,
)
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.reference import Result

REPLY_TOKENS = 16
_NO_SCORES = np.empty(0, np.float32)  # A row's would take megabytes, and are not kept.


class Comparison(comparison.Comparison[GenerateTask]):
    ROWS = 20

    def open_library(self, files: Files, overrides: Overrides) -> Library:
        return GreedyReply(files, overrides)

    def run_exported(self, encoded: list[Encoded]) -> list[Result]:
        results = []
        for row in encoded:
            engine = Engine(self.task.model)
            reply = engine.add(row.ids, Options(REPLY_TOKENS))
            while engine:
                engine.step()
            results.append(Result(row.ids, _NO_SCORES, reply.ids[len(row.ids) :]))
        return results

    def run(self) -> None:
        """Each row runs once, since a second run would find it in the key-value cache."""
        began = time.perf_counter()
        self.exported = self.run_exported(self.encoded)
        our_seconds, their_seconds = time.perf_counter() - began, 0.0
        self.original, self.differences = [], []
        for row, ours in zip(self.rows.values(), self.exported, strict=True):
            began = time.perf_counter()
            theirs = self.reference.run(row.texts)
            their_seconds += time.perf_counter() - began
            self.differences.append(self._difference_along(theirs, ours.answer))
            self.original.append(theirs._replace(scores=_NO_SCORES))
        self.seconds = our_seconds, their_seconds

    def agreement(self, true_labels: Sequence[int] | None) -> dict[str, str]:
        return {"The same reply": self.same_answers(f", in up to {REPLY_TOKENS} greedy tokens")}

    def shown(self, result: Result) -> str:
        return str(self.reference.tokenizer.decode(result.answer))

    def _difference_along(self, theirs: Result, our_reply: list[int]) -> float:
        """The largest in any token's probability, along the reference's reply.

        If the replies part, it is at least how much likelier the reference found its own token,
        and 1 if only one of them ends.
        """
        (expected, penalised), reply = theirs.scores, theirs.answer
        if expected.shape[1] != self.task.model.vocab_size:
            raise AmxError("The checkpoint's vocabulary has another size than the exported model's")
        row = LogitsRow(theirs.ids + reply[:-1], len(reply))
        (logits,) = self.task.model.next_token_logits([row])
        difference = np.abs(SCORE_FUNCTIONS["softmax"](logits) - expected).max()
        for step, (one, other) in enumerate(zip_longest(our_reply, reply)):
            if one != other:
                lead = 1 if None in (one, other) else penalised[step, other] - penalised[step, one]
                return float(max(difference, lead))
        return float(difference)


class GreedyReply(Library):
    """Its scores are the model's own probabilities at each token of the reply, and then the same
    after the checkpoint's penalties: [2, tokens, vocabulary].
    """

    name = "transformers' generate"
    writes_answer = True

    def __init__(self, files: Files, overrides: Overrides) -> None:
        self.tokenizer, self.network = loading.load_tokenizer(files), loading.load_causal(files)
        self.max_tokens = self.token_limit  # `generate` heeds no tokenizer's length.
        if "end_tokens" in overrides:
            self.network.generation_config.eos_token_id = overrides["end_tokens"]

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        refuse_prompts(prompting)
        add = formatted.add_special_tokens
        self.ids = ids = self.tokenizer(*formatted.texts, add_special_tokens=add).input_ids
        made = self.network.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.int64),
            max_new_tokens=min(REPLY_TOKENS, self.max_tokens - len(ids)),
            do_sample=False,
            num_beams=1,
            tokenizer=self.tokenizer,
            return_dict_in_generate=True,
            output_logits=True,
            output_scores=True,
        )
        scores = torch.stack([torch.cat(made.logits), torch.cat(made.scores)]).softmax(-1)
        self.answer = scores[1].argmax(1).tolist()
        return scores
