"""/tokenize and /decode, as in text-embeddings-inference."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

import orjson

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.serving import scoring, token_ids
from onnxruntime_ep_amx.serving.bodies import described_as
from onnxruntime_ep_amx.serving.routes import replies, tei
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.task_table import TASKS
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer


class Tokenize(scoring.ModelFields):
    inputs: scoring.Strings
    add_special_tokens: bool = True
    prompt_name: str | None = None


class Decode(scoring.ModelFields):
    ids: Annotated[list[Any], described_as(list[int] | list[list[int]])]
    skip_special_tokens: bool = True


class _Piece(NamedTuple):
    """Some items of a JSON array, with no brackets. As objects they take five times the memory."""

    tokens: int
    json: bytes


async def tokenize(call: Call) -> object:
    """Each text's tokens, with their places in bytes of UTF-8."""
    fields = Tokenize.parse(call.body)
    task, texts = call.model(fields.model, TASKS).task, scoring.listed(fields.inputs)
    tokenizer, prompt = task.model.tokenizer, _prompt(task, fields.prompt_name)
    call.expect(len(texts))
    if not all(isinstance(text, str) for text in texts):
        raise AmxError("Each input must be one string, not a pair or a conversation")
    frame = tokenizer.frames[1]
    opening, closing = (
        [_special(tokenizer, id) for id in ids if fields.add_special_tokens]
        for ids in (frame.opening, frame.closing)
    )
    reply = []
    for text in texts:
        pieces, fragments = _pieces(tokenizer, prompt + text), []
        while piece := await call.compute(next, pieces, None):
            call.reserve(piece.tokens)
            call.reserve_bytes(2 * len(piece.json))  # The whole reply is a second copy.
            fragments.append(orjson.Fragment(piece.json))
        reply.append([*opening, *fragments, *closing])
    if spelling := await call.compute(sum, (bool(tokenizer.spelling.search(it)) for it in texts)):
        call.headers["X-Special-Token-Texts"] = str(spelling)
    return reply


async def decode(call: Call) -> object:
    """The text of each list of token ids."""
    fields = Decode.parse(call.body)
    tokenizer = call.model(fields.model, TASKS).model.tokenizer
    rows = fields.ids if fields.ids and isinstance(fields.ids[0], list) else [fields.ids]
    call.expect(len(rows))
    if not all(ids == [] or token_ids.is_ids(ids) for ids in rows):
        raise AmxError("ids must be a list of integers, or a list of such lists")
    to_text = partial(token_ids.decode, tokenizer, skip_special_tokens=fields.skip_special_tokens)
    call.reserve(sum(map(len, rows)))
    return await token_ids.as_texts(call, rows, to_text)


def _prompt(task: AnyTask, name: str | None) -> str:
    if name is None:
        return ""
    task.encode([], task.OPTIONS(prompt_name=name))  # Refuses a name that the model lacks.
    return task.manifest.prompts[name]


def _special(tokenizer: TextTokenizer, id: int) -> replies.Token:
    text = tokenizer.token(id) or ""
    return {"id": id, "text": text, "special": True, "start": None, "stop": None}


def _pieces(tokenizer: TextTokenizer, text: str) -> Iterator[_Piece]:
    character = byte = 0  # One place in the text, counted in both.
    for stretch in tokenizer.stretches(text):
        tokens: list[replies.Token] = []
        for id, (start, end) in zip(stretch.ids.tolist(), stretch.offsets.tolist(), strict=True):
            byte += len(text[character:start].encode()) - len(text[start:character].encode())
            character, own = start, text[start:end]
            stop = byte + len(own.encode())
            tokens.append({"id": id, "text": own, "special": False, "start": byte, "stop": stop})
        if tokens:
            yield _Piece(len(tokens), orjson.dumps(tokens)[1:-1])


ROUTES = [
    tei.post("/tokenize", tokenize, list[list[replies.Token]], Tokenize),
    tei.post("/decode", decode, list[str], Decode),
]
