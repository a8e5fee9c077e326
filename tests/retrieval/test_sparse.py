"""Sparse embeddings, against sentence-transformers."""

import json
import shutil

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import sentence_transformers as st
import torch
from sentence_transformers.base.modules import Normalize, Router, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from sentence_transformers.sparse_encoder.modules import SparseAutoEncoder

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.onnx_files import load_model
from tests.graph_passes.test_look_alikes import Editor
from tests.support.checkpoints import edit_config
from tests.support.declaring import HIDDEN
from tests.support.families import FAMILIES
from tests.support.graphs import fuse_unpacked, interpret
from tests.support.reference import FP32_TOLERANCE, relative_error
from tests.support.retrievers import PIECES, TEXTS, make_encoder, save_routed, saved, splade_modules
from tests.tasks.hub import serving

PROMPTS = {"prompts": {"query": "query ", "other": "review "}, "default_prompt_name": "other"}


def assert_agrees(model, checkpoint, tolerance=2e-5, **options):
    theirs, ours = st.SparseEncoder(str(checkpoint)), amx.SparseEmbedder(model)
    for method in ("encode", "encode_query", "encode_document"):
        expected = getattr(theirs, method)(TEXTS, **options).to_dense().numpy()
        found = np.zeros_like(expected)
        for row, vector in zip(found, getattr(ours, method)(TEXTS, **options), strict=True):
            assert vector.values.all() and (np.diff(vector.indices) > 0).all()
            row[vector.indices] = vector.values
        assert expected.any()
        np.testing.assert_allclose(found, expected, atol=tolerance * expected.max())


HEADS = {
    **{name: FAMILIES[name] for name in ("roberta", "distilbert", "mpnet", "modernbert")},
    **{name: FAMILIES[name] for name in ("deberta-v3", "nomic_bert", "gte", "jina_v3")},
    **{name: FAMILIES[name] for name in ("eurobert", "electra")},
    "untied": ("bert", {"tie_word_embeddings": False, "hidden_act": "relu"}),
    "no bias": ("modernbert", FAMILIES["modernbert"].config | {"decoder_bias": False}),
    "deberta's newer head": ("deberta-v2", {"legacy": False}),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_masked_language_model_is_pooled_as_splade(name, tmp_path, in_fp32):
    family, config = HEADS[name]
    checkpoint = make_encoder(tmp_path / "model", family, "masked", **config)
    assert_agrees(in_fp32(checkpoint, task="embed_sparse"), checkpoint)


def version_5(folder, masked):
    saved(st.SparseEncoder, folder, splade_modules(masked), **PROMPTS)
    first, pooling = json.loads((folder / "modules.json").read_text())
    first["type"] = "sentence_transformers.sparse_encoder.models.MLMTransformer"
    (folder / "modules.json").write_text(json.dumps([first, pooling]))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 25}')
    return folder


def routed_from_the_top(folder, masked):
    """As OpenSearch publishes them: the model lies at the top, beside an idf.json."""
    save_routed(folder, masked)
    shutil.copytree(folder / "document_0_Transformer", folder, dirs_exist_ok=True)
    shutil.rmtree(folder / "document_0_Transformer")
    router = folder / "router_config.json"
    router.write_text(router.read_text().replace("document_0_Transformer", ""))
    (folder / "idf.json").write_text(json.dumps({it: len(it) / 3 for it in PIECES[5:]}))
    edit_config(folder, "query_0_SparseStaticEmbedding/config.json", path=f"{folder}/idf.json")
    return folder


def autoencoder(folder, masked, normalize):
    torch.manual_seed(0)
    last = SparseAutoEncoder(HIDDEN, 150, k=20, k_aux=20, normalize=normalize)
    last.pre_bias.data, last.latent_bias.data = torch.randn(HIDDEN) / 9, torch.randn(150) / 9
    modules = [Transformer(str(masked)), Pooling(HIDDEN, include_prompt=False), Normalize(), last]
    return saved(st.SparseEncoder, folder, modules, **PROMPTS)


