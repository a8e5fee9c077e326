"""Instances go to other processes, as Spark, joblib and multiprocessing send them."""

import copy
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest
from numpy.testing import assert_equal

import onnxruntime_ep_amx as amx
from tests.support.checkpoints import make_checkpoint, make_tagger
from tests.support.folders import SENTIMENT

TEXTS = ["the movie was good " * 20, "bad <|im_end|>"]
OPTIONS = {"max_tokens": 48, "special_tokens": True, "threads": 1, "kv_cache_mb": 8}
USES = {
    amx.Classifier: lambda model: model.predict(TEXTS),
    amx.Reranker: lambda model: model.score("good", TEXTS),
    amx.Embedder: lambda model: model.encode(TEXTS),
    amx.TokenClassifier: lambda model: model.predict(TEXTS),
    amx.Generator: lambda model: model.generate(TEXTS[1], max_new_tokens=4),
}


def sent(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module")
def models(exported, tmp_path_factory):
    place = tmp_path_factory.mktemp("pickling")
    return {
        amx.Classifier: exported("classifier").folder,
        amx.Reranker: exported("one_logit").folder,
        amx.Embedder: exported("embedder").folder,
        amx.TokenClassifier: make_tagger(place / "tagger", ["O", "B-X", "I-X"]),
        amx.Generator: make_checkpoint(place / "generator", head="causal"),
    }


@pytest.mark.parametrize("kind", USES)
def test_a_copy_keeps_the_options_in_any_working_directory(models, kind, monkeypatch, tmp_path):
    monkeypatch.chdir(models[kind].parent)
    original = kind(models[kind].name, **OPTIONS)
    expected, pickled = USES[kind](original), pickle.dumps(original)
    assert len(pickled) < 1000
    monkeypatch.chdir(tmp_path)
    for other in (pickle.loads(pickled), copy.deepcopy(original)):
        assert_equal(USES[kind](other), expected)
        assert repr(other) == repr(original)
    assert_equal(sent(expected), expected)


def test_labels_that_can_be_read_only_once_are_kept(models):
    labels = (name for name in (" good", " bad"))
    classifier = amx.Classifier(models[amx.Generator], template=SENTIMENT, labels=labels)
    assert sent(classifier).predict(TEXTS) == classifier.predict(TEXTS)


def test_a_spawned_worker_gives_results_and_errors_back(models, tmp_path):
    classifier = amx.Classifier(models[amx.Classifier], **OPTIONS)
    lost = amx.Classifier(shutil.copytree(models[amx.Classifier], tmp_path / "lost"))
    shutil.rmtree(tmp_path / "lost")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        with pytest.raises(ValueError, match=r"no folder .*lost"):
            worker.submit(lost.predict, TEXTS).result()
        with pytest.raises(ValueError, match="not valid Unicode"):
            worker.submit(classifier.predict, ["\ud800"]).result()
        assert worker.submit(classifier.predict, TEXTS).result() == classifier.predict(TEXTS)
