"""An export's ids are those that the checkpoint's authors got."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import transformers
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.export.tasks import plan_export
from onnxruntime_ep_amx.text.encoding import Encoder
from tests.support.checkpoints import WORDS, edit_config, make_checkpoint
from tests.support.declaring import make_bert, save_embedder
from tests.support.optimum_env import run_python
from tests.support.reference import padded
from tests.support.sessions import open_raw

TEXTS = [
    "",
    "The movie was good.",
    "Steps:\n\n1. Mix",
    "  Café  ÅNGSTRÖM e\u0301 ﬁne\t語語 😀\n\n1234567 it's ",
    "a <s> b</s> [SEP]<mask>[MASK]<|endoftext|> <new> NEW",
    "yes, the movie was bad; " * 9,
    "the review: " * 19 + "no",
]
LONG = ["The movie was bad, 12345! " * 51 + "The end.", "no " * 450]  # Both are clipped.
# transformers takes quadratic time over a long pair.
PAIRS = [*product(TEXTS, TEXTS[::3]), (LONG[0], "a"), ("a", LONG[1]), LONG, LONG[::-1]]
INPUTS = [[[text] for text in TEXTS + LONG], PAIRS]
MAX_TOKENS = 34
PUBLISHED = {
    "sentence-transformers/all-MiniLM-L6-v2": "right",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "left",
    "sentence-transformers/all-mpnet-base-v2": "right",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "right",
    "dslim/bert-base-NER": "right",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "right",
    "FacebookAI/roberta-base": "left",
    "FacebookAI/xlm-roberta-base": "left",
    "answerdotai/ModernBERT-base": "right",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "left",
}
IN_TRANSFORMERS_4 = """
import json, sys, transformers
sides, inputs, length = json.loads(sys.argv[1])
results = {}
for folder, side in sides.items():
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, truncation_side=side)
    results[folder] = [
        dict(tokenizer(*map(list, zip(*rows)), truncation=True, max_length=length))
        for rows in inputs
    ]
print(json.dumps(results))
"""


def open_encoder(checkpoint, folder, side=None, special_tokens=True):
    config = json.loads((checkpoint / "config.json").read_text()) | {"id2label": None}
    sizes = {"causal": False, "token_limit": 512, "hidden": 8, "logits": 2}
    model = SourceModel(sources=(Source("model", checkpoint),), config=config, **sizes)
    plan = plan_export(
        model, ExportOptions(task="classify", max_tokens=MAX_TOKENS, truncation_side=side)
    )
    folder.mkdir(exist_ok=True)
    plan.write_tokenizer(folder)
    return Encoder(folder / "tokenizer.json", plan.manifest, special_tokens=special_tokens)


def assert_gives(encoder, results):
    """`results` are what a tokenizer of transformers gives for each group of INPUTS."""
    for inputs, expected in zip(INPUTS, results, strict=True):
        encoded = encoder.encode(inputs)
        assert [row.ids for row in encoded] == expected["input_ids"]
        types = [row.type_ids or [0] * len(row.ids) for row in encoded]
        assert types == expected.get("token_type_ids", [[0] * len(row.ids) for row in encoded])


def results_of(tokenizer):
    columns = (map(list, zip(*inputs, strict=True)) for inputs in INPUTS)
    return [tokenizer(*each, truncation=True, max_length=MAX_TOKENS) for each in columns]


def from_hub(name):
    patterns = [
        "config.json",
        "tokenizer*.json",
        "special*.json",
        "added*.json",
        "vocab.*",
        "merges.txt",
    ]
    return Path(snapshot_download(name, allow_patterns=patterns))


@pytest.fixture(scope="module")
def in_transformers_4():
    """The release that these were trained with, and which does not rebuild a tokenizer."""
    sides = {str(from_hub(name)): side for name, side in PUBLISHED.items()}
    return json.loads(run_python("-c", IN_TRANSFORMERS_4, json.dumps([sides, INPUTS, MAX_TOKENS])))


@pytest.mark.parametrize(("name", "side"), PUBLISHED.items())
def test_a_published_tokenizer(name, side, out, in_transformers_4):
    folder = from_hub(name)
    assert_gives(open_encoder(folder, out, side), in_transformers_4[str(folder)])


def train(folder, kind, model_type, **config):
    """A tokenizer.json whose every step differs from what any of transformers' classes builds."""
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "[CLS]", "[SEP]", "[UNK]", "[PAD]"]
    options = {"vocab_size": 400, "special_tokens": special, "show_progress": False}
    model, trainer = {
        "bpe": (models.BPE(unk_token="<unk>"), trainers.BpeTrainer(**options)),
        "wordpiece": (models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer(**options)),
        "unigram": (models.Unigram(), trainers.UnigramTrainer(unk_token="<unk>", **options)),
    }[kind]
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.train_from_iterator([WORDS, *TEXTS[:3], "ĠtheĠmovie <>[]/"], trainer)
    tokenizer.add_tokens([AddedToken("<new>", lstrip=True), "new"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> $B:1", [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.enable_truncation(7, direction="left")
    tokenizer.enable_padding(length=99)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("kind", "model_type", "config", "typed"),
    [
        ("wordpiece", "bert", {}, True),
        ("wordpiece", "bert", {"do_lower_case": True, "strip_accents": True}, True),
        ("wordpiece", "bert", {"tokenizer_class": "RobertaTokenizer"}, False),
        ("wordpiece", "bert", {"tokenizer_class": "XLMRobertaTokenizerFast"}, False),
        ("wordpiece", "bert", {"tokenizer_class": "PreTrainedTokenizerFast"}, True),
        ("wordpiece", "bert", {"tokenizer_class": "TokenizersBackend"}, False),
        ("wordpiece", "bert", {"model_input_names": ["input_ids", "attention_mask"]}, False),
        ("bpe", "roberta", {"add_prefix_space": True}, False),
        ("bpe", "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}, False),
        ("bpe", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}, False),
        ("bpe", "llama", {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": {}}, False),
        ("bpe", "gemma3_text", {}, False),
        ("unigram", "camembert", {}, False),
        ("unigram", "deberta-v2", {"split_by_punct": True}, True),
    ],
    ids=str,
)
def test_the_stored_tokenizer_overrules_its_class(tmp_path, out, kind, model_type, config, typed):
    checkpoint = train(tmp_path / "saved", kind, model_type, **config)
    stored = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    stored.no_padding()
    stored.enable_truncation(MAX_TOKENS, direction="left")
    results = []
    for inputs in INPUTS:
        rows = [stored.encode(*items) for items in inputs]
        types = {"token_type_ids": [row.type_ids for row in rows]} if typed else {}
        results.append({"input_ids": [row.ids for row in rows], **types})
    assert_gives(open_encoder(checkpoint, out), results)


@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": {"999": {"content": "NEW", "special": True}}},
        {"additional_special_tokens": ["<new>"], "split_special_tokens": True},
    ],
    ids=str,
)
def test_tokens_that_only_the_config_declares_count(tmp_path, out, config):
    checkpoint = train(tmp_path / "saved", "bpe", "llama", **config)
    encoder = open_encoder(checkpoint, out)
    if "additional_special_tokens" in config:  # Now special, and so split like any text.
        new = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).token_to_id("<new>")
        assert new not in encoder.encode([["<new>"]])[0].ids
    else:
        assert_gives(encoder, results_of(transformers.AutoTokenizer.from_pretrained(checkpoint)))


