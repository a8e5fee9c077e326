"""Each way to run our folders in an Optimum pipeline."""

import json
import shutil
from pathlib import Path

import pytest

import onnxruntime_ep_amx as amx
from tests.support import optimum_env

PIPELINE = """
import onnxruntime as ort
import onnxruntime_ep_amx as amx
from optimum.onnxruntime import ORTModelForSequenceClassification as Model
from transformers import AutoConfig, pipeline
{}
classify = pipeline("text-classification", model=model, tokenizer="classifier")
predictions = classify(["the movie was good", "bad"])
"""
FROM_PRETRAINED = PIPELINE.format("""
options = ort.SessionOptions()
options.register_custom_ops_library(amx.get_library_path())
model = Model.from_pretrained("classifier", session_options=options)
""")
FROM_SESSION = PIPELINE.format("""
session = ort.InferenceSession("classifier/model.onnx", amx.session_options())
model = Model(session=session, config=AutoConfig.from_pretrained("classifier"))
""")
ACCELERATED = PIPELINE.format("""
with amx.accelerate():
    model = Model.from_pretrained("classifier")
""")

# One process does it all, as Optimum is slow to import.
OPTIMUM_SCRIPT = """
import json, os, sys
from optimum.exporters.onnx import main_export
import onnxruntime_ep_amx as amx

main_export("checkpoint", "unmodified", task="text-classification")
amx.optimize_model("unmodified", "optimized")
results = []
for folder, code in json.loads(sys.argv[1]):
    os.symlink(folder, "classifier")
    names = {}
    exec(code, names)
    results.append([names["model"].providers[0], names["predictions"]])
    os.unlink("classifier")
print()
print(json.dumps(results))
"""


def test_optimum_pipelines(folders, monkeypatch):
    monkeypatch.chdir(folders)
    # As transformers 4 would have saved the checkpoint.
    shutil.copy("exported/tokenizer_config.json", "checkpoint")
    config = Path("checkpoint/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 1e6}))

    one_line = FROM_PRETRAINED.replace("=options)", "=amx.session_options())")
    batched = FROM_PRETRAINED.replace('"bad"])', '"bad"], batch_size=2)')
    assert len({FROM_PRETRAINED, one_line, batched}) == 3
    jobs = [
        (folder, code)
        for folder in ("exported", "optimized")
        for code in (FROM_PRETRAINED, one_line, batched, FROM_SESSION, ACCELERATED)
    ] + [("unmodified", FROM_SESSION)]
    printed = optimum_env.run_python("-c", OPTIMUM_SCRIPT, json.dumps(jobs))

    expected = amx.Classifier("unfused").predict(["the movie was good", "bad"])
    results = json.loads(printed.splitlines()[-1])
    for (_, code), (provider, predictions) in zip(jobs, results, strict=True):
        assert (provider == "AmxExecutionProvider") == (code == FROM_SESSION)
        assert [x["label"] for x in predictions] == [x.label for x in expected]
        scores = [x["score"] for x in predictions]
        assert scores == pytest.approx([x.score for x in expected], rel=0.02)