def shared_route(folder, masked):
    modules = splade_modules(masked)
    return saved(st.SparseEncoder, folder, [Router.for_query_document(modules, modules)])


LAYOUTS = {
    "lengths and a limit": lambda folder, masked: saved(
        st.SparseEncoder,
        folder,
        splade_modules(masked, query_length=7, document_length=80),
        max_active_dims=30,
    ),
    "version 5": version_5,
    "queries by default": lambda *both: save_routed(*both, default_route="query"),
    "routed from the top": routed_from_the_top,
    "one route for both": shared_route,
    "autoencoder": lambda *both: autoencoder(*both, normalize=False),
    "standardizing autoencoder": lambda *both: autoencoder(*both, normalize=True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_librarys_vectors(layout, masked, tmp_path, in_fp32):
    checkpoint = LAYOUTS[layout](tmp_path / "model", masked)
    folder = in_fp32(checkpoint)
    assert_agrees(folder, checkpoint)
    if "autoencoder" in layout:
        assert_agrees(folder, checkpoint, max_active_dims=35)


@pytest.mark.parametrize("pooling", [("max", "log1p_relu"), ("sum", "relu")])
def test_a_fused_model(pooling, masked, tmp_path):
    checkpoint = saved(st.SparseEncoder, tmp_path / "model", splade_modules(masked, *pooling))
    folder = amx.export_model(checkpoint, tmp_path / "fused")
    assert_agrees(folder, checkpoint, tolerance=0.02)
    assert load_model(folder / "model.onnx").graph[-1].op_type == "SparseHead"
    batch, alone = amx.SparseEmbedder(folder).encode(TEXTS), amx.SparseEmbedder(folder, threads=1)
    np.testing.assert_equal([alone.encode(text)[0] for text in TEXTS], batch)


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda e: None, True),
        (lambda e: e.wrap("Log", 0, lambda x: e.Add(x, 2.0)), False),
        (lambda e: e.wrap("Relu", 0, e.Neg), False),
        (lambda e: e.wrap("Mul", 1, lambda mask: e.Mul(mask, 0.5), -1), False),
        (lambda e: e.wrap("Mul", 1, lambda mask: e.Mul(mask, e.CumSum(mask, 1)), -1), False),
    ],
    ids=["as exported", "another logarithm", "negated", "halved", "weighted by place"],
)
def test_a_head_is_fused_only_if_it_is_splades(change, is_fused, masked, in_fp32):
    model = load_model(in_fp32(masked, task="embed_sparse") / "model.onnx")
    change(Editor(model))
    ir.external_data.load_to_model(model)
    ids = np.arange(7, 46).reshape(3, 13)
    feeds = {"input_ids": ids, "attention_mask": np.int64(np.arange(13) < [[13], [2], [7]])}
    feeds["token_type_ids"] = ids % 2
    (expected,) = ort.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, feeds)
    assert fuse_unpacked(model, max_length=64).fused["SparseHead"] == is_fused
    assert relative_error(interpret(model, feeds)[0], expected) < FP32_TOLERANCE


def test_a_routed_model_comes_from_the_hub(routed, tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "hub") as hub:
        hub.push("someone/routed", routed)
        assert_agrees("someone/routed", routed, tolerance=0.02)


def test_what_would_give_other_vectors_is_refused(masked, tmp_path, in_fp32):
    two = Router.for_query_document(splade_modules(masked), splade_modules(masked))
    cased = save_routed(tmp_path / "cased", masked)
    edit_config(cased, "query_0_SparseStaticEmbedding/tokenizer.json", normalizer=None)
    dense = [Transformer(str(masked)), Pooling(HIDDEN)]
    cases = {
        "routes a query to Transformer": saved(st.SparseEncoder, tmp_path / "two", [two]),
        "another tokenizer": cased,
        "followed by Pooling": saved(st.SparseEncoder, tmp_path / "dense", dense),
        "nor a masked language model": make_encoder(tmp_path / "bare"),
    }
    for message, checkpoint in cases.items():
        with pytest.raises(AmxError, match=message):
            in_fp32(checkpoint, task="embed_sparse")
