"""The comparison runs from end to end on the tiny shape, and times no engine that is wrong."""

import json
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from safetensors.torch import load_file, save_file

from bench import compare, targets
from bench.chart import draw_chart
from bench.engines import ENGINES, OURS, REFERENCE
from bench.models import Models, export
from bench.results import Latency
from bench.tables import print_comparison
from bench.workloads import WORKLOADS


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models("tiny", tmp_path_factory.mktemp("bench"))


def test_comparison_is_tabled_and_drawn(models, tmp_path, capsys):
    results = compare.compare(models, [OURS, REFERENCE], ["32", "ragged"], rounds=2, seconds=0)

    assert 0 < results["engines"][OURS]["error"] < compare.TOLERANCE["bf16"]
    ragged = results["workloads"]["ragged"]["latencies"]
    assert [(x["engine"], x["one_at_a_time"], len(x["seconds"])) for x in ragged] == [
        (OURS, False, 2),
        (REFERENCE, False, 2),
        (REFERENCE, True, 2),
    ]

    print_comparison(results)
    assert "32: ours over the fastest peer" in capsys.readouterr().out
    draw_chart(json.loads(json.dumps(results)), tmp_path / "chart.svg")
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {ENGINES[OURS].title, f"{ragged[0]['tokens_per_second']:,.0f}"} <= texts


def test_engine_that_disagrees_is_not_timed(models, tmp_path, monkeypatch):
    # One layer has lost its attention.
    checkpoint = shutil.copytree(models.checkpoint(), tmp_path / "checkpoint")
    weights = load_file(models.checkpoint() / "model.safetensors")
    weights["model.layers.1.self_attn.o_proj.weight"] *= 0
    save_file(weights, checkpoint / "model.safetensors")
    export(tmp_path / "wrong", checkpoint)
    wrong = replace(ENGINES[OURS], title="Wrong", model=lambda _: tmp_path / "wrong" / "model.onnx")
    monkeypatch.setitem(ENGINES, "wrong", wrong)
    monkeypatch.setattr(compare, "interleave", lambda *_, **__: pytest.fail("It was timed."))

    with pytest.raises(SystemExit, match="Wrong disagrees with transformers in fp32"):
        compare.compare(models, [OURS, "wrong"], ["32"], rounds=1, seconds=0)


def test_ratio_is_over_the_fastest_batched_peer_that_is_not_int8():
    medians = {
        (OURS, False): 1.0,
        ("onnxruntime", False): 4.0,
        ("openvino", False): 3.0,
        ("onnxruntime", True): 2.0,
        ("onnxruntime-int8", False): 0.5,
    }
    latencies = [Latency(engine=e, one_at_a_time=o, median=m) for (e, o), m in medians.items()]

    speedups = targets.speedups(WORKLOADS["ragged"], latencies, "avx2")

    assert {x["over"]: (x["ratio"], x["target"]) for x in speedups} == {
        "the fastest peer": (3.0, pytest.approx(0.9 * 1.6 * 1024 / 548)),
        "the fastest peer, one text at a time": (2.0, None),
        "stock ONNX Runtime": (4.0, None),
    }
