"""Tasks, label tokens, and the checkpoints that need no flags."""

import json
import shutil

import onnx
import pytest
import transformers

from onnxruntime_ep_amx.export import export_model, sources
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import read_config, read_manifest
from onnxruntime_ep_amx.text.templates import QWEN3_RERANKER_TEMPLATE
from tests.support.checkpoints import edit_config, make_checkpoint, token_ids
from tests.support.reference import (
    FP32_TOLERANCE,
    load_reference,
    padded,
    random_rows,
    reference_embeddings,
    reference_logits,
    relative_error,
)
from tests.support.sessions import open_raw

ROWS = random_rows([1, 9, 20])
LABELS = {"good": " positive", "bad": " negative"}
LAST_TOKEN = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}


def add_module(checkpoint, name, **config):
    """As sentence-transformers saves it."""
    (checkpoint / name).mkdir()
    (checkpoint / name / "config.json").write_text(json.dumps(config))


def assert_gives_logits_of(folder, checkpoint, tokens):
    expected = reference_logits(load_reference(checkpoint), ROWS, token_ids(tokens))
    assert relative_error(open_raw(folder)(padded(ROWS)), expected) < FP32_TOLERANCE


@pytest.mark.parametrize("tied", [False, True])
def test_labels_keep_only_their_rows_of_the_head(tmp_path, out, tied):
    checkpoint = make_checkpoint(tmp_path / "causal", head="causal", tie_word_embeddings=tied)
    export_model(checkpoint, out, labels=LABELS, template="Review: {text}", fuse=False)
    assert_gives_logits_of(out, checkpoint, LABELS.values())
    graph = onnx.load(out / "model.onnx", load_external_data=False).graph
    assert {tensor.name: tensor.dims for tensor in graph.initializer}["head.weight"] == [72, 2]
    assert read_config(out)["id2label"] == {"0": "good", "1": "bad"}
    assert (read_manifest(out).labels, read_manifest(out).template) == (LABELS, "Review: {text}")


@pytest.mark.parametrize("head", ["none", "causal", "score"])
def test_an_embedder_gives_its_last_token_at_unit_length(tmp_path, out, head):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", head=head)
    export_model(checkpoint, out, task="embed", fuse=False)
    expected = reference_embeddings(load_reference(checkpoint), ROWS)
    assert relative_error(open_raw(out)(padded(ROWS, "left")), expected) < FP32_TOLERANCE
    outputs = onnx.load(out / "model.onnx", load_external_data=False).graph.output
    assert [output.name for output in outputs] == ["sentence_embedding"]


@pytest.mark.parametrize("pooling", [LAST_TOKEN, {"pooling_mode": "lasttoken"}])
def test_qwen3_embedding_is_known_by_its_pooling(tmp_path, out, pooling):
    # It calls itself a causal model, but holds a bare decoder's tensors.
    checkpoint = make_checkpoint(tmp_path / "copy", head="none", tie_word_embeddings=True)
    expected = reference_embeddings(load_reference(checkpoint), ROWS)
    edit_config(checkpoint, architectures=["Qwen3ForCausalLM"])
    add_module(checkpoint, "1_Pooling", **pooling)
    export_model(checkpoint, out, fuse=False)
    assert read_manifest(out).task == "embed"
    assert relative_error(open_raw(out)(padded(ROWS)), expected) < FP32_TOLERANCE


def test_qwen3_reranker_is_known_by_its_score_module(causal, out):
    no, yes = token_ids(["no", "yes"])
    add_module(causal, "1_LogitScore", true_token_id=yes, false_token_id=no)
    manifest = read_manifest(export_model(causal, out, fuse=False))
    assert (manifest.task, manifest.template) == ("rerank", QWEN3_RERANKER_TEMPLATE)
    assert_gives_logits_of(out, causal, ["no", "yes"])


def test_a_reranker_with_other_answers_needs_its_own_template(causal, out):
    bad, good = token_ids(["bad", "good"])
    add_module(causal, "1_LogitScore", true_token_id=good, false_token_id=bad)
    with pytest.raises(AmxError, match="needs a template"):
        export_model(causal, out, fuse=False)
    export_model(causal, out, template="{query} {document}", fuse=False)
    assert_gives_logits_of(out, causal, ["bad", "good"])


@pytest.mark.parametrize(
    ("name", "options", "task", "template"),
    [
        ("Qwen3-Reranker-0.6B", {"head": "causal"}, "rerank", QWEN3_RERANKER_TEMPLATE),
        ("qwen3-reranker-seq-cls", {"num_labels": 1}, "rerank", QWEN3_RERANKER_TEMPLATE),
        (
            "Qwen3-Embedding-0.6B",
            {"head": "causal"},
            "embed",
            "Instruct: {instruction}\nQuery:{text}",
        ),
        (
            "Qwen3-Embedding-tuned/checkpoint-500",
            {"head": "none"},
            "embed",
            "Instruct: {instruction}\nQuery:{text}",
        ),
        ("Qwen3-Embedding-sentiment", {}, "classify", None),
        ("Qwen3-Reranker-sentiment", {}, "classify", None),
    ],
    ids=range(6),
)
def test_a_bare_copy_is_known_by_its_name(tmp_path, out, name, options, task, template):
    export_model(make_checkpoint(tmp_path / name, **options), out, fuse=False)
    assert (read_manifest(out).task, read_manifest(out).template) == (task, template)


