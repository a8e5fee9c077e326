import math

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from onnxruntime_ep_amx.generation import sampling
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.sampling import Sampler, most_likely
from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.stored.manifest import Manifest

LOGITS = np.random.default_rng(0).standard_normal(23, np.float32)
DRAWS = 4000


def draws(count, top_k=None, logits=LOGITS, **options):
    sampler = Sampler(Options(**options), Manifest(task="generate", top_k=top_k))
    return [sampler.choose(logits, []) for _ in range(count)]


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p"),
    [
        (0.7, 1, None, 0),
        (1.5, 0.6, None, 0),
        (2.0, 0.8, 9, 0),
        (1.0, 1, None, 0.3),
        (1.0, 0.7, 0, 0.3),
    ],
)
def test_the_distribution_is_that_of_transformers(monkeypatch, temperature, top_p, top_k, min_p):
    monkeypatch.setattr(sampling, "_BLOCK", 4)
    scores = torch.tensor(LOGITS[None])
    steps = TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 99)
    for step in (*steps, TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = step(None, scores)
    share = scores.softmax(1)[0].numpy()
    drawn = draws(DRAWS, top_k, temperature=temperature, top_p=top_p, min_p=min_p, seed=1)
    counts = np.bincount(drawn, minlength=len(LOGITS))
    assert (abs(counts - DRAWS * share) <= 4 * np.sqrt(DRAWS * share * (1 - share))).all()


@pytest.mark.parametrize("count", [1, 3, 20, 9999])
def test_the_most_likely_are_found_in_any_block_with_their_ties(count):
    logits = np.random.default_rng(count).standard_normal(5003, np.float32).round(1)
    logits[-2:] = 9
    last = np.sort(logits)[::-1][:count][-1]
    assert most_likely(logits, count).tolist() == np.flatnonzero(logits >= last).tolist()


def test_penalties_and_biases_are_those_of_openai():
    logits = np.float32([3, 2.1, 0])
    assert draws(4, logits=logits, presence_penalty=1) == [0, 1, 0, 0]
    assert draws(5, logits=logits, frequency_penalty=0.5) == [0, 0, 1, 0, 1]
    assert draws(1, logits=logits, logit_bias={0: -1, 2: 2.2}) == [2]
    assert logits.tolist() == pytest.approx([3, 2.1, 0])


def test_a_seed_repeats_and_none_does_not():
    first, again, other, free = (draws(40, temperature=1, seed=s) for s in (-3, -3, 3, None))
    assert first == again != other
    assert free != draws(40, temperature=1)


@pytest.mark.filterwarnings("error")
def test_the_extremes():
    for options in {"temperature": 1e-300}, {"temperature": 1e300, "top_k": 1}:
        assert set(draws(20, **options)) == {LOGITS.argmax()}
    assert set(draws(20, temperature=1, top_p=0)) == {LOGITS.argmax()}
    with pytest.raises(RunError, match="not finite"):
        draws(1, logits=np.float32([0, math.nan]))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_new_tokens", [0, 1.5, True]),
        ("temperature", [-1, math.nan, math.inf, 10**400, "1", None]),
        ("top_p", [-0.1, 1.1, math.nan]),
        ("seed", [0.5, "1"]),
        ("stop", ["", ["a", ""], [1], 1]),
        ("top_logprobs", [-1, 21]),
        ("top_k", [-1, 0.5]),
        ("min_p", [-0.1, 2]),
        ("repetition_penalty", [0, math.inf]),
        ("presence_penalty", [3, math.nan]),
    ],
)
def test_a_bad_option_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(AmxError, match=name):
            Options(**{name: value})
