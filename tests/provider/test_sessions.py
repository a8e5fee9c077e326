"""Attaching the provider, and whole models on it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxruntime_ep_amx as amx
from tests.provider.graphs import (
    INPUTS,
    claims,
    make_model,
    normal,
    open_session,
    run_stock,
    weights,
)
from tests.support.reference import padded, random_rows, relative_error
from tests.support.sessions import open_raw

MINILM = "Xenova/all-MiniLM-L6-v2"
INPUT_ROWS = padded(random_rows([33, 1, 12]))


def test_it_runs_every_fused_operator_with_the_same_bits(isa, exported):
    folder = exported("classifier").folder
    nodes = onnx.load(folder / "model.onnx", load_external_data=False).graph.node
    session = open_session(folder / "model.onnx")
    assert claims(session) == sorted(node.op_type for node in nodes if node.domain)
    np.testing.assert_array_equal(session.run(None, INPUT_ROWS)[0], open_raw(folder)(INPUT_ROWS))


@pytest.mark.filterwarnings("ignore:Specified 'providers'")
def test_options_serve_again_and_keep_the_operators_when_the_provider_is_dropped(exported):
    folder = exported("classifier").folder
    options = amx.session_options()
    for providers in (None, ["CPUExecutionProvider"], None):
        session = ort.InferenceSession(folder / "model.onnx", options, providers)
        assert session.get_providers()[0] == (providers or amx.get_ep_names())[0]
        (logits,) = session.run(None, INPUT_ROWS)
        np.testing.assert_array_equal(logits, open_raw(folder)(INPUT_ROWS))


@pytest.mark.parametrize(
    "before",
    [
        "pass",
        "ort.register_execution_provider_library('mine', amx.get_library_path())",
        "amx.session_options(); ort.unregister_execution_provider_library(amx.get_ep_names()[0])",
    ],
)
def test_first_use_in_a_process_from_many_threads(exported, before):
    script = f"""
import sys, onnxruntime as ort, onnxruntime_ep_amx as amx
from concurrent.futures import ThreadPoolExecutor
{before}
sessions = ThreadPoolExecutor(4).map(
    lambda _: ort.InferenceSession(sys.argv[1], amx.session_options()), range(8))
print(*(session.get_providers()[0] for session in sessions))
"""
    command = [sys.executable, "-c", script, exported("classifier").folder / "model.onnx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.split() == ["AmxExecutionProvider"] * 8


def test_concurrent_runs(outruns_stock):
    session = open_session(make_model("p = MatMul(x, w) y = Gelu(p)", w=weights()))
    batches = [{"x": normal(rows, INPUTS)} for rows in range(1, 100, 3)]
    together = list(ThreadPoolExecutor(4).map(lambda x: session.run(None, x), batches))
    for batch, outputs in zip(batches, together, strict=True):
        np.testing.assert_array_equal(outputs, session.run(None, batch))


def test_an_unknown_back_end_is_an_error(monkeypatch):
    monkeypatch.setenv("ORT_AMX_ISA", "mmx")
    with pytest.raises(Exception, match="ORT_AMX_ISA must be"):
        open_session(make_model("y = MatMul(x, w)", w=weights()))


def test_a_published_encoder(outruns_stock, monkeypatch):
    monkeypatch.delenv("ORT_AMX_SMALL_MODELS")
    model = hf_hub_download(MINILM, "onnx/model.onnx")
    texts = ["A quiet film that rewards patience.", "Where is my card?", "No."]
    encodings = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).encode_batch(texts)
    inputs = padded([encoding.ids[: sum(encoding.attention_mask)] for encoding in encodings])
    inputs["token_type_ids"] = np.zeros_like(inputs["input_ids"])

    session = open_session(model)
    qkv, up = "Add Add Add MatMul MatMul MatMul", "Add Add Div Erf MatMul Mul Mul"
    with_residual = "Add Add MatMul"
    assert claims(session) == sorted([qkv, with_residual, up, with_residual] * 6)
    assert relative_error(session.run(None, inputs)[0], run_stock(model, inputs)[0]) < 0.02
