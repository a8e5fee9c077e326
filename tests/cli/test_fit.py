"""A head on an embedder: against scikit-learn, and as a folder like any other."""

import csv
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.tools.fitting import regression
from onnxruntime_ep_amx.tools.fitting.examples import Examples
from tests.serving.servers import listening
from tests.support.declaring import make_bert, save_embedder

WORDS = {"up": "good yes positive", "down": "bad no negative", "flat": "neutral the was"}
LABELS = [*WORDS] * 12
_random = random.Random(0)
TEXTS = [" ".join(_random.choices(WORDS[label].split(), k=6)) for label in LABELS]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("fit")
    options = {"prompts": {"classification": "review : "}, "include_prompt": False}
    save_embedder(root / "embedder", make_bert(root / "bert"), truncate_dim=40, **options)
    return root / "embedder"


def scores(predictions):
    return np.array([[*each.scores.values()] for each in predictions])


def write_csv(rows):
    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def scikit_learn(vectors, targets):
    centred = vectors.astype(float) - vectors.mean(0)
    features = centred / np.sqrt(np.square(centred).sum(1).mean())
    model = LogisticRegression(C=regression.INVERSE_PENALTY, tol=1e-8, max_iter=5000)
    return model.fit(features, targets).predict_proba(features)


def test_the_regression_equals_scikit_learns_in_any_blocks(monkeypatch):
    generator = np.random.default_rng(0)
    targets = generator.choice(7, 301, p=np.arange(1, 8) / 28)
    vectors = np.float32(50 + generator.normal(size=(301, 19)) + np.eye(7, 19)[targets])
    monkeypatch.setattr(regression, "_LOGITS_AT_ONCE", 7 * 100)
    head = regression.fit_head(vectors, targets, 7)
    weights = np.exp(vectors.astype(float) @ head.weights.T + head.bias)
    found = weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(found, scikit_learn(vectors, targets), atol=0.01)


@pytest.mark.parametrize("source", ["checkpoint", "unfused", "int8", "decoder"])
def test_the_folder_gives_the_heads_scores(checkpoint, exported, tmp_path, source):
    model, prompt = checkpoint, "classification"
    if source == "decoder":
        model, prompt = exported("embedder").folder, None
    elif source != "checkpoint":
        options = {"fuse": False} if source == "unfused" else {"weights": "int8"}
        model = amx.export_model(checkpoint, tmp_path / "embedder", **options)
    classifier = amx.fit_classifier(model, TEXTS, LABELS, tmp_path / "out")
    found = classifier.predict(TEXTS)
    expected = scikit_learn(amx.Embedder(model).encode(TEXTS, prompt_name=prompt), LABELS)
    np.testing.assert_allclose(scores(found), expected, atol=0.01)
    assert classifier.labels == sorted(WORDS)
    if source != "unfused":
        assert [classifier.predict(text)[0] for text in TEXTS] == found


def test_the_accuracy_is_of_texts_that_the_head_has_not_seen(checkpoint, tmp_path):
    assert amx.fit_classifier(checkpoint, TEXTS, LABELS, tmp_path).held_out_accuracy > 0.9
    noise = random.Random(0).sample(LABELS, len(LABELS))
    learnt_by_heart = amx.fit_classifier(checkpoint, TEXTS * 5, noise * 5, tmp_path)
    right = [
        it.label == label for it, label in zip(learnt_by_heart.predict(TEXTS), noise, strict=True)
    ]
    assert learnt_by_heart.held_out_accuracy < 0.5 < 0.7 < np.mean(right)


@pytest.mark.parametrize("each", [2, 3, 4])
def test_few_examples_are_held_out_evenly(each):
    examples = Examples(TEXTS[: 3 * each], LABELS[: 3 * each])
    assert [sorted(examples.targets[fold]) for fold in examples.folds()] == [[0, 1, 2]] * each


def test_a_lone_example_is_learnt_and_never_held_out(checkpoint, tmp_path, caplog):
    examples = Examples([*TEXTS, "query"], [*LABELS, "rare"])
    assert "one example, which cannot be tested: 'rare'" in caplog.text
    assert sum(examples.folds()).tolist() == [1] * len(TEXTS) + [0]
    classifier = amx.fit_classifier(checkpoint, TEXTS[:3], pd.Series([7.0, 8, 9]), tmp_path)
    assert [each.label for each in classifier.predict(TEXTS[:3])] == ["7", "8", "9"]
    assert classifier.held_out_accuracy is None


@pytest.mark.parametrize("slip", ["CAFÉ X", "café  x.", "cafe\u0301 x", "\uff43afé x"])
def test_a_slip_in_a_label_makes_no_class(slip):
    examples = Examples(TEXTS[:6], [slip, "café x", "café x", "c", "c++", "c#"])
    assert examples.labels == ["c", "c#", "c++", "café x"]
    assert examples.targets.tolist() == [3, 3, 3, 0, 2, 1]


def test_the_command_needs_no_torch_and_its_folder_serves_everywhere(cli, checkpoint):
    write_csv([*zip(TEXTS, (f" {it}" for it in LABELS), strict=True), ("bad", ""), ("", "up")])
    program = (
        "import sys; sys.modules['torch'] = None; from onnxruntime_ep_amx.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "fit", checkpoint, "--input", "in.csv", "-o", "out"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("Accuracy on 36 held-out texts: ")
    assert "left out: 2" in done.stderr
    (expected,) = amx.fit_classifier(checkpoint, TEXTS, LABELS, "python").predict("good")
    assert amx.Classifier("out").predict("good") == [expected]

    assert f"good\t{expected.label}\t" in cli("classify", "out", "good").out
    write_csv(zip(TEXTS[:6], LABELS, strict=False))
    assert "Accuracy" in cli("verify", "out", "--input", "in.csv", "--label-column", "label").out
    assert "Head" in cli("inspect", "out").out
    with listening(amx.create_app(["out"], threads=1)) as server:
        assert server.post("/predict", inputs="good")[0]["score"] == pytest.approx(expected.score)


@pytest.mark.parametrize(
    ("texts", "labels", "cause"),
    [
        (["a", "b"], ["x"], "2 texts, and 1 labels"),
        (["a", "b"], "xy", "a list of labels"),
        (["a", "b"], ["x", "x "], "two labels or more: all have 'x'"),
        ([], [], "there are none"),
        (["a", "b", "c"], ["x", float("nan"), "y"], "Text 1 has no label"),
        (["a", "b", "c"], pd.array(["x", "y", None]), "Text 2 has no label"),
        (["a", "b"], [["x", "y"], ["x"]], "one label, not a list"),
        (["a", None], ["x", "y"], "Text 1: A text must be a string"),
        (["a"] * 5000, range(5000), "5,000 different labels"),
    ],
)
def test_bad_examples_are_refused(checkpoint, tmp_path, texts, labels, cause):
    with pytest.raises(AmxError, match=cause):
        amx.fit_classifier(checkpoint, texts, labels, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_nothing_else_is_written_over(exported, checkpoint, tmp_path):
    embedder = exported("embedder").folder
    for model, output, cause in [
        (embedder, embedder, "holds the source"),
        (checkpoint, checkpoint, "neither empty nor an exported model"),
        (exported("classifier").folder, tmp_path, "not to embed"),
    ]:
        with pytest.raises(AmxError, match=cause):
            amx.fit_classifier(model, TEXTS, LABELS, output)
