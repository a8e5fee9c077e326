"""A folder of an earlier release says where it departs from its checkpoint, and only there."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.running.sessions import warn_once
from onnxruntime_ep_amx.stored.folder import MANIFEST_KEY, read_config
from onnxruntime_ep_amx.stored.manifest import QWEN3_EMBEDDING_TEMPLATE
from tests.support.checkpoints import edit_config

STORED = Path(__file__).parents[1] / "models"


@pytest.fixture
def said(capsys):
    def on_opening(kind, folder, **options):
        warn_once.cache_clear()
        capsys.readouterr()
        kind(folder, **options)
        return capsys.readouterr().err

    return on_opening


@pytest.fixture
def edited(tmp_path):
    def copy(folder, **manifest):
        own = shutil.copytree(folder, tmp_path / "my folder")
        edit_config(own, **{MANIFEST_KEY: read_config(own)[MANIFEST_KEY] | manifest})
        return own

    return copy


@pytest.mark.parametrize("name", ["format_1/bf16", "weights_2/classifier"])
def test_a_cut_at_512_is_named_unless_the_checkpoint_declares_it(said, edited, name):
    folder = edited(STORED / name)
    assert "at 512 tokens, and the checkpoint takes 1,024" in said(amx.Classifier, folder)
    assert amx.Classifier(folder).max_tokens == 512
    assert not said(amx.Classifier, folder, max_tokens=1024)
    edit_config(folder, "tokenizer_config.json", model_max_length=512)
    assert not said(amx.Classifier, folder)


def test_a_length_that_the_user_chose_is_no_fault(said, edited):
    folder = edited(STORED / "weights_2/classifier", overrides={"max_tokens": 512})
    assert not said(amx.Classifier, folder)


def test_a_rebuilt_tokenizer_is_named_only_if_its_ids_differ(said, edited, tmp_path):
    folder = edited(STORED / "format_2/embedder", source=str(tmp_path))
    assert not said(amx.Embedder, folder)  # The checkpoint is gone.

    own = Tokenizer.from_file(str(folder / "tokenizer.json"))
    own.normalizer = normalizers.BertNormalizer(lowercase=False, strip_accents=True)
    own.save(str(tmp_path / "tokenizer.json"))
    assert not said(amx.Embedder, folder)  # As with sentence-transformers' do_lower_case.

    own.pre_tokenizer = pre_tokenizers.Sequence([own.pre_tokenizer, pre_tokenizers.Digits(True)])
    own.save(str(tmp_path / "tokenizer.json"))
    assert "its tokenizer gives other ids" in said(amx.Embedder, folder)


@pytest.mark.parametrize(
    ("source", "prompts", "is_borrowed"),
    [
        ("team/embedder", {}, True),
        ("team/embedder", {"query": "Instruct: Search\nQuery: "}, True),
        ("team/embedder", {"query": "Instruct: Search\nQuery:"}, False),
        ("team/Qwen3-Embedding-0.6B", {}, False),
        (None, {}, False),
    ],
    ids=range(5),
)
def test_qwens_wording_is_named_on_other_models(
    said, edited, exported, source, prompts, is_borrowed
):
    old = {"format_version": 2, "template": QWEN3_EMBEDDING_TEMPLATE}
    folder = edited(exported("embedder").folder, **old, source=source, prompts=prompts)
    assert ("Qwen3-Embedding's wording" in said(amx.Embedder, folder)) == is_borrowed


def test_the_command_mends_the_folder_and_optimize_does_not(said, edited, exported, tmp_path):
    checkpoint, unfused = exported("classifier", fuse=False)
    folder = edited(unfused, format_version=2, max_tokens=512, overrides={"at_most_tokens": 512})
    assert "512 tokens" in said(amx.Classifier, amx.optimize_model(folder, tmp_path / "fused"))

    command = shlex.split(re.search("`(.*)`", said(amx.Classifier, folder))[1])
    assert command == [
        *("ort-amx", "export", str(checkpoint), "-o", str(folder)),
        *("--task", "classify", "--no-fuse"),
    ]
    assert not said(amx.Classifier, amx.export_model(checkpoint, folder, fuse=False))


def test_a_new_folder_raises_no_alarm_whatever_was_chosen(said, exported, tmp_path):
    options = {"task": "embed", "template": QWEN3_EMBEDDING_TEMPLATE, "max_tokens": 512}
    folder = amx.export_model(exported("embedder").checkpoint, tmp_path / "out", **options)
    assert not said(amx.Embedder, folder)
