"""A reply fits its schema, though the weights are random. jsonschema is the judge."""

import json
import pickle
from datetime import date
from typing import Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation.grammar import Grammar
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.schemas import read_schema
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer
from tests.operators.nodes import seeded
from tests.support.generating import alone
from tests.support.tool_models import QUESTION

WORDS = st.sampled_from(["a", "the movie", "語", "Zoë 🎉", "e\u0301", 'q"\\\n', "<|im_end|>", "שם"])
SCALARS = st.one_of(
    st.builds(lambda most: {"type": "string", "maxLength": most}, st.integers(0, 9)),
    st.builds(lambda it: {"enum": it}, st.lists(WORDS | st.integers(-9, 99), min_size=1)),
    st.builds(
        lambda kind, least, span: {"type": kind, "minimum": least, "maximum": least + span},
        st.sampled_from(["integer", "number"]),
        st.integers(-50, 50),
        st.integers(0, 500),
    ),
    st.sampled_from(
        [
            {"type": ["boolean", "null"]},
            {"type": "string", "pattern": "^[а-я]{2}-\\d{1,3}$"},  # noqa: RUF001
            {"type": "string", "format": "uuid"},
        ]
    ),
)


def _containers(inner):
    def record(properties, optional):
        return {"type": "object", "properties": properties, "required": [*properties][optional:]}

    return st.one_of(
        st.builds(record, st.dictionaries(WORDS, inner, max_size=3), st.integers(0, 1)),
        st.builds(lambda it: {"type": "array", "items": it, "minItems": 1, "maxItems": 2}, inner),
        st.builds(lambda it: {"anyOf": it}, st.lists(inner, min_size=1, max_size=2)),
    )


SCHEMAS = st.recursive(SCALARS, _containers, max_leaves=4)


class Address(BaseModel):
    city: Literal["Zürich", "東京"]


class Person(BaseModel):
    name: str = Field(max_length=8)
    age: int = Field(ge=0, le=120)
    born: date | None
    addresses: list[Address] = Field(max_length=2)


@pytest.fixture(scope="module")
def generator(language_model):
    return amx.Generator(language_model().folder, threads=1)


def sentencepiece(normalizer, pre_tokenizer, decoder):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*'▁{}[]":,aehmt0123456789語é', '▁"', '{"', "▁{", "th", "the", "▁the"]
    merges = [("▁", '"'), ("{", '"'), ("▁", "{"), ("t", "h"), ("th", "e"), ("▁", "the")]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.Sequence([decoder, decoders.ByteFallback(), decoders.Fuse()])
    return TextTokenizer(tokenizer, special_tokens=False, never_special=False)


@pytest.fixture(scope="module", params=["byte-level", "Llama 2's", "Metaspace and NFC"])
def any_tokenizer(request, language_model):
    generator = amx.Generator(language_model().folder, threads=1)
    if request.param == "Llama 2's":
        spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        generator._model.tokenizer = sentencepiece(spaces, None, decoders.Replace("▁", " "))
    elif request.param != "byte-level":
        spaces = pre_tokenizers.Metaspace()
        generator._model.tokenizer = sentencepiece(normalizers.NFC(), spaces, decoders.Metaspace())
    return generator


@seeded(40)
@given(SCHEMAS, st.integers(0, 99), st.sampled_from([0, 1.5]))
def test_a_reply_fits_or_says_that_it_was_cut(any_tokenizer, schema, seed, temperature):
    reply = any_tokenizer.generate("the", 150, temperature, seed=seed, schema=schema)
    if reply.finish_reason == "end":
        jsonschema.validate(json.loads(reply), schema, format_checker=jsonschema.FormatChecker())
    else:
        assert (reply.finish_reason, reply.completion_tokens) == ("max_new_tokens", 150)


def test_forced_text_is_spelled_exactly(any_tokenizer):
    value = {"e\u0301 the": ["語 🎉", "<|im_end|></s>"]}
    reply = any_tokenizer.generate("the", schema={"const": value})
    assert (reply, reply.finish_reason) == (json.dumps(value, ensure_ascii=False), "end")


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "top_k": 3, "seed": 1}])
def test_whole_streamed_and_batched_replies_are_one(generator, sampling):
    prompts = [QUESTION, "the movie was", "good " * 40]
    options = {"schema": Person, "stop": '"', "frequency_penalty": 0.5, **sampling}
    for prompt, reply in zip(prompts, generator.generate_many(prompts, **options), strict=True):
        assert isinstance(reply.parsed, Person)
        assert pickle.loads(pickle.dumps(reply)).parsed == reply.parsed
        assert reply == generator.generate(prompt, **options)
        assert reply == "".join(generator.stream(prompt, **options))


