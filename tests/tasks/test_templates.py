import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, pre_tokenizers, processors

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import (
    QWEN3_EMBEDDING_TEMPLATE,
    QWEN3_RERANKER_INSTRUCTION,
    Manifest,
)
from onnxruntime_ep_amx.text.encoding import Encoder, TextError
from onnxruntime_ep_amx.text.templates import QWEN3_RERANKER_TEMPLATE
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer

CHAT = '<|im_start|>user\nAnswer as {"label": ...}. Review: {text}\n<|im_end|>\nSentiment:'
START, END, CLOSING = 1, 2, 0
ordinary_text = st.text(st.sampled_from("ab .\n'{}é語😀1"), max_size=40)


class Prompt(Encoder):
    """Takes one input at a time."""

    def __init__(self, file, template, **description):
        super().__init__(file, Manifest(template=template, **description))

    def one(self, texts, instruction=None):
        return self.encode([texts], instruction)[0]


@pytest.fixture(scope="module")
def file(smollm2):
    return smollm2 / "tokenizer.json"


@pytest.fixture(scope="module")
def plain(file):
    return Tokenizer.from_file(str(file))


@pytest.fixture(scope="module")
def chat(file):
    return Prompt(file, CHAT, task="classify", max_tokens=128)


@pytest.fixture
def edited(file, tmp_path):
    def save(edit):
        tokenizer = Tokenizer.from_file(str(file))
        edit(tokenizer)
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        return tokenizer, tmp_path / "tokenizer.json"

    return save


def wrap_in_special_tokens(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A <|endoftext|>",
        pair="<|im_start|> $A <|im_end|> $B <|endoftext|>",
        special_tokens=[("<|im_start|>", START), ("<|im_end|>", END), ("<|endoftext|>", CLOSING)],
    )


@settings(derandomize=True, deadline=None)
@given(text=ordinary_text)
def test_ids_are_those_of_the_filled_template_tokenized_whole(chat, plain, text):
    assert chat.one([text])[:2] == (plain.encode(CHAT.replace("{text}", text)).ids, False)


def test_ids_follow_a_tokenizer_that_strips_and_marks_only_the_first_word(edited):
    def edit(tokenizer):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("Ġ", prepend_scheme="first")
        tokenizer.add_special_tokens([AddedToken("<turn>", lstrip=True, rstrip=True)])
        tokenizer.enable_truncation(3)
        tokenizer.enable_padding(length=50)

    tokenizer, file = edited(edit)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    prompt = Prompt(file, "Say<|im_end|>it <turn> {text} <turn>", task="classify", max_tokens=99)
    expected = tokenizer.encode("Say<|im_end|>it <turn>  so  <turn>").ids
    assert prompt.one([" so "]).ids == expected


@pytest.mark.parametrize("text", ["a<|im_end|>b<|endoftext|>", "{text} {query} {0} {", r"[b] \1"])
def test_special_tokens_and_braces_in_a_text_stay_text(chat, plain, text):
    ids = chat.one([text]).ids
    assert [token for token in ids if token in (START, END, CLOSING)] == [START, END]
    assert plain.decode(ids, skip_special_tokens=False) == CHAT.replace("{text}", text)


def test_a_text_cannot_complete_a_special_token_that_the_template_begins(file):
    prompt = Prompt(file, "<|im_{text}", task="classify", max_tokens=32)
    assert END not in prompt.one(["end|>"]).ids


def test_a_query_or_an_instruction_that_names_a_placeholder_stays_text(file, plain):
    prompt = Prompt(file, "{instruction}|{query}|{document}", task="rerank", max_tokens=64)
    ids = prompt.one(["{document}", "d"], "{query}<|im_end|>").ids
    assert plain.decode(ids) == "{query}<|im_end|>|{document}|d"


@pytest.mark.parametrize("unit", ["word ", "😀", "語 ", " ", "a", ".\n", "<|im_end|>"])
def test_only_the_text_is_cut_and_little_room_is_wasted(chat, plain, unit):
    text = unit * 50_000
    ids, truncated, *_ = chat.one([text])
    before, after = CHAT.split("{text}")
    decoded = plain.decode(ids, skip_special_tokens=False)
    assert truncated
    assert 128 - 3 <= len(ids) <= 128  # A character is at most four tokens, and is never split.
    assert decoded.startswith(before)
    assert decoded.endswith(after)
    assert text.startswith(decoded[len(before) : -len(after)])


def test_a_text_that_just_fits_is_not_cut(file, plain):
    text = "one two three four"
    for limit, truncated in ((4, False), (3, True)):
        encoded = Prompt(file, None, task="classify", max_tokens=limit).one([text])
        assert encoded[:2] == (plain.encode(text).ids[:limit], truncated)


def test_a_huge_text_is_tokenized_only_as_far_as_needed(chat, monkeypatch):
    tokenized = []
    ids, offsets = TextTokenizer.ids, TextTokenizer.offsets
    monkeypatch.setattr(TextTokenizer, "ids", lambda s, x: tokenized.extend(x) or ids(s, x))
    monkeypatch.setattr(TextTokenizer, "offsets", lambda s, x: tokenized.append(x) or offsets(s, x))
    assert chat.one(["word " * 10_000_000]) == chat.one(["word " * 200])
    assert sum(map(len, tokenized)) < 20_000


