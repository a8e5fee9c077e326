"""A small exported folder for each task, made once, for tests of the task classes and the CLI."""

import functools
from pathlib import Path
from typing import NamedTuple

import pytest

import onnxruntime_ep_amx as amx
from tests.support.checkpoints import make_checkpoint

SENTIMENT = "<|im_start|>Review: {text}<|im_end|>\nSentiment:"
SENTIMENT_LABELS = {"negative": " negative", "positive": " positive"}

# How each checkpoint is made, and how it is exported.
RECIPES = {
    "classifier": ({}, {}),
    "prompted": ({"head": "causal"}, {"labels": SENTIMENT_LABELS, "template": SENTIMENT}),
    "reranker": ({"head": "causal"}, {"task": "rerank"}),
    "one_logit": ({"num_labels": 1}, {"task": "rerank"}),
    "embedder": ({"head": "none", "closing_token": True, "pad_token_id": 0}, {"task": "embed"}),
    "multi_label": ({"problem_type": "multi_label_classification"}, {}),
    "regression": ({"problem_type": "regression", "num_labels": 1}, {}),
}


class Exported(NamedTuple):
    checkpoint: Path
    folder: Path


@functools.cache
def _export(root, name, fuse):
    made, exported = RECIPES[name]
    place = root / "folders" / f"{name}-{fuse}"
    checkpoint = make_checkpoint(place / "checkpoint", **made)
    return Exported(checkpoint, amx.export_model(checkpoint, place / "out", fuse=fuse, **exported))


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    return lambda name, fuse=True: _export(tmp_path_factory.getbasetemp(), name, fuse)
