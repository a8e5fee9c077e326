"""Published checkpoints, from raw text, against the library that each was saved for.

The tolerance is the error of that library's own bf16 run. One that stands for a family runs once,
in bf16 on the best back end. `--all-models` runs every model in every way.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import onnxruntime_ep_amx as amx
from tests.support.reference import INT8_TOLERANCE, relative_error
from tests.support.sessions import open_raw

TEXTS = [
    "How do I reset my card's PIN?",
    "Angela Merkel met Émile Zola's translator at the Café de Flore in PARIS.",
    "A slow start, but the last hour had me in tears 😀",
    "我想取消昨天的转账。 Ich möchte die Überweisung stornieren.",
    "ok",
    "The film drags, the jokes fall flat, and nobody at Warner seems to have read the script.",
    "Berlin has about 3.7 million inhabitants, which makes it the largest city of Germany.",
    # Longer than ModernBERT's window, and than some of the models' limits.
    " ".join(f"On day {day} the river rose by {day * 7 % 31} cm near Basel." for day in range(22)),
]
QUERY = "How many people live in Berlin?"


class Task(NamedTuple):
    theirs: Callable  # From a model's name and a dtype.
    ours: Callable  # From an exported folder.
    options: dict


def their_vectors(name, dtype):
    model = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": dtype})
    vectors = model.encode(TEXTS, batch_size=1, convert_to_tensor=True)
    return torch.nn.functional.normalize(vectors.float()).numpy()


def their_relevance(name, dtype):
    model = CrossEncoder(name, device="cpu", model_kwargs={"dtype": dtype})
    return model.predict([(QUERY, text) for text in TEXTS], batch_size=1)


@torch.no_grad()
def their_logits(model_class, name, dtype):
    model = model_class.from_pretrained(name, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    logits = [model(**tokenizer(text, return_tensors="pt")).logits[0] for text in TEXTS]
    return torch.cat([torch.atleast_2d(each) for each in logits]).float().numpy()


def our_labels(folder):
    return np.array([list(each.logits.values()) for each in amx.Classifier(folder).predict(TEXTS)])


def our_tags(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="np"))
    return open_raw(folder)(inputs)[inputs["attention_mask"] == 1]


EMBED = Task(their_vectors, lambda folder: amx.Embedder(folder).encode(TEXTS), {"task": "embed"})
RERANK = Task(
    their_relevance, lambda folder: amx.Reranker(folder).score(QUERY, TEXTS), {"task": "rerank"}
)
CLASSIFY = Task(
    functools.partial(their_logits, transformers.AutoModelForSequenceClassification), our_labels, {}
)
TAG = Task(
    functools.partial(their_logits, transformers.AutoModelForTokenClassification), our_tags, {}
)

SMALL = {
    "sentence-transformers/all-MiniLM-L6-v2": EMBED,
    "cross-encoder/ms-marco-MiniLM-L6-v2": RERANK,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": CLASSIFY,
}
OF_A_FAMILY = {
    "sentence-transformers/all-mpnet-base-v2": EMBED,
    "FacebookAI/xlm-roberta-base": EMBED,
    "answerdotai/ModernBERT-base": EMBED,
    "dslim/bert-base-NER": TAG,
}
OTHERS = {
    "intfloat/e5-small-v2": EMBED,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": EMBED,
    "FacebookAI/roberta-base": EMBED,
}
MODELS = SMALL | OF_A_FAMILY | OTHERS


@pytest.fixture(params=MODELS)
def name(request, isa, weights):
    is_default = (isa, weights) == (amx.available_isas()[0], "bf16")
    usual = SMALL | OF_A_FAMILY if is_default else SMALL
    if request.param not in usual and not request.config.getoption("all_models"):
        pytest.skip("needs --all-models")
    return request.param


@functools.cache
def reference(name):
    exact, narrow = (MODELS[name].theirs(name, dtype) for dtype in (torch.float32, torch.bfloat16))
    return exact, relative_error(narrow, exact)


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_accuracy(exported, isa, name, weights, record_property):
    task, (expected, bf16_error) = MODELS[name], reference(name)
    error = relative_error(task.ours(exported(name, weights=weights, **task.options)), expected)
    record_property("errors", f"{error:.4f} against PyTorch's {bf16_error:.4f}")
    assert error <= (bf16_error if weights == "bf16" else INT8_TOLERANCE)
