"""Labels that a language model spells. No library scores them, so this follows docs/labels.md."""

import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch

from onnxruntime_ep_amx.tasks.classify import ClassifySettings
from onnxruntime_ep_amx.tools.verify import loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted, Formatter
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides, refuse_prompts
from onnxruntime_ep_amx.tools.verify.loading import Files


class SpelledLabels(Library):
    """Those of an export. Each spelling has a pass of its own."""

    name = "transformers"
    writes_answer = True

    def __init__(self, files: Files, spellings: Sequence[Sequence[str]], reranks: bool) -> None:
        self.tokenizer, self.network = loading.load_tokenizer(files), loading.load_causal(files)
        self._spellings, self._reranks = [each for its in spellings for each in its], reranks
        self._counts = [len(its) for its in spellings]

    @property
    def token_limit(self) -> int:
        """A label must fit too, and has at most a token for each byte."""
        return super().token_limit - max(len(each.encode()) for each in self._spellings)

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        refuse_prompts(prompting)
        return self._logits(formatted).softmax(0)[-1 if self._reranks else 0 :]

    def _logits(self, formatted: Formatted) -> Any:
        tokenizer, add = self.tokenizer, formatted.add_special_tokens
        ids = tokenizer(*formatted.texts, truncation=True, add_special_tokens=add).input_ids
        self.ids, prompt = ids, tokenizer.decode(ids or [0])
        rows = tokenizer([prompt + each for each in self._spellings], add_special_tokens=False)
        rows = rows.input_ids
        start = len(os.path.commonprefix([ids, *(row[:-1] for row in rows)]))  # noqa: RUF071
        reached = torch.stack([self._log_probability(row, max(start, 1)) for row in rows])
        own = reached.softmax(0)
        longest_first = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        for place, index in enumerate(longest_first):
            for longer in longest_first[:place]:
                if rows[longer][: len(rows[index])] == rows[index]:
                    own[index] -= own[longer]
        totals = torch.stack([its.sum() for its in torch.split(own, self._counts)])
        return totals.log() + reached.logsumexp(0)

    def _log_probability(self, row: list[int], start: int) -> Any:
        logits = self.network(torch.tensor([row[:-1]]), logits_to_keep=len(row) - start).logits[0]
        return logits.double().log_softmax(-1)[range(len(logits)), row[start:]].sum()


class OwnSpelledLabels(SpelledLabels):
    """Those that are given with the texts. It lays texts out itself, as it needs blank ones too."""

    lays_out_messages = True

    def __init__(
        self,
        files: Files,
        overrides: Overrides,
        settings: ClassifySettings,
        instruction: str | None,
    ) -> None:
        spellings = list(settings.spellings.values())
        if (own := settings.template) and (own[-1].isalnum() or own.endswith(":")):
            given = {each for its in spellings for each in its}
            spellings = [
                [*its, *(f" {it}" for it in its if it[0].isalnum() and f" {it}" not in given)]
                for its in spellings
            ]
        super().__init__(files, spellings, reranks=False)
        self._settings, self._instruction = settings, instruction
        self._template = own or overrides.get("template")
        by_default = len(spellings) > 2 or settings.multi_label
        self._calibrates = by_default if settings.calibrate is None else settings.calibrate
        self._priors: dict[str, Any] = {}

    def take_texts_as_they_are(self) -> None:
        pass

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        prior = self._prior(formatted.texts) if self._calibrates else 0
        logits = self._logits(self._prompt(formatted.texts)) - prior
        return logits.sigmoid() if self._settings.multi_label else logits.softmax(0)

    def _prior(self, items: Sequence[Any]) -> Any:
        def blanked(item: Any, blank: str) -> Any:
            if isinstance(item, str):
                return blank
            system = takewhile(lambda message: message["role"] == "system", item)
            return [*system, {"role": "user", "content": blank}]

        blanks = [[blanked(item, blank) for item in items] for blank in ("", "N/A", "[MASK]")]
        if (key := repr(blanks)) not in self._priors:
            self._priors[key] = sum(self._logits(self._prompt(it)) for it in blanks) / len(blanks)
        return self._priors[key]

    def _prompt(self, items: Sequence[Any]) -> Formatted:
        template, formatter = self._template, Formatter(self.tokenizer, self.max_tokens)
        is_chat, is_formatted = not isinstance(items[0], str), self._settings.special_tokens
        if self._calibrates and not (template or is_chat or is_formatted):
            template = "Someone writes: {text}\nThe topic is "
        chat = self.tokenizer.apply_chat_template
        texts = [
            it
            if isinstance(it, str)
            else chat(it, tokenize=False, add_generation_prompt=not template)
            for it in items
        ]
        if template:
            return formatter.fill(template, texts, self._instruction)
        if is_formatted and not is_chat and len(texts) == 1:
            return formatter.once(texts[0])
        return Formatted(texts, add_special_tokens=not is_chat)
