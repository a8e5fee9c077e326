"""The generation benchmark runs on a tiny model, and times no engine that is wrong."""

import numpy as np
import pytest
import torch

from bench.generation.generate import CHECKED_IDS, Race, checked_processes, entries
from bench.generation.int4 import divergence
from bench.generation.models import LanguageModels
from bench.peers.engines import OURS
from bench.peers.race import TOLERANCE


def test_the_race(tmp_path, capsys):
    models = LanguageModels("tiny", tmp_path)
    ours, logits = entries(models, "bf16", peers=False), np.load(models.logits([CHECKED_IDS])[0])
    with checked_processes(ours, logits[-1], TOLERANCE["bf16"]) as processes:
        Race(models, rounds=2).decode(processes, "bf16", weights=1)
    (row,) = (line for line in capsys.readouterr().out.splitlines() if f"| {OURS} " in line)
    assert [float(rate) > 0 for rate in row.split("|")[2:-1]] == [True] * 3

    of_another_token = checked_processes(ours, logits[-2], TOLERANCE["bf16"])
    with pytest.raises(SystemExit, match="nothing is timed"), of_another_token:
        pass


def test_the_divergence_is_pytorchs():
    expected, logits = 3 * np.random.default_rng(0).standard_normal((2, 5, 70))
    theirs, ours = (torch.from_numpy(x).log_softmax(-1) for x in (expected, logits))
    terms = torch.nn.functional.kl_div(ours, theirs, reduction="none", log_target=True)
    np.testing.assert_allclose(divergence(expected, logits), terms.sum(-1))