def test_forced_tokens_take_no_run_of_their_own(generator, runs):
    keys = ["the movie was good", "Review", "Sentiment of the Document"]
    schema = {"type": "object", "properties": dict.fromkeys(keys, {"type": "boolean"})}  # noqa: RUF024
    reply = generator.generate("yes", schema=schema | {"required": keys})
    assert list(reply.parsed) == keys
    assert len(runs) <= 2 * len(keys) < reply.completion_tokens / 5


def test_drafts_and_log_probabilities_change_nothing(model, runs):
    row = {"type": "array", "items": {"enum": ["good", "bad"]}, "minItems": 30, "maxItems": 30}
    options = {"temperature": 0.3, "seed": 2, "grammar": Grammar(model, read_schema(row), None)}
    plain, _ = alone(model, [5, 6], Options(**options), draft_tokens=0)
    assert len(json.loads(plain.text)) == 30
    assert alone(model, [5, 6], Options(**options))[0].ids == plain.ids
    runs.clear()
    scored, tokens = alone(model, [5, 6], Options(top_logprobs=0, **options))
    assert [token.id for token in tokens] == scored.ids[2:] == plain.ids[2:]
    assert len(runs) < len(tokens) / 2


def test_a_reply_that_is_cut_is_not_parsed(generator, caplog):
    whole = generator.generate("yes", schema=Person)
    assert generator.generate("yes", whole.completion_tokens, schema=Person).parsed == whole.parsed
    for limit in 2, whole.completion_tokens - 1:
        reply = generator.generate("yes", limit, schema=Person)
        assert (reply.finish_reason, reply.completion_tokens) == ("max_new_tokens", limit)
        assert "cut at max_new_tokens" in caplog.text
        with pytest.raises(AmxError, match="not complete"):
            _ = reply.parsed


def test_keys_that_are_listed_elsewhere_stay_possible(generator):
    parts = [{"properties": {key: {"type": "null"}}, "required": [key]} for key in "ab"]
    schema = {"type": "object", "allOf": parts, "maxProperties": 2}
    assert generator.generate("yes", schema=schema).parsed == {"a": None, "b": None}


def test_the_bounds_of_int64_are_taken(generator):
    schema = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    assert isinstance(generator.generate("yes", schema=schema).parsed, int)


@pytest.mark.parametrize(
    ("schema", "fitting", "others"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, ["0.01", "0.5"], ["0", "0.0"]),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, ["-1.1"], ["-1"]),
        (
            {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
            ["0.9", "0.99"],
            ["1", "1.0"],
        ),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}, [], ["0"]),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 3}, ["1", "2"], ["0", "3"]),
        (
            {"type": "string", "format": "date"},
            ['"2024-02-29"', '"2000-02-29"', '"2023-02-28"', '"0001-12-31"'],
            ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"', '"2023-04-31"'],
        ),
        ({"format": "date-time"}, ['"2024-02-29T23:59:59Z"'], ['"2024-02-29T10:00:60Z"']),
    ],
)
def test_the_edges_of_numbers_and_dates(generator, script, schema, fitting, others):
    for text in fitting + others:
        script(text)
        assert (generator.generate(QUESTION, 30, schema=schema) == text) == (text in fitting)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "null"}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)"}, "cannot be enforced"),
        ({"items": {"$ref": "https://example.com/a.json"}}, "example.com/a.json' is outside"),
        ({"$ref": "#/$defs/lost"}, "lost"),
        ({"$ref": "#"}, "nothing fits"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"enum": [{"a": [2**53 + 1]}]}, "beyond 2\\^53"),
        ({"type": "integer", "minimum": 2**53 + 1}, "minimum leaves only"),
        ({"type": "array", "items": {"const": 1}, "minItems": 10**6}, "Too many items"),
        ({"description": "a" * 100_000}, "may have 100,000"),
        ({"const": {1}}, "cannot be written as JSON"),
        ([], "must be a JSON Schema"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_any_run(generator, runs, schema, cause):
    with pytest.raises(AmxError, match=cause):
        generator.stream("yes", schema=schema)
    assert not runs