@pytest.mark.parametrize(
    ("name", "template", "task"),
    [
        ("Qwen3-Embedding", None, "classify"),
        ("Qwen3-Reranker", "{text}", "classify"),
        ("Qwen3-Reranker", None, "rerank"),
    ],
    ids=range(3),
)
def test_labels_on_a_known_checkpoint(causal, out, name, template, task):
    known, labels = causal.rename(causal.with_name(name)), {"off": "no", "on": "yes"}
    export_model(known, out, labels=labels, template=template, fuse=False)
    assert read_manifest(out).task == task


def test_a_hub_name_brings_only_what_is_needed(causal, tmp_path, out, monkeypatch):
    add_module(causal, "1_Pooling", **LAST_TOKEN)
    for unwanted in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (causal / unwanted).touch()
    snapshot, revisions = tmp_path / "snapshots" / "abc123", []

    def download(name, revision, allow_patterns):
        revisions.append(revision)
        for file in (file for pattern in allow_patterns for file in causal.glob(pattern)):
            (snapshot / file.relative_to(causal)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, snapshot / file.relative_to(causal))
        return str(snapshot)

    monkeypatch.setattr(sources.huggingface_hub, "snapshot_download", download)
    manifest = read_manifest(export_model("team/model", out, revision="v2", fuse=False))
    assert (manifest.task, manifest.source, manifest.revision) == ("embed", "team/model", "abc123")
    assert revisions == ["v2", "abc123"]  # The weights are those of the config that was read.
    assert {file.suffix for file in snapshot.iterdir()} == {"", ".json", ".safetensors"}
    assert not (snapshot / "consolidated.safetensors").exists()


@pytest.mark.parametrize(
    ("fixture", "options", "cause"),
    [
        ("causal", {"task": "classify"}, "no classification head"),
        ("causal", {"template": "{text}"}, "no classification head"),
        (
            "causal",
            {"labels": {"a": "yes", "b": " unheard"}, "problem_type": "regression"},
            "one token",
        ),
        ("causal", {"labels": {"a": "yes", "b": ""}}, "a token of its own"),
        ("causal", {"labels": {"a": "yes", "b": "yes"}}, "a token of its own"),
        ("causal", {"labels": {"a": "yes"}}, "two labels or more"),
        ("causal", {"labels": ["yes", "no"]}, "map each label"),
        ("causal", {"labels": LABELS, "template": "no place"}, "{text}"),
        ("causal", {"labels": LABELS, "task": "embed"}, "no labels"),
        ("causal", {"labels": LABELS, "task": "rerank"}, "needs a template"),
        ("classifier", {"labels": LABELS}, "head of its own"),
        ("classifier", {"task": "rerank"}, "not 3"),
        ("classifier", {"task": "generate"}, "generate"),
        ("classifier", {"weights": "int2"}, "int2"),
        ("classifier", {"weights": "int8", "fuse": False}, "fused"),
        ("classifier", {"max_tokens": 0}, "max_tokens"),
        ("classifier", {"base": "other"}, "Only an adapter"),
        ("classifier", {"revision": "main"}, "is a folder"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(request, out, fixture, options, cause):
    with pytest.raises(AmxError, match=cause):
        export_model(request.getfixturevalue(fixture), out, **options)
    assert not out.exists()


def test_max_tokens_stops_at_the_models_limit(classifier, out, capsys):
    export_model(classifier, out, max_tokens=5000, fuse=False)
    assert read_manifest(out).max_tokens == 1024
    assert "1024 tokens" in capsys.readouterr().err


def test_without_a_tokenizer_the_export_takes_ids(classifier, out, capsys):
    (classifier / "tokenizer.json").unlink()
    assert open_raw(export_model(classifier, out, fuse=False))(padded(ROWS)).shape == (3, 3)
    assert "no tokenizer.json" in capsys.readouterr().err
    with pytest.raises(AmxError, match="need the tokenizer"):
        export_model(classifier, out, template="{text}")


def test_transformers_loads_the_tokenizer_and_config(classifier, out):
    edit_config(classifier, "tokenizer_config.json", extra_special_tokens=["<|im_start|>"])
    export_model(classifier, out, fuse=False)
    original, exported = map(transformers.AutoTokenizer.from_pretrained, (classifier, out))
    assert exported("the movie was good") == original("the movie was good")
    assert set(exported.all_special_tokens) == set(original.all_special_tokens)
    assert transformers.AutoConfig.from_pretrained(out).label2id["positive"] == 2
    # What transformers 4 cannot read.
    stored = (out / "tokenizer_config.json").read_text()
    assert "TokenizersBackend" not in stored and "extra_special_tokens" not in stored