@pytest.mark.parametrize(
    "setting", [{"do_lower_case": False}, {"add_eos_token": True, "eos_token": "[MASK]"}], ids=str
)
def test_a_setting_that_contradicts_the_file_is_named(tmp_path, out, capsys, setting):
    checkpoint = make_bert(tmp_path / "saved", "score")
    amx.export_model(checkpoint, out, fuse=False)
    assert "Warning" not in capsys.readouterr().err
    edit_config(checkpoint, "tokenizer_config.json", **setting)
    amx.export_model(checkpoint, out, fuse=False)
    assert f"say {next(iter(setting))} =" in capsys.readouterr().err


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "Qwen2Tokenizer", "add_eos_token": True},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
    ],
    ids=str,
)
def test_a_vocabulary_and_merges_are_enough(tmp_path, out, config):
    checkpoint = make_checkpoint(tmp_path / "checkpoint")
    Tokenizer.from_file(str(checkpoint / "tokenizer.json")).model.save(str(checkpoint))
    (checkpoint / "tokenizer.json").unlink()
    edit_config(checkpoint, "tokenizer_config.json", **config)
    expected = results_of(transformers.AutoTokenizer.from_pretrained(checkpoint))
    assert_gives(open_encoder(checkpoint, tmp_path / "tokenizer"), expected)
    assert len(amx.Classifier(amx.export_model(checkpoint, out)).predict(TEXTS)) == len(TEXTS)


@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "sentence-transformers/all-mpnet-base-v2"]
)
def test_a_published_vocabulary_alone_gives_the_same_ids(tmp_path, out, name, in_transformers_4):
    for file in from_hub(name).iterdir():
        if file.name != "tokenizer.json":
            (tmp_path / file.name).symlink_to(file)
    assert_gives(
        open_encoder(tmp_path, out, PUBLISHED[name]), in_transformers_4[str(from_hub(name))]
    )


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_host_with_only_the_tokenizer_file_cuts_as_the_export_does(tmp_path, out, side):
    saved = tmp_path / "saved"
    model = save_embedder(saved, make_bert(tmp_path / "base"), transformer={"max_seq_length": 20})
    model.tokenizer.truncation_side = side
    amx.export_model(saved, out, fuse=False, truncation_side=side)
    inputs = padded([Tokenizer.from_file(str(out / "tokenizer.json")).encode(LONG[0]).ids])
    vectors = open_raw(out)(inputs | {"token_type_ids": 0 * inputs["input_ids"]})
    np.testing.assert_allclose(
        vectors, model.encode(LONG[:1], normalize_embeddings=True), atol=2e-5
    )


def test_a_prompt_to_continue_is_never_cut(causal, out):
    amx.export_model(causal, out, fuse=False)
    assert Tokenizer.from_file(str(out / "tokenizer.json")).truncation is None


def test_a_unigram_model_does_not_find_special_tokens_by_itself(tmp_path, out):
    encoder = open_encoder(train(tmp_path / "saved", "unigram", "xlm-roberta"), out, None, False)
    (row,) = encoder.encode([["a <s>b</s> c"]])
    assert row.spells_special
    assert [id for id in row.ids if id in (0, 2)] == [0]


def test_offsets_count_the_characters_of_the_callers_text(out):
    encoder = open_encoder(from_hub("dslim/bert-base-NER"), out, special_tokens=False)
    text = "😀 北京 Zürich"
    assert [text[a:b] for a, b in encoder.tokenizer.offsets(text)] == ["😀", "北", "京", "Zürich"]
