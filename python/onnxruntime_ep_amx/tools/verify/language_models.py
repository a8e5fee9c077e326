"""A language model in transformers: generating, or scoring labels of several tokens."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from onnxruntime_ep_amx.tools.verify import loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides, refuse_prompts

REPLY_TOKENS = 16


class GreedyReply(Library):
    """Its scores are the model's own probabilities at each token of the reply, and then the same
    after the checkpoint's penalties: [2, tokens, vocabulary].
    """

    name = "transformers' generate"

    def __init__(self, files: loading.Files, overrides: Overrides) -> None:
        self.tokenizer, self.network = loading.load_tokenizer(files), loading.load_causal(files)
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
        return torch.stack([torch.cat(made.logits), torch.cat(made.scores)]).softmax(-1)


class SpelledLabels(Library):
    """No library scores such labels, so this follows docs/generate.md, one label at a time."""

    name = "transformers"

    def __init__(self, files: loading.Files, task: str, overrides: Overrides) -> None:
        self.tokenizer, self.network = loading.load_tokenizer(files), loading.load_causal(files)
        self._spellings, self._reranks = list(overrides["labels"].values()), task == "rerank"

    @property
    def token_limit(self) -> int:
        """A label must fit too, and has at most a token for each byte."""
        return super().token_limit - max(len(each.encode()) for each in self._spellings)

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        refuse_prompts(prompting)
        tokenizer, add = self.tokenizer, formatted.add_special_tokens
        self.ids = tokenizer(*formatted.texts, truncation=True, add_special_tokens=add).input_ids
        prompt = tokenizer.decode(self.ids)
        rows = tokenizer([prompt + each for each in self._spellings], add_special_tokens=False)
        rows = rows.input_ids
        start = len(os.path.commonprefix([self.ids, *(row[:-1] for row in rows)]))  # noqa: RUF071
        reached = [self._log_probability(row, start) for row in rows]
        own = torch.stack(reached).softmax(0)
        longest_first = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        for place, index in enumerate(longest_first):
            for longer in longest_first[:place]:
                if rows[longer][: len(rows[index])] == rows[index]:
                    own[index] -= own[longer]
        return (own / own.sum())[-1 if self._reranks else 0 :]

    def _log_probability(self, row: list[int], start: int) -> Any:
        logits = self.network(torch.tensor([row[:-1]]), logits_to_keep=len(row) - start).logits[0]
        return logits.double().log_softmax(-1)[range(len(logits)), row[start:]].sum()
