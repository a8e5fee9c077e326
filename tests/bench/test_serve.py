"""The server's benchmark runs whole on a tiny model, and times no server that is wrong."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import onnxruntime_ep_amx as amx
from bench import serve_programs
from bench.serve import PARTS, Trial
from bench.serve_chart import draw_curves

FOLDER = Path(__file__).parents[1] / "models/format_2/embedder"
QUESTIONS = [f"Was movie {number} good?" for number in range(200)]


class Stored:
    """Stands in for `Embedders`, whose files need a download."""

    sign = 1

    def our_graph(self):
        return FOLDER / "model.onnx"

    def vectors(self, texts):
        return self.sign * amx.Embedder(FOLDER).encode(texts)


def test_every_part_is_measured_and_a_wrong_server_is_not(tmp_path):
    models = Stored()
    with Trial(models, QUESTIONS, turn_seconds=0.01) as trial:
        assert trial.choose([serve_programs.ours(models)])["Ours"]["error"] == 0
        results = json.loads(json.dumps({part: getattr(trial, part)(2) for part in PARTS}))
        models.sign = -1
        with pytest.raises(SystemExit, match="relative error of 2"):
            trial.choose([serve_programs.ours(models)])
    assert [len(each) for each in results["throughput"]["seconds"].values()] == [2, 2]
    assert [point["clients"] for point in results["curves"]["Ours"]] == [1, 2, 4, 8, 16]
    assert results["overload"]["Right, bit for bit"] > results["overload"]["Other"] == 0

    draw_curves([results | {"title": "Tiny", "machine": "A CPU"}], tmp_path / "chart.svg")
    assert {"Tiny", "Ours"} <= set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
