"""A model for question answering in transformers, which since version 5 has no pipeline for it.

The windows are the tokenizer's, and the answer is chosen as the pipeline of version 4 chose it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnxruntime_ep_amx.tasks.answer import AnswerOptions, AnswerTask
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify import comparison, loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.reference import Result

_WINDOW, _STRIDE, _LONGEST_ANSWER, _SPANS = 384, 128, 15, 12


class Comparison(comparison.WindowedComparison[AnswerTask]):
    def open_library(self, files: Files, overrides: Overrides) -> Library:
        return SpanModel(files)

    def run_exported(self, encoded: list[Encoded]) -> list[Result]:
        task, results = self.task, []
        answers = task.compute(encoded, AnswerOptions()).results
        for input, answer in zip(encoded, answers, strict=True):
            windows = list(task.windows(input))
            rows = [window.row for window in windows]
            scores = map(np.ravel, map(task.token_scores, windows, task.run(rows)))
            ids = [id for row in rows for id in row.ids]
            results.append(Result(ids, np.concatenate([[], *scores]), answer.text.lower()))
        return results

    def agreement(self, true_labels: Sequence[int] | None) -> dict[str, str]:
        return {"The same answer": self.same_answers()}

    def shown(self, result: Result) -> str:
        return str(result.answer)


class SpanModel(Library):
    """Its scores are each token's probabilities of starting and of ending the answer."""

    name = "transformers"

    def __init__(self, files: Files) -> None:
        self.tokenizer = loading.load_tokenizer(files)
        self.network = loading.load_span_model(files)
        self.max_tokens = min(self.max_tokens, _WINDOW)

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        question, context = formatted.texts
        self.tokenizer.truncation_side = "right"
        batch = self.tokenizer(
            question,
            context,
            truncation="only_second",
            stride=min(_STRIDE, self.max_tokens // 2),
            return_overflowing_tokens=True,
        )
        scores, totals = [], defaultdict[str, float](float)
        for index, window in enumerate(batch.encodings):
            names = self.tokenizer.model_input_names
            output = self.network(**{name: torch.tensor([batch[name][index]]) for name in names})
            places = [0, *(at for at, text in enumerate(window.sequence_ids) if text == 1)]
            logits = torch.cat([output.start_logits, output.end_logits])[:, places]
            if not window.special_tokens_mask[0]:
                logits[:, 0] = -torch.inf
            scores.append(logits.softmax(-1))
            spans = torch.outer(*scores[-1][:, 1:]).triu().tril(_LONGEST_ANSWER - 1)
            best = spans.flatten().topk(min(_SPANS, spans.numel()))
            for score, at in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                first, last = (window.word_ids[places[1 + it]] for it in divmod(at, len(spans)))
                start, end = window.word_to_chars(first, 1)[0], window.word_to_chars(last, 1)[1]
                totals[context[start:end].strip().lower()] += score
        self.answer = max(filter(None, totals), key=totals.__getitem__, default="")
        self.ids = [id for window in batch.encodings for id in window.ids]
        return torch.cat([each.flatten() for each in scores])
