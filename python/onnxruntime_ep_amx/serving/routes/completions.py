"""OpenAI's chat completions and its older completions of a text, streamed or not."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import cast

from onnxruntime_ep_amx.generation.grammar import Grammar
from onnxruntime_ep_amx.generation.language_model import ContextError, LanguageModel
from onnxruntime_ep_amx.generation.schemas import as_json
from onnxruntime_ep_amx.generation.tools import Tools
from onnxruntime_ep_amx.serving import token_ids
from onnxruntime_ep_amx.serving.choices import ChatChoices, Choices, CompletionChoices, Json
from onnxruntime_ep_amx.serving.completion_requests import (
    ChatRequest,
    CompletionRequest,
    TextRequest,
)
from onnxruntime_ep_amx.serving.events import EventStream
from onnxruntime_ep_amx.serving.limits import MAX_LEXER_STATES, Refusal
from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.reply_lane import Progress, Prompt
from onnxruntime_ep_amx.serving.routes import openai, replies
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.serving.sharing import Owner
from onnxruntime_ep_amx.text.encoding import Encoded, Input

# What llguidance takes, as measured: for a state of its lexer, and for a byte of a schema.
_STATE_BYTES, _SCHEMA_BYTES = 512, 200


async def chat(call: Call) -> object:
    """The assistant's answer to a conversation."""
    request = ChatRequest.parse(call.body)
    served = call.model(request.model, ["generate"])
    prompts = await _prompts(call, served, request)
    choices = ChatChoices(is_streamed=request.stream, has_logprobs=request.logprobs)
    return await _answer(call, served, request, prompts, choices)


async def complete(call: Call) -> object:
    """Continues a prompt, in which the client may spell special tokens."""
    request = CompletionRequest.parse(call.body)
    served = call.model(request.model, ["generate"])
    prompts = await _prompts(call, served, request)
    decode = partial(token_ids.decode, served.model.tokenizer, skip_special_tokens=False)
    texts = await token_ids.as_texts(call, list(request.prompts()), decode)
    texts = [text for text in texts for _ in range(request.n)]
    if request.echo:  # A character takes up to 4 bytes in a string, and 6 in JSON.
        call.reserve_bytes(10 * sum(map(len, texts)))
    has_logprobs = request.logprobs is not None
    choices = CompletionChoices(
        texts, echoes=request.echo, is_streamed=request.stream, has_logprobs=has_logprobs
    )
    return await _answer(call, served, request, prompts, choices)


async def _prompts(call: Call, served: ServedModel, request: TextRequest) -> list[Prompt]:
    """One for each choice."""
    model, given = cast(LanguageModel, served.model), request.prompts()
    options, own = request.options(model), Owner(request.prompt_cache_key or request.cache_salt)
    call.expect(len(given) * request.n)
    schema = await call.compute(request.answer_schema)
    template_inputs = await call.compute(request.template_inputs)
    if schema is not None or template_inputs.tools:
        grammar = await _compile(call, model, schema, template_inputs.tools)
        options = replace(options, grammar=grammar)

    def encode(inputs: Sequence[Input]) -> list[Encoded]:
        return [request.encode(model, prompt, template_inputs) for (prompt,) in inputs]

    try:
        rows = await call.encode([[prompt] for prompt in given], encode)
    except ContextError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, str(error), "context_length_exceeded") from error
    call.reserve(call.tokens * (request.n - 1))
    scopes = await call.compute(
        lambda: [*map(partial(served.sharing.prompt, own=own, inputs=template_inputs), given, rows)]
    )
    seeds = [None if options.seed is None else options.seed + n for n in range(request.n)]
    return [
        Prompt(row.ids, replace(options, seed=seed), its_scopes)
        for row, its_scopes in zip(rows, scopes, strict=True)
        for seed in seeds
    ]


async def _compile(
    call: Call, model: LanguageModel, schema: Json | None, tools: Tools | None
) -> Grammar:
    """Anew for each request: a cached grammar's speed would tell that another had sent it."""
    size = len(as_json([schema, tools and tools.parameters], "The schema"))
    call.reserve_bytes(_STATE_BYTES * MAX_LEXER_STATES + _SCHEMA_BYTES * size)
    return await asyncio.get_running_loop().run_in_executor(
        call.service.grammar_threads, Grammar, model, schema, tools, MAX_LEXER_STATES
    )


async def _answer(
    call: Call, served: ServedModel, request: TextRequest, prompts: list[Prompt], choices: Choices
) -> object:
    includes_usage = request.includes_usage
    all_progress = call.generate(served, prompts)
    head = {
        "id": f"{choices.ID_PREFIX}-{uuid.uuid4().hex}",
        "object": choices.OBJECTS[request.stream],
        "created": int(time.time()),
        "model": served.name,
    }

    def usage() -> Json:
        prompt_tokens = sum(len(prompt.ids) for prompt in prompts[:: request.n])
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": choices.tokens}
        return {"usage": counts | {"total_tokens": sum(counts.values())}}

    if not request.stream:
        return head | {"choices": await choices.whole(all_progress, call.reserve_bytes)} | usage()

    async def chunks(first: Progress) -> AsyncIterator[Json]:
        yield head | {"choices": [choices.chunk(first)]}
        async for progress in all_progress:
            yield head | {"choices": [choices.chunk(progress)]}
        if includes_usage:
            yield head | {"choices": []} | usage()

    # Until the first token, a failure can still have a status of its own.
    return EventStream(chunks(await anext(all_progress)), openai.error_body)


ROUTES = [
    openai.post("/v1/chat/completions", chat, replies.Completion, ChatRequest),
    openai.post("/v1/completions", complete, replies.Completion, CompletionRequest),
]
