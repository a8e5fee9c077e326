"""What sentence-transformers saves gives the results of sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import sentence_transformers as st
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from tests.support.checkpoints import edit_config
from tests.support.declaring import (
    CHAT_TEMPLATE,
    CONVERSATION,
    HIDDEN,
    PAIR_TEMPLATE,
    TEXTS,
    make_bert,
    make_decoder,
    save_cross_encoder,
    save_embedder,
)
from tests.support.reference import FP32_TOLERANCE, relative_error

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTS = {"prompts": {"query": "Query: ", "other": "Review "}, "default_prompt_name": "other"}
SETTINGS = "sentence_bert_config.json"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return {
        "bert": make_bert(folder / "bert"),
        "decoder": make_decoder(folder / "decoder", closing_token=True),
        "chat": make_decoder(folder / "chat", chat_template=CHAT_TEMPLATE, closing_token=True),
    }


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def embedder(saved, out):
    return lambda **options: amx.Embedder(amx.export_model(saved, out, fuse=False, **options))


def assert_same_vectors(ours, theirs, texts=TEXTS, instruction=None, **options):
    expected = theirs.encode(texts, prompt=instruction, **options)
    actual = ours.encode(texts, instruction, normalize=False, **options)
    assert relative_error(actual, expected) < FP32_TOLERANCE


def assert_same_scores(ours, theirs, instruction=None):
    for query in (TEXTS[0], TEXTS[-1] + " yes"):
        pairs = [(query, text) for text in TEXTS]
        expected = theirs.predict(pairs, prompt=instruction)
        assert_allclose(ours.score(query, TEXTS, instruction), expected, atol=FP32_TOLERANCE)
        logits = theirs.predict(pairs, prompt=instruction, activation_fn=torch.nn.Identity())
        assert_allclose(
            ours.score(query, TEXTS, instruction, raw=True), logits, atol=FP32_TOLERANCE
        )


@pytest.mark.parametrize("base", ["bert", "decoder"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_every_kind_of_prompt(bases, saved, embedder, base, include_prompt):
    theirs = save_embedder(saved, bases[base], MODES, include_prompt=include_prompt, **PROMPTS)
    ours = embedder()
    for options in ({}, {"prompt_name": "query"}, {"prompt_name": "document"}):
        assert_same_vectors(ours, theirs, **options)
    assert_same_vectors(ours, theirs, instruction="good movie: ")
    assert_allclose(ours.encode(TEXTS), theirs.encode(TEXTS, normalize_embeddings=True), atol=1e-6)
    with pytest.raises(AmxError, match="no prompt named 'passage', only query, document, other"):
        ours.encode(TEXTS, prompt_name="passage")


def chain():
    activations = [torch.nn.GELU(), torch.nn.SiLU(), torch.nn.ReLU(), torch.nn.Sigmoid(), None]
    return [
        Dense(HIDDEN, 33),
        LayerNorm(33),
        Dropout(),
        Normalize(),
        *(Dense(33, 33, activation_function=each, use_residual=True) for each in activations),
        Dense(33, 19, bias=False, use_residual=True),
    ]


@pytest.mark.parametrize("last", [[], [Normalize()]], ids=["unnormalized", "normalized"])
def test_the_modules_apply_wherever_they_lie(bases, saved, embedder, last, capsys):
    theirs = save_embedder(saved, bases["bert"], steps=chain() + last, truncate_dim=11)
    (saved / "2_Dense").rename(saved / "2_Dense_33")
    listed = (saved / "modules.json").read_text()
    (saved / "modules.json").write_text(listed.replace('"2_Dense"', '"2_Dense_33"'))
    ours = embedder()
    assert "mean pooling, then Dense, then LayerNorm" in capsys.readouterr().err
    assert_same_vectors(ours, theirs)
    assert ours.encode(TEXTS).shape == (4, 11)
    assert ours.encode(TEXTS, dimensions=19).shape == (4, 19)


@pytest.mark.parametrize("base", ["bert", "decoder"])
def test_fused_the_chain_holds_and_no_batch_changes_a_bit(bases, saved, out, base):
    steps = [Dense(len(MODES) * HIDDEN, 33), LayerNorm(33)]
    theirs = save_embedder(saved, bases[base], MODES, steps, include_prompt=False, **PROMPTS)
    ours = amx.Embedder(amx.export_model(saved, out))
    vectors, expected = ours.encode(TEXTS, normalize=False), theirs.encode(TEXTS)
    in_bf16 = theirs.to(torch.bfloat16).encode(TEXTS)
    assert relative_error(vectors, expected) < relative_error(in_bf16, expected)
    assert_array_equal(vectors, np.concatenate([ours.encode(t, normalize=False) for t in TEXTS]))


def test_a_folder_as_versions_2_to_5_wrote_it(bases, saved, embedder):
    save_embedder(saved, bases["decoder"], steps=[Dense(2 * HIDDEN, 9)])
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    files = {
        SETTINGS: {"max_seq_length": 64, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": HIDDEN} | flags,
        "config_sentence_transformers.json": {"__version__": {"sentence_transformers": "2.2.2"}},
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(
                [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Dense", "Dense")]
            )
        ],
    }
    for name, content in files.items():
        (saved / name).write_text(json.dumps(content))
    ours = embedder()
    assert ours.max_tokens == 64
    assert_same_vectors(ours, st.SentenceTransformer(str(saved)))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"chat_template": {"add_generation_prompt": True}},
        {"chat_template": {"restore_suffix": False}},
        {"text": {"max_length": 30}},
    ],
    ids=["plain", "generation prompt", "no suffix", "max_length"],
)
def test_an_embedder_over_a_chat_model(bases, saved, embedder, arguments, side):
    transformer = {
        "max_seq_length": 64,
        "processing_kwargs": arguments,
        "processor_kwargs": {"truncation_side": side},
    }
    theirs = save_embedder(saved, bases["chat"], "lasttoken", transformer=transformer, **PROMPTS)
    ours = embedder()
    assert_same_vectors(ours, theirs)
    assert_same_vectors(ours, theirs, instruction="Find reviews")
    assert_same_vectors(ours, theirs, [CONVERSATION, CONVERSATION * 9])


def test_messages_whose_content_is_a_list_of_parts(saved, tmp_path, embedder):
    template = "{% for m in messages %}{{ m.role }}{{ m.content[0].text }}<|im_end|>{% endfor %}"
    base = make_decoder(tmp_path / "base", chat_template=template)
    theirs = save_embedder(saved, base, transformer={"max_seq_length": 40}, **PROMPTS)
    assert_same_vectors(embedder(), theirs)


@pytest.mark.parametrize(
    "base, pooling, prompts",
    [
        ("bert", "mean", PROMPTS),
        ("bert", "mean", {"prompts": {"query": "yes: ", "document": "no: "}}),
        ("decoder", "lasttoken", {"prompts": {"query": "Instruct: Review it\nQuery:"}}),
    ],
)
def test_queries_and_documents_get_their_prompts(bases, saved, embedder, base, pooling, prompts):
    theirs, ours = save_embedder(saved, bases[base], pooling, **prompts), embedder()
    for method in ("encode_query", "encode_document"):
        actual = getattr(ours, method)(TEXTS, normalize=False)
        assert relative_error(actual, getattr(theirs, method)(TEXTS)) < FP32_TOLERANCE
        assert_array_equal(getattr(ours, method)(TEXTS, "good", 7), ours.encode(TEXTS, "good", 7))
    assert not np.allclose(ours.encode_query(TEXTS), ours.encode_document(TEXTS), atol=1e-3)


def test_a_template_replaces_the_checkpoints_layout(bases, saved, embedder, capsys):
    save_embedder(saved, bases["chat"], **PROMPTS)
    ours = embedder(template="Review: {text}")
    assert "in place of the checkpoint's own prompts" in capsys.readouterr().err
    bare = save_embedder(saved.with_name("bare"), bases["decoder"])
    assert_allclose(ours.encode("bad", normalize=False)[0], bare.encode("Review: bad"), atol=1e-5)
    assert_array_equal(ours.encode_query("bad"), ours.encode("bad"))
    with pytest.raises(AmxError, match="replaces its prompts"):
        ours.encode("bad", prompt_name="query")


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("activation", [None, torch.nn.Identity(), torch.nn.Tanh()], ids=str)
def test_a_bert_cross_encoder_gets_its_token_types(saved, tmp_path, out, activation, side):
    base = make_bert(tmp_path / "base", "score", num_labels=1)
    options = {"max_length": 32, "processor_kwargs": {"truncation_side": side}}
    theirs = save_cross_encoder(saved, base, activation_fn=activation, **options)
    assert_same_scores(amx.Reranker(amx.export_model(saved, out, fuse=False)), theirs)


@pytest.mark.parametrize(
    "declared",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
    ],
    ids=["version 3", "version 5"],
)
def test_an_older_cross_encoder(saved, out, declared, capsys):
    edit_config(make_bert(saved, "score", num_labels=1), **declared)
    ours = amx.Reranker(amx.export_model(saved, out, fuse=False))
    assert "Task:   rerank" in (said := capsys.readouterr().err) and "Warning" not in said
    assert_same_scores(ours, st.CrossEncoder(str(saved)))


@pytest.mark.parametrize("head", ["score", "causal"])
def test_a_cross_encoder_with_its_own_template(saved, tmp_path, out, head, capsys):
    base = make_decoder(tmp_path / "base", head, PAIR_TEMPLATE, num_labels=1, pad_token_id=0)
    theirs = save_cross_encoder(saved, base, max_length=64, **PROMPTS)
    capsys.readouterr()
    ours = amx.Reranker(amx.export_model(saved, out, fuse=False))
    assert not {"Guess:", "Warning:"} & set(capsys.readouterr().err.split())
    assert_same_scores(ours, theirs)
    assert_same_scores(ours, theirs, "Find reviews")


def test_a_cross_encoder_that_scores_one_token(saved, tmp_path, out):
    save_cross_encoder(saved, make_decoder(tmp_path / "base", "causal", PAIR_TEMPLATE))
    edit_config(saved, "1_LogitScore/config.json", false_token_id=None)
    ours = amx.Reranker(amx.export_model(saved, out, fuse=False))
    assert_same_scores(ours, st.CrossEncoder(str(saved)))


def test_a_cross_encoder_that_is_built_like_an_embedder(bases, saved, out):
    head = Dense(HIDDEN, 1, activation_function=None, module_output_name="scores")
    modules = [Transformer(str(bases["bert"])), Pooling(HIDDEN, "cls"), head]
    theirs = save_cross_encoder(saved, modules=modules)
    assert_same_scores(amx.Reranker(amx.export_model(saved, out, fuse=False)), theirs)


def test_a_cross_encoder_of_three_labels_is_a_classifier(saved, tmp_path, out):
    theirs = save_cross_encoder(saved, make_bert(tmp_path / "base", "score"))
    pairs = [(text, "good") for text in TEXTS]
    found = amx.Classifier(amx.export_model(saved, out, fuse=False)).predict(pairs)
    assert_allclose([[*each.logits.values()] for each in found], theirs.predict(pairs), atol=1e-5)
    expected = theirs.predict(pairs, apply_softmax=True)
    assert_allclose([[*each.scores.values()] for each in found], expected, atol=1e-5)


@pytest.fixture(scope="module")
def plain_embedder(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    save_embedder(folder, bases["bert"], steps=[Dense(HIDDEN, 5)])
    return folder


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode = 'median'"),
        ("2_Dense/config.json", {"activation_function": "mine.Swish"}, "activation_function"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"module_output_name": "aside"}, "module_output_name"),
        ("2_Dense/config.json", {"out_features": 6}, "where the model needs"),
        (SETTINGS, {"query_length": 32}, "query_length"),
        (SETTINGS, {"added_in_version_7": 1}, "added_in_version_7"),
        (SETTINGS, {"transformer_task": "fill-mask"}, "transformer_task"),
        (SETTINGS, {"config_kwargs": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        (SETTINGS, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        (SETTINGS, {"processing_kwargs": {"text": {"truncation": "only_first"}}}, "truncation"),
        (SETTINGS, {"modality_config": {"text": {"method_output_name": "pooler"}}}, "pooler"),
        ("config_sentence_transformers.json", {"model_type": "NewEncoder"}, "NewEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "none"}, "default_prompt"),
        ("modules.json", ("dense.Dense", "lstm.LSTM"), "module LSTM"),
        ("modules.json", ("sentence_transformers.base.modules.dense", "mine"), "mine.Dense"),
        ("modules.json", ('"2_Dense"', '"../2_Dense"'), "outside its folder"),
        ("modules.json", None, "2_Dense, but no modules.json"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(
    plain_embedder, saved, embedder, file, changes, cause
):
    path = shutil.copytree(plain_embedder, saved) / file
    if changes is None:
        path.unlink()
    elif isinstance(changes, dict):
        edit_config(saved, file, **changes)
    else:
        path.write_text(path.read_text().replace(*changes))
    with pytest.raises(AmxError, match=cause):
        embedder()
