"""Tiny chat models that lay out tools and thinking as Qwen3 and Llama 3 do, and can be scripted."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.running.scopes import without_scopes
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.generating import make_language_model

QWEN = """
{%- if tools %}<|im_start|>system
<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools><|im_end|>
{% endif %}
{%- for message in messages %}
{%- if message.role == "tool" %}<|im_start|>user
<tool_response>{{ message.content }}</tool_response>
{%- else %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}
{%- endif %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}{{ "<think>\\n\\n</think>\\n\\n" }}{% endif %}
{%- if must_think %}{{ "<think>\\n" }}{% endif %}"""
LLAMA = """
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if loop.first and tools is not none %}{{ tools | tojson(indent=1) }}{% endif %}
{%- if "tool_calls" in message %}{% set call = message.tool_calls[0].function %}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{%- else %}{{ message.content }}{% endif %}<|im_end|>
{% endfor %}{{ "<|im_start|>assistant\\n" }}"""
# As in the checkpoints, Qwen's tags are tokens without being special.
QWEN_TAGS = [f"<{end}{it}>" for it in ("think", "tool_call", "tool_response") for end in ("", "/")]
FORMATS = {
    "qwen": (QWEN, [AddedToken(tag, normalized=False) for tag in QWEN_TAGS]),
    "llama": (LLAMA, [AddedToken("<|python_tag|>", special=True)]),
}

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's, in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
QUESTION = [{"role": "user", "content": "good?"}]


def qwen_call(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def llama_call(name, **arguments):
    return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)


@functools.cache
def _export(root, format):
    template, tokens = FORMATS[format]
    checkpoint = make_language_model(root / f"tools-{format}/in", vocab_size=VOCAB_SIZE + 11)
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokenizer.add_tokens(tokens)
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    Path(checkpoint, "chat_template.jinja").write_text(template)
    return amx.export_model(checkpoint, root / f"tools-{format}/out")


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    """The folder of a model with that format."""
    return functools.partial(_export, tmp_path_factory.getbasetemp())


@pytest.fixture
def script(monkeypatch):
    """Makes every model want to give these answers, one for each turn of a conversation.

    It favours the longest token that goes on with the answer, so a grammar may choose others.
    """

    def install(*answers):
        def next_token_logits(model, rows, keep):
            spelled = [*map(model.vocabulary.spelling, range(model.vocab_size))]

            def logits(ids):
                _, *turns = b"".join(spelled[id] for id in ids).split(b"<|im_start|>assistant\n")
                answer = answers[len(turns) - 1].encode() + b"<|im_end|>"
                left = answer[len(turns[-1]) :] if turns and answer.startswith(turns[-1]) else b""
                return [len(token) * left.startswith(token) for token in spelled]

            for ids, kept in rows:
                ends = range(len(ids) - kept + 1, len(ids) + 1)
                yield np.float32([logits(without_scopes(ids[:end])) for end in ends]) * 100

        monkeypatch.setattr(LanguageModel, "next_token_logits", next_token_logits)

    return install
