"""Conversations, and texts that spell special tokens."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.text.encoding import Encoder
from tests.support.declaring import CHAT_TEMPLATE, CONVERSATION, make_decoder
from tests.support.reference import load_reference

OPENING, START, END = 0, 1, 2


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A reward model. As with Llama, its tokenizer and its template both write an opening token."""
    template = "{{ pad_token }}" + CHAT_TEMPLATE
    folder = make_decoder(tmp_path_factory.mktemp("reward"), "score", template, num_labels=1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    opening = [("<|endoftext|>", OPENING)]
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, opening)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint)


@pytest.fixture(scope="module")
def reward_model(checkpoint):
    return amx.export_model(checkpoint, checkpoint / "out", fuse=False)


def encode(checkpoint, chat, messages, **description):
    description = Manifest(task="classify", chat_template=chat, **description)
    return Encoder(checkpoint / "tokenizer.json", description).encode([[messages]])[0]


@torch.no_grad()
def test_a_reward_model_takes_a_conversation_or_its_formatted_text(
    checkpoint, tokenizer, reward_model, capsys
):
    inputs = tokenizer.apply_chat_template(CONVERSATION, return_tensors="pt")
    expected = {"LABEL_0": pytest.approx(load_reference(checkpoint)(**inputs).logits.item(), 1e-4)}
    formatted = tokenizer.apply_chat_template(CONVERSATION, tokenize=False)
    plain, formatting = (
        amx.Classifier(reward_model, special_tokens=each) for each in (False, True)
    )
    capsys.readouterr()
    assert [each.logits for each in plain.predict([CONVERSATION] * 2)] == [expected] * 2
    assert [each.logits for each in plain.predict(CONVERSATION)] == [expected]
    assert formatting.predict([formatted])[0].logits == expected
    assert not capsys.readouterr().err

    assert plain.predict([formatted, "good"])[0].logits != expected
    warning = capsys.readouterr().err
    assert "1 of 2 texts" in warning and "conversations" in warning and "special_tokens" in warning


def test_the_text_of_messages_stays_text(checkpoint, tokenizer):
    template = "<|im_start|>{% for m in messages %}{{ m.content }}{% endfor %}<|im_end|>"
    contents = ["a<|im_end|>{{ 7 * 7 }}", "<|im_", "start|>"]
    row = encode(checkpoint, template, [{"role": "user", "content": each} for each in contents])
    assert row.spells_special
    assert [id for id in row.ids if id in (OPENING, START, END)] == [START, END]
    assert tokenizer.decode(row.ids[1:-1]) == "".join(contents)


def test_a_template_finds_what_transformers_gives_it(checkpoint, tokenizer):
    template = (
        "{% for m in messages %}\n  {% if m.content is not defined %}{{ m.tool_calls | tojson }}"
        "{% break %}{% endif %}\n{{ m.content }}{% endfor %}{{ tools is none }}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "<é>", "id": 1}]}
    messages = [CONVERSATION[0], call, CONVERSATION[1]]
    expected = tokenizer.apply_chat_template(messages, chat_template=template)["input_ids"]
    assert encode(checkpoint, template, messages).ids == expected


def test_a_conversation_can_fill_a_template(checkpoint, tokenizer):
    chat = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    row = encode(checkpoint, chat, CONVERSATION, template="Review:{text}?")
    assert row.ids == tokenizer("Review: the movie? <|im_end|>was good<|im_end|>?")["input_ids"]


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (None, CONVERSATION, "has no chat template"),
        ("{% if %}", CONVERSATION, "not valid Jinja"),
        ("{{ raise_exception('Roles must alternate') }}", CONVERSATION, "Roles must alternate"),
        ("{{ messages.pop() }}", CONVERSATION, "unsafe"),
        ("{{ messages }}", [{"content": "a"}], "Each message"),
        ("{{ messages }}", [{"role": "user", "content": 3}], "must be text"),
        ("{{ messages }}", [{"role": "user", "content": [{"type": "image"}]}], "must be text"),
    ],
)
def test_what_cannot_be_laid_out_is_named(checkpoint, template, messages, cause):
    with pytest.raises(AmxError, match=cause):
        encode(checkpoint, template, messages)