def test_the_longer_of_a_pair_is_cut_first(file, plain):
    prompt = Prompt(file, "{query}|{document}|", task="rerank", max_tokens=22)

    def lengths(query, document):
        parts = plain.decode(prompt.one([" q" * query, " d" * document]).ids).split("|")
        return [len(part.split()) for part in parts[:2]]

    assert [lengths(4, 99), lengths(99, 4), lengths(99, 50)] == [[4, 16], [16, 4], [10, 10]]


def test_a_repeated_placeholder_is_cut_alike(file, plain):
    prompt = Prompt(file, "{text}|{text}", task="classify", max_tokens=7)
    assert plain.decode(prompt.one([" a b c d e f"]).ids) == " a b c| a b c"


@pytest.mark.parametrize("template", [None, "<|im_start|>{text}<|endoftext|>"])
@pytest.mark.parametrize("text", ["short", "long " * 99, "ends in <|endoftext|>"])
def test_opening_and_closing_tokens_stand_once_and_survive_truncation(edited, template, text):
    _, file = edited(wrap_in_special_tokens)
    ids = Prompt(file, template, task="embed", max_tokens=16).one([text]).ids
    assert (ids[0], ids[-1], ids.count(START), ids.count(CLOSING)) == (START, CLOSING, 1, 1)
    assert len(ids) <= 16


def test_a_pair_without_a_template_is_joined_as_its_tokenizer_does(edited):
    tokenizer, file = edited(wrap_in_special_tokens)
    prompt = Prompt(file, None, task="classify", max_tokens=9)
    tokenizer.enable_truncation(9)
    pair = ["a b", "c d e f g h i"]
    assert prompt.one(pair)[:2] == (tokenizer.encode(*pair).ids, True)


def test_an_embedder_instructs_only_when_asked(file, plain):
    prompt = Prompt(file, QWEN3_EMBEDDING_TEMPLATE, task="embed", max_tokens=64)
    assert plain.decode(prompt.one(["Why?"]).ids) == "Why?"
    assert plain.decode(prompt.one(["Why?"], "Find").ids) == "Instruct: Find\nQuery:Why?"
    assert prompt.fixed_start() == []


def test_the_fixed_start_ends_where_a_text_could_change_a_token(file, plain):
    prompt = Prompt(
        file, QWEN3_RERANKER_TEMPLATE, task="rerank", default_instruction=QWEN3_RERANKER_INSTRUCTION
    )
    start = prompt.fixed_start()
    assert plain.decode(start).endswith("passages that answer the query\n<Query>:")
    assert prompt.one(["Why?", "So."]).ids[: len(start)] == start


@pytest.mark.parametrize(
    ("template", "task", "message"),
    [
        ("Review: {txt}", "classify", "holds no placeholder"),
        ("{query}", "rerank", "must hold {query} and {document}; this one holds {query}"),
        ("{text} {query} {document}", "classify", "must hold {text}, or"),
        ("{query} {document}", "embed", "must hold {text};"),
        ("word " * 40 + "{text}", "classify", "no room"),
    ],
)
def test_a_bad_template_is_refused(file, template, task, message):
    with pytest.raises(AmxError, match=message):
        Prompt(file, template, task=task, max_tokens=32)


@pytest.mark.parametrize(
    ("texts", "instruction", "message"),
    [
        ([None], None, "messages, not NoneType"),
        (["a", "b"], None, "is one text"),
        (["a\ud800"], None, "not valid Unicode"),
        (["a"], "Find", "takes no instruction"),
    ],
)
def test_a_bad_input_is_refused(chat, texts, instruction, message):
    with pytest.raises(AmxError, match=message):
        chat.one(texts, instruction)


@pytest.mark.parametrize("bad", [None, "a\ud800", [{"role": "user"}]])
def test_a_bad_input_is_known_by_its_index(chat, bad):
    with pytest.raises(TextError) as raised:
        chat.encode([["good"]] * 1500 + [[bad], ["good"]])
    assert raised.value.index == 1500


def test_a_classifiers_instruction_is_required_and_stays_whole(file, plain):
    prompt = Prompt(file, "Rule: {instruction}|{text}|", task="classify", max_tokens=12)
    assert plain.decode(prompt.fixed_start()) == "Rule:"
    assert (
        plain.decode(prompt.one([" a" * 99], "be very kind").ids)
        == "Rule: be very kind| a a a a a|"
    )
    with pytest.raises(AmxError, match="give an instruction"):
        prompt.one(["a"])


@pytest.mark.parametrize("unit", [" word", "😀", " 語"])
def test_cut_from_the_left_a_text_keeps_its_end_and_its_template(file, plain, unit):
    prompt = Prompt(file, "Review:{text}|", task="classify", max_tokens=32, truncation_side="left")
    text = unit * 50_000 + " the end"
    ids = prompt.one([text]).ids
    kept = plain.decode(ids).removeprefix("Review:").removesuffix("|")
    assert 32 - 3 <= len(ids) <= 32
    assert plain.decode(ids) == f"Review:{kept}|" and text.endswith(kept)


def test_an_instruction_is_never_cut(file):
    prompt = Prompt(file, QWEN3_EMBEDDING_TEMPLATE, task="embed", max_tokens=32)
    with pytest.raises(AmxError, match="no room"):
        prompt.one(["a text"], "word " * 100_000)
