"""What a user without this package would do by hand: fill a template in, and make it fit.

No library does either, so this follows docs/api.md, with transformers' tokenizer.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple


class Formatted(NamedTuple):
    texts: list[Any]
    add_special_tokens: bool = True


class Formatter:
    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        probe = tokenizer("a", return_special_tokens_mask=True)
        added, tokens = probe["special_tokens_mask"], probe.tokens()
        self._opening = "".join(tokens[: added.index(0)])
        self._closing = "".join(tokens[len(added) - added[::-1].index(0) :])

    def once(self, text: str) -> Formatted:
        """For a text that may already hold the tokens that the tokenizer adds."""
        inner = text.removeprefix(self._opening).removesuffix(self._closing)
        if inner == text:
            return Formatted([text])
        whole = Formatted([self._opening + inner + self._closing], add_special_tokens=False)
        # Added by the tokenizer they survive truncation, but may change how the first word splits.
        return Formatted([inner]) if self._ids(Formatted([inner])) == self._ids(whole) else whole

    def fill(self, template: str, texts: Sequence[str], instruction: str | None) -> Formatted:
        names = ["text"] if len(texts) == 1 else ["query", "document"]

        def filled(kept: Sequence[str]) -> Formatted:
            values = {f"{{{name}}}": text for name, text in zip(names, kept, strict=True)}
            values["{instruction}"] = instruction or ""
            parts = re.split(r"(\{\w+\})", template)
            return self.once("".join(values.get(part, part) for part in parts))

        if len(self._ids(filled(texts))) > self._max_tokens:
            texts = [self._keep(text, self._max_tokens) for text in texts]
        while (excess := len(self._ids(filled(texts))) - self._max_tokens) > 0:
            counts = [len(self._offsets(text)) for text in texts]
            while excess > 0:
                longer = 0 if counts[0] > counts[-1] else -1
                if counts[longer] == 0:
                    raise ValueError("The template leaves no room for a text.")
                counts[longer] -= 1
                excess -= template.count(f"{{{names[longer]}}}")
            texts = [self._keep(text, count) for text, count in zip(texts, counts, strict=True)]
        return filled(texts)

    def _keep(self, text: str, count: int) -> str:
        offsets = self._offsets(text)
        if len(offsets) <= count:
            return text
        if self._tokenizer.truncation_side == "right":
            return text[: min(offsets[count][0], len(text) - 1)]
        return text[max(offsets[-count - 1][1], 1) :]

    def _offsets(self, text: str) -> Any:
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        return encoding["offset_mapping"]

    def _ids(self, formatted: Formatted) -> Any:
        add = formatted.add_special_tokens
        return self._tokenizer(*formatted.texts, add_special_tokens=add)["input_ids"]
