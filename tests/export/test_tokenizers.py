"""An export's ids are those of the tokenizer that transformers builds from the checkpoint."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.export.describing.describe import describe
from onnxruntime_ep_amx.export.describing.saved import Choices, Saved
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.text.encoding import Encoder
from tests.support.checkpoints import WORDS, edit_config, make_checkpoint

TEXTS = [
    "",
    "The movie was good.",
    "  Café  ÅNGSTRÖM e\u0301 ﬁne\t語語 😀\n\n1234567 it's ",
    "a <s> b</s> [SEP] <mask> [MASK]<|endoftext|> <new> NEW",
    "yes, the movie was bad; " * 9,
    "the review: " * 19 + "no",
]
LONG = ["The movie was bad, 12345! " * 51 + "The end.", "no " * 450]  # Both are clipped.
# transformers takes quadratic time over a long pair.
PAIRS = [*product(TEXTS, TEXTS[::2]), (LONG[0], "a"), ("a", LONG[1]), LONG, LONG[::-1]]
MAX_TOKENS = 34


def open_encoder(checkpoint, folder, side=None, special_tokens=True):
    config = json.loads((checkpoint / "config.json").read_text()) | {"id2label": None}
    sizes = {"causal": False, "token_limit": 512, "hidden": 8, "logits": 2}
    saved = Saved(sources=(Source("model", checkpoint),), config=config, **sizes)
    described = describe(
        saved, Choices(task="classify", max_tokens=MAX_TOKENS, truncation_side=side)
    )
    folder.mkdir(exist_ok=True)
    described.write_tokenizer(folder)
    return Encoder(folder / "tokenizer.json", described.description, special_tokens=special_tokens)


def assert_same_ids(checkpoint, out, side=None):
    ours = open_encoder(checkpoint, out, side)
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint)
    theirs.truncation_side = side or theirs.truncation_side
    for inputs in ([[text] for text in TEXTS + LONG], PAIRS):
        expected = theirs(
            *map(list, zip(*inputs, strict=True)), truncation=True, max_length=MAX_TOKENS
        )
        encoded = ours.encode(inputs)
        assert [row.ids for row in encoded] == expected["input_ids"]
        types = [row.type_ids or [0] * len(row.ids) for row in encoded]
        assert types == expected.get("token_type_ids", [[0] * len(row.ids) for row in encoded])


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


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "right"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "left"),
        ("sentence-transformers/all-mpnet-base-v2", "right"),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "right"),
        ("dslim/bert-base-NER", "right"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "right"),
        ("FacebookAI/roberta-base", "left"),
        ("FacebookAI/xlm-roberta-base", "left"),
        ("answerdotai/ModernBERT-base", "right"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "left"),
    ],
)
def test_a_published_tokenizer(name, side, out):
    assert_same_ids(from_hub(name), out, side)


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
    ("kind", "model_type", "config"),
    [
        ("wordpiece", "bert", {}),
        ("wordpiece", "bert", {"do_lower_case": False, "strip_accents": True}),
        ("wordpiece", "bert", {"tokenize_chinese_chars": False, "truncation_side": "right"}),
        ("wordpiece", "bert", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("wordpiece", "bert", {"model_input_names": ["input_ids", "attention_mask"]}),
        ("wordpiece", "bert", {"split_special_tokens": True}),
        ("wordpiece", "distilbert", {"tokenizer_class": "DistilBertTokenizerFast"}),
        ("wordpiece", "modernbert", {"tokenizer_class": "BertTokenizer"}),
        ("bpe", "roberta", {"add_prefix_space": True}),
        ("bpe", "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("bpe", "qwen3", {"additional_special_tokens": ["NEW"], "add_eos_token": True}),
        ("bpe", "llama", {}),
        ("bpe", "llama", {"tokenizer_class": "LlamaTokenizer"}),
        ("bpe", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("bpe", "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("bpe", "llama", {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": {}}),
        ("bpe", "mistral", {"tokenizer_class": "LlamaTokenizer"}),
        ("bpe", "gemma3_text", {}),
        ("unigram", "xlm-roberta", {"add_prefix_space": False}),
        ("unigram", "camembert", {}),
        ("unigram", "deberta-v2", {}),
        ("unigram", "deberta-v2", {"do_lower_case": True, "split_by_punct": True}),
    ],
    ids=str,
)
def test_a_class_overrules_the_stored_tokenizer(tmp_path, out, kind, model_type, config):
    assert_same_ids(train(tmp_path / "saved", kind, model_type, **config), out)


def test_a_vocabulary_and_merges_are_enough(tmp_path, out):
    checkpoint = make_checkpoint(tmp_path / "checkpoint")
    Tokenizer.from_file(str(checkpoint / "tokenizer.json")).model.save(str(checkpoint))
    (checkpoint / "tokenizer.json").unlink()
    edit_config(
        checkpoint, "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", add_eos_token=True
    )
    assert_same_ids(checkpoint, out)
    shutil.rmtree(out)
    assert len(amx.Classifier(amx.export_model(checkpoint, out)).predict(TEXTS)) == len(TEXTS)


def test_a_unigram_model_does_not_find_special_tokens_by_itself(tmp_path, out):
    encoder = open_encoder(train(tmp_path / "saved", "unigram", "xlm-roberta"), out, None, False)
    (row,) = encoder.encode([["a <s>b</s> c"]])
    assert row.spells_special
    assert [id for id in row.ids if id in (0, 2)] == [0, 2]


def test_offsets_count_the_characters_of_the_callers_text(out):
    encoder = open_encoder(from_hub("dslim/bert-base-NER"), out, special_tokens=False)
    text = "😀 北京 Zürich"
    assert [text[a:b] for a, b in encoder.tokenizer.offsets(text)] == ["😀", "北", "京", "Zürich"]
