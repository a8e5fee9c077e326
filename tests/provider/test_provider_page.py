"""Every snippet of docs/provider.md, run as it stands, each in a process of its own."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_amx as amx
from tests.provider.graphs import open_session
from tests.support.pages import ROOT, snippets
from tests.support.reference import padded, random_rows

BLOCKS = snippets("docs/provider.md")
SESSIONS = [code for kind, code in BLOCKS if kind == "python"]
(PROGRAM,) = (code for kind, code in BLOCKS if kind == "cpp")
INSPECT, PREPARE, BUILD_AND_RUN = (code for kind, code in BLOCKS if kind == "sh")
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def run(*command, **environment):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_no_snippet_is_missed():
    assert len(BLOCKS) == len(SESSIONS) + 4


@pytest.mark.parametrize("folder", ["exported", "unfused"])
@pytest.mark.parametrize("code", SESSIONS, ids=range(len(SESSIONS)))
def test_sessions(folders, monkeypatch, folder, code):
    amx.session_options()  # This registers the library.
    if "providers = [" in code and amx.get_ep_names()[0] not in ort.get_available_providers():
        pytest.skip("this ONNX Runtime does not know a plugin by its name")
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
    assert "input_ids [2, 64]" in run("sh", "-ec", INSPECT, PATH=PATH)


def find_headers():
    if folder := os.environ.get("ORT_INCLUDE_DIR"):
        return Path(folder)
    fetched = list(ROOT.glob("build/headers/*/include/onnxruntime/core/session"))
    assert fetched, "ONNX Runtime's headers are missing: run `make`, or set ORT_INCLUDE_DIR"
    return fetched[0]


def test_cpp_program_goes_from_text_to_score_without_python(tmp_path, monkeypatch):
    headers = find_headers().resolve()
    monkeypatch.chdir(tmp_path)
    (runtime,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    release = tmp_path / "release"
    (release / "lib").mkdir(parents=True)
    (release / "include").symlink_to(headers)
    for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
        (release / "lib" / name).symlink_to(runtime)
    shutil.copy(amx.get_library_path(), tmp_path)
    Path("rerank.cc").write_text(PROGRAM)
    install, _, prepare = PREPARE.partition("\n")
    assert install.startswith("pip install")  # The dev extra has done that.
    run("sh", "-ec", prepare, PATH=PATH)
    printed = run("sh", "-ec", BUILD_AND_RUN, ORT=str(release))
    loaded = ["rerank", "libonnxruntime_ep_amx.so", "openvino/libs/libopenvino_tokenizers.so"]
    assert "libpython" not in run("ldd", *loaded)

    query, *documents = shlex.split(BUILD_AND_RUN.splitlines()[-1])[1:]
    awkward = ["Zürich\u2019s 北京 café 😀,\tnaïve", "", "The sky is blue, not green. " * 100]
    printed += run("./rerank", query, *awkward, PATH="")
    expected = amx.Reranker("reranker").score(query, documents + awkward)
    assert list(map(float, printed.split())) == pytest.approx(expected, rel=1e-5)
