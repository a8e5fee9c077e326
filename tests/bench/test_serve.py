"""The server's benchmark runs whole on a tiny model, and times no server that is wrong."""

import json
from pathlib import Path

import pytest

import onnxruntime_ep_amx as amx
from bench.server import programs
from bench.server.throughput import PARTS, Trial

FOLDER = Path(__file__).parents[1] / "models/format_2/embedder"
QUESTIONS = [f"Was movie {number} good?" for number in range(200)]


class Stored:
    """Stands in for `Embedders`, whose files need a download."""

    sign = 1

    def our_graph(self):
        return FOLDER / "model.onnx"

    def vectors(self, texts):
        return self.sign * amx.Embedder(FOLDER).encode(texts)


def test_every_part_is_measured_and_a_wrong_server_is_not():
    models = Stored()
    with Trial(models, QUESTIONS, turn_seconds=0.01) as trial:
        assert trial.choose([programs.ours(models)])["Ours"]["error"] == 0
        results = json.loads(json.dumps({part: getattr(trial, part)(2) for part in PARTS}))
        models.sign = -1
        with pytest.raises(SystemExit, match="relative error of 2"):
            trial.choose([programs.ours(models)])
    assert [len(each) for each in results["throughput"]["seconds"].values()] == [2, 2]
    assert [point["clients"] for point in results["curves"]["Ours"]] == [1, 2, 4, 8, 16]
    assert results["overload"]["Right, bit for bit"] > results["overload"]["Other"] == 0
