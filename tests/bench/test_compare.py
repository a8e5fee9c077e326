"""The comparison runs from end to end on tiny models, and times no engine that is wrong."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from bench.harness.ratios import Ratio
from bench.harness.timing import Timing, time_turn
from bench.inputs.models import Models, export
from bench.inputs.workloads import Questions, Workload, without_padding
from bench.peers import report, results
from bench.peers.compare import Comparison
from bench.peers.engines import ENGINES, OURS
from bench.peers.race import TOLERANCE, Contender, Limits, who_plays_on

PEER = "pytorch-sdpa"
WORKLOADS = ["32", "ragged"]
TWO_ROUNDS = Limits(rounds=2, seconds=0)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models("tiny", tmp_path_factory.mktemp("bench"))


@pytest.fixture(scope="module")
def wrong_engine(models, tmp_path_factory):
    """One layer has lost its attention."""
    folder = tmp_path_factory.mktemp("wrong")
    checkpoint = shutil.copytree(models.checkpoint(), folder / "checkpoint")
    weights = load_file(models.checkpoint() / "model.safetensors")
    weights["model.layers.1.self_attn.o_proj.weight"] *= 0
    save_file(weights, checkpoint / "model.safetensors")
    export(folder / "model", checkpoint)
    return replace(ENGINES[OURS], title="Wrong", model=lambda _: folder / "model" / "model.onnx")


def test_comparison_is_tabled_without_a_wrong_peer(
    models, wrong_engine, monkeypatch, tmp_path, capsys
):
    monkeypatch.setitem(ENGINES, "wrong", wrong_engine)

    found = Comparison(models, [OURS, PEER, "wrong"], WORKLOADS).run(TWO_ROUNDS)

    assert 0 < found["engines"][OURS]["error"] < TOLERANCE["bf16"]
    ragged = found["workloads"]["ragged"]
    assert [(x["engine"], x["unpadded"], len(x["seconds"])) for x in ragged["timed"]] == [
        (OURS, False, 2),
        (PEER, False, 2),
        (PEER, True, 2),
    ]
    assert {x["engine"] for x in ragged["wrong"]} == {"wrong"}

    results.write(found, tmp_path / "tiny.json")
    found = json.loads((tmp_path / "tiny.json").read_text())
    ratio = f"{results.lead(found, '32').ratio.median:.2f}x"
    report.print_details(found)
    printed = capsys.readouterr().out
    assert ratio in printed
    assert re.search(r"\| Wrong +\| +wrong by [\d.]+% \|", printed)


def test_nothing_is_timed_if_we_are_wrong(models, wrong_engine, monkeypatch):
    monkeypatch.setitem(ENGINES, OURS, wrong_engine)

    with pytest.raises(SystemExit, match="Wrong disagrees with transformers in fp32"):
        Comparison(models, [OURS], WORKLOADS).run(TWO_ROUNDS)


def test_lead_is_over_the_fastest_peer_of_its_kind():
    timed = [
        (OURS, False, [1.0, 2.0, 1.0]),
        ("slow", False, [4.0, 8.0, 4.0]),
        ("fast", False, [3.0, 6.0, 9.0]),
        ("slow", True, [2.0, 4.0, 2.0]),
        ("int8", False, [0.5, 0.5, 0.5]),
    ]
    found = {
        "engines": {name: {"title": name, "precision": name} for name, *_ in timed},
        "workloads": {
            "w": {"timed": [results.Rounds(engine=e, unpadded=u, seconds=s) for e, u, s in timed]}
        },
    }

    padded, unpadded = (results.lead(found, "w", unpadded=x) for x in (False, True))

    assert (padded.peer, padded.ratio.median) == ("fast", 3.0)
    assert (unpadded.peer, unpadded.ratio.median) == ("slow, unpadded", 2.0)
    assert results.lead(found, "w", int8=True) is None


@pytest.mark.parametrize("rounds", [6, 9, 30, 200])
def test_interval_holds_the_true_median_19_times_in_20(rounds):
    samples = np.random.default_rng(0).lognormal(0, 0.5, (2000, rounds))

    ratios = [Ratio.of(sample.tolist(), [1.0] * rounds) for sample in samples]

    assert 0.94 < np.mean([x.low <= 1 <= x.high for x in ratios]) < 0.98


def test_slow_peers_stop_early_and_all_stop_once_the_ratio_is_precise():
    ours, best, close, slow = map(Contender, [OURS, "best", "close", "slow"])
    unpadded = Contender("slow", unpadded=True)
    speeds = {ours: 1.0, best: 2.0, close: 2.1, slow: 3.5, unpadded: 5.0}

    def after(rounds):
        return who_plays_on({x: Timing([seconds] * rounds) for x, seconds in speeds.items()})

    assert after(1) == list(speeds)
    assert after(2) == [ours, best, close, unpadded]
    assert after(6) == []


def test_first_call_of_a_turn_is_not_timed(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("bench.harness.timing.time.perf_counter", lambda: sum(clock))

    assert time_turn(clock.append, [9.0, 1.0]) == 1.0
    assert time_turn(clock.append, [9.0]) == 9.0


def test_questions_are_real_and_lose_only_their_padding(models, tmp_path):
    (tmp_path / "q.csv").write_text("text\nw5 w6 w7\nw8 w9 w10\nw2 w3 w4 w5 w6\n")
    questions = Questions(tmp_path / "q.csv", models.checkpoint() / "tokenizer.json")
    workload = Workload("", questions.typical_lengths(3))

    short, long = without_padding(workload.draw(np.random.default_rng(0), questions))

    assert [row in ([5, 6, 7], [8, 9, 10]) for row in short["input_ids"].tolist()] == [True, True]
    assert long["input_ids"].tolist() == [[2, 3, 4, 5, 6]]
