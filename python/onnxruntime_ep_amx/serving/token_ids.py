"""Inputs that come as token ids, turned back into texts. Ids mean nothing without a vocabulary."""

import asyncio
import codecs
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from time import monotonic
from typing import Any

import tiktoken

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.serving import scoring
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer

# These have the vocabulary cl100k_base.
OPENAI_EMBEDDERS = ("text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large")
SEND_TEXTS = "Send texts: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"

# An id while it is decoded: the longest tokens have 128 bytes, and their text is copied.
_ID_BYTES = 256
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_SECONDS_TO_WAIT, _SECONDS_BETWEEN_ATTEMPTS = 20, 600
_LOADER = ThreadPoolExecutor(1, "amx-vocabulary")


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def listed(inputs: Any) -> list[Any]:
    """A lone list of ids is one input, as a lone text is."""
    return [inputs] if is_ids(inputs) else scoring.listed(inputs)


async def as_texts(call: Call, inputs: list[Any], to_text: Callable[[list[int]], str]) -> list[Any]:
    """Inputs that are texts already stay as they are."""
    texts = []
    for each in inputs:
        if is_ids(each) or each == []:
            call.reserve_bytes(room := len(each) * _ID_BYTES)
            each = await call.compute(to_text, each)
            call.hold_bytes(sys.getsizeof(each) - room)
        texts.append(each)
    return texts


async def openai_vocabulary() -> tiktoken.Encoding:
    """tiktoken downloads it once, and with no time limit, so all requests wait for one attempt."""
    attempt = asyncio.wrap_future(_attempt(monotonic() // _SECONDS_BETWEEN_ATTEMPTS))
    await asyncio.wait([attempt], timeout=_SECONDS_TO_WAIT)
    if attempt.done() and (vocabulary := attempt.result()):
        return vocabulary
    raise AmxError(f"The server could not get OpenAI's vocabulary, to read token ids. {SEND_TEXTS}")


@lru_cache(1)
def _attempt(_period: float) -> Future[tiktoken.Encoding | None]:
    return _LOADER.submit(_load)


def _load() -> tiktoken.Encoding | None:
    try:
        return tiktoken.get_encoding("cl100k_base")
    except (OSError, ValueError) as error:
        log.error(f"tiktoken has no cl100k_base: put it in TIKTOKEN_CACHE_DIR. {error}")
        return None


def from_openai(vocabulary: tiktoken.Encoding, ids: Sequence[int]) -> str:
    """LangChain splits a long text's ids anywhere, so either end may hold part of a character."""
    try:
        data = vocabulary.decode_bytes(ids).lstrip(_CONTINUATION_BYTES)
        return codecs.getincrementaldecoder("utf-8")().decode(data)
    except (KeyError, OverflowError, TypeError, UnicodeDecodeError):
        raise AmxError("The token ids are not those of a text in OpenAI's cl100k_base") from None


def from_own(tokenizer: TextTokenizer, ids: Sequence[int]) -> str:
    """The text that `tokenizer` gives just these ids, with its frame or without."""
    bare = list(ids)
    tokenizer.frames[1].remove_from([bare])
    text = decode(tokenizer, bare, skip_special_tokens=False)
    if tokenizer.ids([text]) != [bare]:
        raise AmxError("The token ids are not what this model's tokenizer gives a text: send that")
    return text


def decode(tokenizer: TextTokenizer, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
    skipped = tokenizer.special_ids if skip_special_tokens else ()
    tokens = []
    for id in ids:
        if type(id) is not int or not 0 <= id < 2**32 or (token := tokenizer.token(id)) is None:
            raise AmxError(f"The model has no token with the id {id!r:.40}")
        if id not in skipped:
            tokens.append(token)
    return tokenizer.join(tokens)
