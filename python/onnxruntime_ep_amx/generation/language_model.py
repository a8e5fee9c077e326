"""A folder that was exported to generate, opened."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.text.encoding import Encoded, Encoder, Text
from onnxruntime_ep_amx.text.tokenizing import CUT_WORD_TOKENS
from onnxruntime_ep_amx.text.vocabulary import Vocabulary


class ContextError(AmxError):
    """A prompt leaves no room for a reply."""


class LanguageModel(Model):
    """`max_tokens` is the context, which a prompt and its reply share."""

    def _default_max_tokens(self) -> int:
        """Past what the cache holds, each step would take longer than the one before."""
        usual, held = super()._default_max_tokens(), self.cache.room - self.cache.room_for(0)
        return min(usual, held) if held > 0 else usual

    @property
    def context(self) -> str:
        """The limit, in words for a message."""
        is_cache = self.max_tokens == self._default_max_tokens() < super()._default_max_tokens()
        why = ", which is what the key-value cache holds: raise kv_cache_mb" if is_cache else ""
        return f"{self.max_tokens:,} tokens{why}"

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self.manifest.end_tokens)

    def prompt(self, text: Text) -> Encoded:
        """A text to continue, or a conversation to answer. One that is too long is refused."""
        if isinstance(text, list | tuple) and not text:
            raise AmxError("The conversation has no messages")
        (encoded,) = self._encoder.encode([[text]])
        if encoded.truncated:
            raise self._too_long(f"more than {self.max_tokens:,}")
        self.check_prompt(encoded.ids)
        return encoded

    def formatted_prompt(self, text: str) -> Encoded:
        """A text whose writer has done a template's work: special tokens are read as tokens."""
        tokenizer = self.tokenizer
        marked = tokenizer.mark(text)
        if tokenizer.clip(marked, self.max_tokens + CUT_WORD_TOKENS, "right") != marked:
            raise self._too_long(f"more than {self.max_tokens:,}")
        bare, frame = [*map(tokenizer.unmark, tokenizer.ids([marked]))], tokenizer.frames[1]
        frame.remove_from(bare)
        self.check_prompt(ids := frame.around(bare))
        return Encoded(ids)

    def check_prompt(self, ids: Sequence[int]) -> None:
        """Refuses what would otherwise fail a run, and with it the other replies."""
        if not ids:
            raise AmxError("The prompt is empty, and this model has no token that opens a text")
        if len(ids) >= self.max_tokens:
            raise self._too_long(f"{len(ids):,}")
        if min(ids) < 0 or max(ids) >= self.vocab_size:
            raise AmxError(f"The prompt has a token outside the vocabulary of {self.vocab_size:,}")

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer, replace(self.manifest, max_tokens=self.max_tokens))

    def _too_long(self, length: str) -> ContextError:
        return ContextError(
            f"The prompt has {length} tokens, which leaves no room for a reply in a context of "
            f"{self.context}"
        )
