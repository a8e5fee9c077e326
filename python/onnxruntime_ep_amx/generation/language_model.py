"""A folder that was exported to generate, opened."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from llguidance import LLTokenizer

from onnxruntime_ep_amx.generation.conversations import ChatLayout, TemplateInputs
from onnxruntime_ep_amx.generation.grammar_tokens import grammar_tokenizer
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.text.chat import Conversation, is_conversation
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

    @cached_property
    def chat(self) -> ChatLayout:
        return ChatLayout(self.manifest, self.tokenizer)

    @cached_property
    def grammar_tokenizer(self) -> LLTokenizer:
        markup = self.chat.markup_tokens
        return grammar_tokenizer(self.tokenizer, self.vocab_size, self.end_tokens, markup)

    def prompt(self, text: Text, inputs: TemplateInputs | None = None) -> Encoded:
        """A text to continue, or a conversation to answer. One that is too long is refused."""
        if isinstance(text, list | tuple) and not text:
            raise AmxError("The conversation has no messages")
        if is_conversation(text):
            return self._conversation(text, inputs or TemplateInputs())
        (encoded,) = self._encoder.encode([[text]])
        if encoded.truncated:
            raise self._too_long(f"more than {self.max_tokens:,}")
        self.check_prompt(encoded.ids)
        return encoded

    def formatted_prompt(self, text: str) -> Encoded:
        """A text whose writer has done a template's work: special tokens are read as tokens."""
        return self.marked_prompt(self.tokenizer.mark(text))

    def marked_prompt(self, marked: str) -> Encoded:
        bare, frame = [self._ids([marked])], self.tokenizer.frames[1]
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

    def _conversation(self, messages: Conversation, inputs: TemplateInputs) -> Encoded:
        self.check_prompt(ids := self._ids(self.chat.pieces(messages, inputs)))
        return Encoded(ids, spells_special=self.chat.spells_special(messages), is_chat=True)

    def _ids(self, marked: Sequence[str]) -> list[int]:
        """Reads little further than the context reaches."""
        tokenizer, ids = self.tokenizer, list[int]()
        for piece in marked:
            room = self.max_tokens - len(ids)
            if room < 0 or tokenizer.clip(piece, room + CUT_WORD_TOKENS, "right") != piece:
                raise self._too_long(f"more than {self.max_tokens:,}")
            ids += tokenizer.ids([piece])[0]
        return tokenizer.unmark(ids)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer, replace(self.manifest, max_tokens=self.max_tokens))

    def _too_long(self, length: str) -> ContextError:
        return ContextError(
            f"The prompt has {length} tokens, which leaves no room for a reply in a context of "
            f"{self.context}"
        )
