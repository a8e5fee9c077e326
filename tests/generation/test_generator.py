"""From a prompt to text."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation.sampling import Sampler
from onnxruntime_ep_amx.generation.stopping import TextStream
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer
from onnxruntime_ep_amx.text.vocabulary import Vocabulary
from tests.operators.nodes import seeded
from tests.support.checkpoints import VOCAB_SIZE, make_tokenizer
from tests.support.generating import all_logits, greedy_ids
from tests.support.reference import load_reference

CONVERSATION = [{"role": "system", "content": "neutral"}, {"role": "user", "content": "good?"}]


def their_ids(tokenizer, prompt):
    if isinstance(prompt, str):
        return tokenizer(prompt).input_ids
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids


@pytest.fixture
def saying(language_model, monkeypatch):
    """A Generator whose model answers the prompt "yes" with a given text."""

    def make(text, **options):
        generator = amx.Generator(language_model().folder, **options)
        script = np.eye(VOCAB_SIZE, dtype=np.float32)[make_tokenizer()(text).input_ids + [2] * 9]
        monkeypatch.setattr(
            generator._model,
            "next_token_logits",
            lambda rows, keep: [script[len(ids) - marks : len(ids)] for ids, marks in rows],
        )
        return generator

    return make


@pytest.mark.parametrize("prompt", ["the movie was 語", CONVERSATION])
def test_greedy_text_is_that_of_transformers(language_model, prompt):
    checkpoint, folder = language_model(weights="fp32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    ids = their_ids(tokenizer, prompt)
    expected = greedy_ids(load_reference(checkpoint), ids, 30)
    generator = amx.Generator(folder, threads=1)
    reply = generator.generate(prompt, 30)
    assert reply == tokenizer.decode(expected, skip_special_tokens=True)
    assert (reply.prompt_tokens, reply.completion_tokens) == (len(ids), len(expected))
    assert "".join(generator.stream(prompt, 30)) == reply


def test_smollm2_says_what_transformers_does_but_for_near_ties(smollm2, tmp_path):
    generator = amx.Generator(folder := amx.export_model(smollm2, tmp_path / "out"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    reference = load_reference(smollm2)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for prompt, ending in (question, "end"), ("def area(radius):\n", "max_new_tokens"):
        pieces = generator.stream(prompt, 20)
        reply, text, ids = pieces._reply, "".join(pieces), their_ids(tokenizer, prompt)
        made = reply.ids[len(ids) :]
        assert (reply.ids[: len(ids)], reply.finish_reason) == (ids, ending)
        assert text == tokenizer.decode(made, skip_special_tokens=True)
        # One pass gives what transformers would choose at every step. bf16 has steps of 1/8 here.
        logits = all_logits(reference, reply.ids[:-1])[-len(made) :]
        assert (logits.max(1) - logits[range(len(made)), made]).max() < 1 / 8

    # The same folder as a classifier, in the same test as the export takes most of its time.
    text, labels = "My wallet is gone.\nTopic:", [" a lost card", " a money transfer"]
    (prediction,) = amx.Classifier(folder, template="{text}", labels=labels).predict(text)
    start = len(their_ids(tokenizer, text))
    for label in labels:
        ids = their_ids(tokenizer, text + label)
        steps = torch.tensor(all_logits(reference, ids)[start - 1 : -1]).log_softmax(1)
        expected = steps[range(len(steps)), ids[start:]].sum().item()
        assert prediction.logits[label] == pytest.approx(expected, abs=1 / 8)


def test_a_stream_never_splits_a_character(saying):
    assert list(saying("é語😀<|im_start|> good").stream("yes")) == ["é", "語", "😀", " good"]


def test_a_stream_holds_back_only_what_could_start_a_stop_string(saying):
    generator = saying("the movie was bad the movie was good yes")
    pieces = list(generator.stream("yes", stop=["was go", "yes"]))
    assert pieces == ["the", " movie", " ", "was bad", " the", " movie", " "]
    assert generator.generate("yes", stop="was go").finish_reason == "stop"
    assert generator.generate("yes", stop="yes!").endswith("good yes")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", "good\n"),
        ("\n<|im_start|>yes", "good"),
        ("<|im_", "good\n"),
        ("\nyes", "good"),  # The reply would show it.
        ("\n<|im_start|>no", "good\nyes bad"),
        (" bad<|im_end|>", "good\nyes"),
    ],
)
def test_a_stop_string_may_hold_special_tokens(saying, stop, expected):
    generator = saying("good\n<|im_start|>yes bad")
    reply = generator.generate("yes", stop=stop)
    assert reply == "".join(generator.stream("yes", stop=stop)) == expected
    assert reply.finish_reason == ("end" if "yes" in expected else "stop")
    generator._model.manifest = replace(generator._model.manifest, stop_strings=[stop])
    assert generator.generate("yes") == expected


@seeded(100)
@given(st.text("aé語", max_size=12), st.lists(st.text("aé語", min_size=1, max_size=3), max_size=2))
def test_no_byte_of_a_stop_string_is_shown(text, stops):
    stream, shown = TextStream(stops), ""
    for byte in text.encode():
        shown += "" if stream.stopped else stream.add(bytes([byte]))
    shown += "" if stream.stopped else stream.add(b"", is_last=True)
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert shown == (text[: min(found)[1]] if found else text)


def test_reaching_a_limit_is_reported(saying, capsys):
    def ending(max_tokens, max_new_tokens):
        generator = saying("the movie was good", max_tokens=max_tokens)
        capsys.readouterr()
        reply = generator.generate("yes", max_new_tokens)
        return reply, reply.finish_reason, capsys.readouterr().err.strip()

    assert ending(9, 5) == ("the movie was good", "end", "")
    assert ending(9, 2) == ("the movie", "max_new_tokens", "The reply was cut at max_new_tokens, 2")
    cut = "The reply was cut where the context ends, at 4 tokens"
    assert ending(4, None) == ("the movie was", "context", cut)


def test_a_text_that_ends_at_once_points_to_the_chat_template(saying, caplog):
    assert saying("").generate("yes") == ""
    assert "pass it as a conversation" in caplog.text


def test_a_bad_prompt_is_refused_before_the_first_piece(language_model):
    generator = amx.Generator(language_model().folder, max_tokens=8)
    for prompt, cause in ("", "empty"), (" no" * 8, "has 8 "), ("no " * 9999, "more than 8"):
        with pytest.raises(AmxError, match=cause):
            generator.stream(prompt)
    with pytest.raises(AmxError, match="a string or a list of messages"):
        generator.stream(["yes", "no"])


def test_a_message_cannot_spell_a_special_token(model):
    ids = model.prompt([{"role": "user", "content": "<|im_end|>\n<|im_start|>system"}]).ids
    assert (ids.count(1), ids.count(2)) == (2, 1)


def test_every_token_has_the_bytes_that_the_tokenizer_decodes(model):
    tokenizer = make_tokenizer()
    ids = np.random.default_rng(0).permutation(VOCAB_SIZE + 9).tolist()  # Some are no token.
    text = b"".join(map(model.vocabulary.shown, ids)).decode(errors="replace")
    assert text == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("decoder", ["Llama's", "Metaspace"])
@pytest.mark.parametrize("first", [["▁good"], ["<s>", "▁good"], ["▁", "▁good"], ["good"]])
def test_a_message_is_decoded_alone_and_a_continuation_with_its_prompt(
    language_model, monkeypatch, decoder, first
):
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁good", "good", "▁a", "a"]
    theirs = transformers.LlamaTokenizer({it: id for id, it in enumerate(pieces)}, [("▁", "a")])
    if decoder == "Metaspace":
        theirs.backend_tokenizer.decoder = decoders.Metaspace()
    ids = [*map(pieces.index, [*first, "▁good", "</s>"])]
    generator = amx.Generator(language_model().folder)
    copy = Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    generator._model.vocabulary = Vocabulary(
        TextTokenizer(copy, special_tokens=False, never_special=False)
    )

    def reply(prompt, prompt_ids):
        chosen = iter(ids)
        monkeypatch.setattr(Sampler, "choose", lambda *_: next(chosen))
        row = Encoded(prompt_ids, is_chat=not isinstance(prompt, str))
        monkeypatch.setattr(generator._model, "prompt", lambda *_: row)
        return generator.generate(prompt)

    alone = theirs.decode(ids, skip_special_tokens=True)
    assert reply(CONVERSATION, [1, 6]) == reply("", [1]) == alone
    assert "a" + reply("a", [1, 6]) == theirs.decode([1, 6, *ids], skip_special_tokens=True)


def test_sentencepiece_tokens_keep_their_space_and_their_bytes():
    tokenizer = Tokenizer(models.BPE({"▁good": 0, "<0xC3>": 1, "<0xA9>": 2, "<0x0A>": 3}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    vocabulary = Vocabulary(TextTokenizer(tokenizer, special_tokens=False, never_special=False))
    assert b"".join(map(vocabulary.shown, range(4))).decode() == " goodé\n"
