"""The examples of docs/integration.md as they stand, with the real libraries and MiniLM."""

import json
import shutil

import numpy as np
import pytest

import onnxruntime_ep_amx as amx
from bench.integration.libraries import MINILM, lay_out_minilm
from tests.dropin.graphs import save_graph, unit_tokens
from tests.dropin.models import assert_same, batch, ours
from tests.support import optimum_env
from tests.support.pages import ROOT, snippets

*LIBRARIES, OWN_SESSION = (
    code for kind, code in snippets("docs/integration.md") if kind == "python"
)
NAMES = ("fastembed", "chromadb", "optimum", "sentence_transformers")
PROGRAMS = (*NAMES, "colbert")
TEXTS = ["Where is my card?", "Hi", "I was charged twice for one coffee, and want my money back."]
# What the examples that end with a model go on to do.
USES = {
    "optimum": """
from transformers import AutoTokenizer
inputs = AutoTokenizer.from_pretrained(MINILM)(texts, padding=True, return_tensors="np")
vectors = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(axis=1)
model.save_pretrained("saved")
""",
    "sentence_transformers": "vectors = model.encode(texts)",
}
# fastembed fills ColBERT's queries up with [MASK] under a mask of 0.
COLBERT = """
from fastembed import LateInteractionTextEmbedding
with amx.accelerate():
    model = LateInteractionTextEmbedding("colbert-ir/colbertv2.0", ".", specific_model_path="tiny")
vectors = [*next(model.query_embed(texts[0])), *next(model.embed(texts))]
"""

# One process does it all, as the libraries are slow to import. Each finds the model in a folder.
SCRIPT = """
import functools, json, logging, pathlib, sys
import fastembed, numpy
import onnxruntime_ep_amx as amx
from bench.integration.libraries import MINILM, point_chroma_at

logging.getLogger("onnxruntime_ep_amx").addHandler(logging.FileHandler("log.txt"))
point_chroma_at(pathlib.Path(MINILM))
fastembed.TextEmbedding = functools.partial(
    fastembed.TextEmbedding, cache_dir=".", specific_model_path=f"{MINILM}/onnx"
)
texts, programs = json.loads(sys.argv[1])
results = []
for program in programs:
    names = {"amx": amx, "texts": texts, "MINILM": MINILM}
    exec(program, names)
    results.append(numpy.stack(names["vectors"]).tolist())
pathlib.Path("vectors.json").write_text(json.dumps(results))
"""


@pytest.fixture(scope="module")
def folder(prepared, tmp_path_factory):
    """Where each example has run, first without the line and then with it."""
    folder = tmp_path_factory.mktemp("libraries")
    lay_out_minilm(folder / MINILM)
    shutil.copytree(folder / MINILM / "onnx", folder / "tiny", ignore=lambda *_: ["model.onnx"])
    save_graph(folder / "tiny", "bert", unit_tokens, vocab_size=30522, num_hidden_layers=1)
    assert all(code.startswith(f"from {x}") for x, code in zip(NAMES, LIBRARIES, strict=True))
    programs = []
    for name, code in zip(PROGRAMS, [*LIBRARIES, COLBERT], strict=True):
        program = code + USES.get(name, "")
        programs += [program.replace("with amx.accelerate():", "if True:"), program]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        optimum_env.run_python("-c", SCRIPT, json.dumps([TEXTS, programs]))
    return folder


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_library_gives_the_same_vectors_from_the_fused_graph(folder, name):
    first = 2 * PROGRAMS.index(name)
    results = np.array(json.loads((folder / "vectors.json").read_text())[first : first + 2])
    stock, accelerated = results / np.linalg.norm(results, axis=-1, keepdims=True)
    assert (stock * accelerated).sum(axis=1).min() >= 0.9999
    assert not np.array_equal(stock, accelerated)


def test_each_runs_fused_from_one_entry(folder):
    assert (folder / "log.txt").read_text().count("model.onnx runs fused.") == len(PROGRAMS)
    assert len(list(folder.glob("cache/**/model.onnx_data"))) == 2  # MiniLM and ColBERT.


def test_optimum_saves_the_original(folder):
    saved, original = folder / "saved/model.onnx", folder / MINILM / "onnx/model.onnx"
    assert saved.read_bytes() == original.read_bytes()


def test_your_own_session(bert, monkeypatch):
    monkeypatch.chdir(bert.parent)
    expected = ours(bert).run(None, batch())
    bert.rename("model.onnx")
    names = {"amx": amx, "inputs": batch()}
    exec(OWN_SESSION, names)
    assert_same(names["outputs"], expected)
