"""Checkpoints as their authors' tools save them, and what they declare by it."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.export import sources
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import read_config, read_manifest
from tests.support.checkpoints import edit_config, edit_tensors, make_checkpoint
from tests.support.declaring import TEXTS, make_bert, make_decoder, save_embedder
from tests.support.reference import (
    FP32_TOLERANCE,
    load_reference,
    open_rows,
    random_rows,
    reference_means,
    reference_outputs,
    relative_error,
)

ROWS = random_rows([3, 17, 40])


def assert_close(actual, expected):
    assert relative_error(np.asarray(actual), np.asarray(expected)) <= FP32_TOLERANCE


@pytest.mark.parametrize(("declared", "length"), [(8192, 8192), (700, 700), (..., 8192)])
def test_a_classifier_reads_as_far_as_it_declares(tmp_path, out, declared, length):
    checkpoint = make_decoder(tmp_path / "saved", "score", max_position_embeddings=8192)
    edit_config(checkpoint, "tokenizer_config.json", model_max_length=declared)
    classifier = amx.Classifier(amx.export_model(checkpoint, out, fuse=False))
    assert classifier.max_tokens == length

    text = " good" * 600 + " bad" * 200
    pipeline = transformers.pipeline("text-classification", str(checkpoint), top_k=None)
    expected = {each["label"]: each["score"] for each in pipeline([text], truncation=True)[0]}
    assert classifier.predict([text])[0].scores == pytest.approx(expected, abs=FP32_TOLERANCE)


def test_a_length_past_what_one_run_takes_stops_there(classifier, out):
    edit_config(classifier, max_position_embeddings=2**20)
    model = amx.Classifier(amx.export_model(classifier, out))
    assert model.max_tokens == 131_072 and len(model.predict(["good"])) == 1


def test_what_fsdp_saved(classifier, out):
    expected = reference_outputs(load_reference(classifier), ROWS)

    def wrap(tensors):
        for name in list(tensors):
            tensors[name.replace(".mlp.", "._fsdp_wrapped_module.mlp.")] = tensors.pop(name)

    edit_tensors(classifier, wrap)
    edit_config(classifier, architectures=["FSDPQwen3ForSequenceClassification"])
    assert_close(open_rows(amx.export_model(classifier, out, fuse=False))(ROWS), expected)


@pytest.mark.parametrize(
    ("family", "head", "name"),
    [
        ("qwen3", "causal", "lm_head"),
        ("bert", "masked", "cls.predictions.decoder"),
        ("roberta", "masked", "lm_head.decoder"),
        ("distilbert", "masked", "vocab_projector"),
        ("modernbert", "masked", "decoder"),
    ],
)
def test_a_tied_table_that_is_saved_only_as_the_head(tmp_path, out, family, head, name):
    checkpoint = make_checkpoint(tmp_path / "saved", family, head, tie_word_embeddings=True)
    task = "generate" if head == "causal" else "embed"
    expected = amx.export_model(checkpoint, tmp_path / "plain", task=task, fuse=False)

    def rename(tensors):
        endings = ("embed_tokens.weight", "word_embeddings.weight", "tok_embeddings.weight")
        (words,) = (each for each in tensors if each.endswith(endings))
        tensors[f"{name}.weight"] = tensors.pop(words)

    edit_tensors(checkpoint, rename)
    amx.export_model(checkpoint, out, task=task, fuse=False)
    assert read_manifest(out).checksums == read_manifest(expected).checksums

    edit_config(checkpoint, tie_word_embeddings=False)
    with pytest.raises(AmxError, match="is missing"):
        amx.export_model(checkpoint, out, task=task, fuse=False)


@pytest.mark.parametrize(("scaling", "length"), [(None, 8192), (2, 2048)])
def test_nomic_berts_older_keys(tmp_path, out, scaling, length):
    settings = {"layer_norm_eps": 0.01, "rope_parameters": {"rope_theta": 50.0}}
    checkpoint = make_checkpoint(tmp_path / "saved", "nomic_bert", "none", **settings)
    expected, sizes = reference_means(load_reference(checkpoint), ROWS), read_config(checkpoint)
    older = {
        "architectures": ["NomicBertModel"],
        "model_type": "nomic_bert",
        "auto_map": {"AutoModel": "modeling_hf_nomic_bert.NomicBertModel"},
        "n_embd": sizes["hidden_size"],
        "n_head": sizes["num_attention_heads"],
        "n_inner": sizes["intermediate_size"],
        "n_layer": sizes["num_hidden_layers"],
        "n_positions": 8192,
        "max_trained_positions": 2048,
        "vocab_size": sizes["vocab_size"],
        "type_vocab_size": 2,
        "activation_function": "swiglu",
        "layer_norm_epsilon": 0.01,
        "rotary_emb_base": 50,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_scale_base": None,
        "rotary_scaling_factor": scaling,
        **dict.fromkeys(("prenorm", "causal", "qkv_proj_bias", "mlp_fc1_bias"), False),
    }
    (checkpoint / "config.json").write_text(json.dumps(older))
    amx.export_model(checkpoint, out, task="embed", fuse=False)
    assert_close(open_rows(out)(ROWS), expected)
    assert read_manifest(out).max_tokens == length


@pytest.mark.parametrize(
    ("prompts", "prompt"),
    [
        ({}, "Find"),
        ({"query": "query: "}, "Find"),
        ({"query": "Instruct: Search the web\nQuery:"}, "Instruct: Find\nQuery:"),
        ({"web": "Instruct: Search the web\nQuery: "}, "Instruct: Find\nQuery: "),
        ({"query": "<instruct>Search the web.\n<query>"}, "<instruct>Find\n<query>"),
    ],
    ids=range(5),
)
def test_an_instruction_takes_the_checkpoints_own_wording(tmp_path, out, prompts, prompt):
    base = make_decoder(tmp_path / "base", family="mistral", closing_token=True)
    model = save_embedder(tmp_path / "saved", base, "lasttoken", prompts=prompts)
    embedder = amx.Embedder(amx.export_model(tmp_path / "saved", out, fuse=False))
    for instruction, its_prompt in (("Find", prompt), (None, "")):
        expected = model.encode(TEXTS, prompt=its_prompt, normalize_embeddings=True)
        assert_close(embedder.encode(TEXTS, instruction=instruction), expected)


def test_one_logit_makes_a_reranker_that_still_classifies(tmp_path, out):
    checkpoint = make_bert(tmp_path / "saved", "score", num_labels=1)
    assert read_manifest(amx.export_model(checkpoint, out, fuse=False)).task == "rerank"
    model = load_reference(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)

    @torch.no_grad()
    def score(*texts):
        return model(**tokenizer(*texts, return_tensors="pt")).logits.sigmoid().item()

    assert_close(amx.Reranker(out).score("good", ["bad"]), [score("good", "bad")])
    assert_close(amx.Classifier(out).predict(["good"])[0].score, score("good"))


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"problem_type": "regression"}, {}),
        ({}, {"label_names": ["toxic"]}),
        ({}, {"template": "Review: {text}"}),
    ],
    ids=str,
)
def test_one_logit_that_means_something_else_makes_a_classifier(tmp_path, out, config, options):
    checkpoint = make_checkpoint(tmp_path / "saved", num_labels=1, **config)
    assert (
        read_manifest(amx.export_model(checkpoint, out, fuse=False, **options)).task == "classify"
    )


def test_a_repository_of_graphs_names_the_command_that_takes_it(tmp_path, out, monkeypatch):
    """The graph is an unfused export, laid out as on the hub."""
    checkpoint = make_bert(tmp_path / "saved", "score")
    repository = amx.export_model(checkpoint, tmp_path / "repository", fuse=False)
    shutil.copy(checkpoint / "config.json", repository)
    (repository / "onnx").mkdir()
    for file in list(repository.glob("model.onnx*")):
        file.rename(repository / "onnx" / file.name)
    snapshot = tmp_path / "snapshots" / "abc123"

    def download(name, revision, allow_patterns):
        for file in (file for pattern in allow_patterns for file in repository.glob(pattern)):
            (snapshot / file.relative_to(repository)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, snapshot / file.relative_to(repository))
        return str(snapshot)

    files = [str(file.relative_to(repository)) for file in repository.rglob("*.*")]
    monkeypatch.setattr(sources.huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(sources.huggingface_hub, "list_repo_files", lambda *_, **__: files)
    for name in ("team/graphs", repository):
        with pytest.raises(AmxError, match=f"ort-amx optimize {name} -o"):
            amx.export_model(name, out)

    amx.optimize_model("team/graphs", out)
    (ours,) = amx.Classifier(out).predict(["good"])
    (theirs,) = transformers.pipeline("text-classification", str(checkpoint))("good")
    assert (ours.label, ours.score) == (theirs["label"], pytest.approx(theirs["score"], abs=0.02))
    assert json.loads((out / "tokenizer.json").read_text())["truncation"]["max_length"] == 1024
