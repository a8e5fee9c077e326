"""Every snippet of docs/integration.md, run as it stands, each in a process of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import torch

import onnxruntime_ep_amx as amx
from tests.provider.graphs import open_session
from tests.support import optimum_env
from tests.support.checkpoints import make_checkpoint
from tests.support.reference import padded, random_rows

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "integration.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)

SESSIONS = [code for kind, code in BLOCKS if kind == "python" and "optimum" not in code]
FROM_PRETRAINED, FROM_SESSION = (code for kind, code in BLOCKS if "optimum" in code)
(PROGRAM,) = (code for kind, code in BLOCKS if kind == "cpp")
INSPECT, BUILD_AND_RUN = (code for kind, code in BLOCKS if kind == "sh")

# Wide enough that the provider takes products of the unfused graph.
WIDE = {"hidden_size": 264, "intermediate_size": 280, "num_hidden_layers": 1, "pad_token_id": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("integration")
    checkpoint = make_checkpoint(root / "checkpoint", dtype=torch.float32, **WIDE)
    amx.export_model(checkpoint, root / "exported")
    amx.export_model(checkpoint, root / "unfused", fuse=False)
    return root


def run(*command, **environment):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_no_snippet_is_missed():
    assert len(BLOCKS) == len(SESSIONS) + 5


@pytest.mark.parametrize("folder", ["exported", "unfused"])
@pytest.mark.parametrize("code", SESSIONS, ids=range(len(SESSIONS)))
def test_sessions(folders, monkeypatch, folder, code):
    monkeypatch.chdir(folders / folder)
    inputs = padded(random_rows([9, 4]))
    lists = {name: array.tolist() for name, array in inputs.items()}
    before = f"import numpy\ninputs = {{k: numpy.array(v) for k, v in {lists}.items()}}\n"
    after = "import json\nprint(json.dumps([session.get_providers(), outputs[0].tolist()]))"
    providers, logits = json.loads(run(sys.executable, "-c", before + code + after))
    assert providers == ["AmxExecutionProvider", "CPUExecutionProvider"]
    np.testing.assert_array_equal(logits, open_session("model.onnx").run(None, inputs)[0])


def test_inspect(folders, monkeypatch):
    monkeypatch.chdir(folders / "unfused")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    assert "input_ids [2, 64]" in run("sh", "-ec", INSPECT, PATH=path)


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
        for code in (FROM_PRETRAINED, one_line, batched, FROM_SESSION)
    ] + [("unmodified", FROM_SESSION)]
    printed = optimum_env.run_python("-c", OPTIMUM_SCRIPT, json.dumps(jobs))

    expected = amx.Classifier("unfused").predict(["the movie was good", "bad"])
    results = json.loads(printed.splitlines()[-1])
    for (_, code), (provider, predictions) in zip(jobs, results, strict=True):
        assert (provider == "AmxExecutionProvider") == (code == FROM_SESSION)
        assert [x["label"] for x in predictions] == [x.label for x in expected]
        scores = [x["score"] for x in predictions]
        assert scores == pytest.approx([x.score for x in expected], rel=0.02)


def find_headers():
    if folder := os.environ.get("ORT_INCLUDE_DIR"):
        return Path(folder)
    fetched = list(ROOT.glob("build/headers/*/include/onnxruntime/core/session"))
    assert fetched, "ONNX Runtime's headers are missing: run `make`, or set ORT_INCLUDE_DIR"
    return fetched[0]


def test_cpp_program_needs_no_python(folders, tmp_path, monkeypatch):
    headers = find_headers().resolve()
    monkeypatch.chdir(tmp_path)
    (runtime,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    release = tmp_path / "release"
    (release / "lib").mkdir(parents=True)
    (release / "include").symlink_to(headers)
    for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
        (release / "lib" / name).symlink_to(runtime)
    shutil.copy(amx.get_library_path(), tmp_path)
    shutil.copytree(folders / "exported", "classifier")
    Path("score.cc").write_text(PROGRAM)

    printed = run("sh", "-ec", BUILD_AND_RUN, ORT=str(release))
    (expected,) = open_session("classifier/model.onnx").run(None, padded([[17, 42, 256]]))
    assert list(map(float, printed.split())) == pytest.approx(expected[0], rel=1e-5)
    assert "libpython" not in run("ldd", "score", "libonnxruntime_ep_amx.so")
