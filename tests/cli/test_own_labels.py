"""Labels of one's own on each kind of model: against other libraries, in jobs and in a server."""

import csv
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import transformers
from huggingface_hub import InferenceClient

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model
from tests.serving.servers import listening
from tests.support.declaring import CONVERSATION, TEXTS, make_bert, save_embedder
from tests.support.folders import Exported
from tests.support.generating import language_model  # noqa: F401

LABELS = ["good movie", "bad", "neutral {}", "no"]
KINDS = ["language", "nli", "embedder"]


@pytest.fixture(scope="module")
def models(tmp_path_factory, language_model):  # noqa: F811
    """Unfused, and so in float32. Texts are cut at 64 tokens."""
    root = tmp_path_factory.mktemp("own_labels")
    classes = dict(enumerate(["CONTRADICTION", "ENTAILMENT", "NEUTRAL"]))
    make_bert(root / "nli", "score", id2label=classes, label2id={v: k for k, v in classes.items()})
    prompts = {"query": "query : ", "document": "document : "}
    save_embedder(root / "embedder", make_bert(root / "bert"), prompts=prompts, truncate_dim=40)
    return {"language": language_model(weights="fp32")} | {
        kind: Exported(
            root / kind,
            amx.export_model(root / kind, root / f"{kind}_out", fuse=False, max_tokens=64),
        )
        for kind in ("nli", "embedder")
    }


@pytest.fixture(scope="module")
def server(models):
    arguments = [f"{kind}={models[kind].folder}" for kind in reversed(KINDS)]
    with listening(amx.create_app(arguments, threads=1, max_texts=32)) as client:
        yield client


@pytest.fixture
def rows_run(monkeypatch):
    """The size of each round of a model that has no whole vocabulary."""
    sizes, run = [], Model.run
    monkeypatch.setattr(Model, "run", lambda *it: sizes.append(len(it[1])) or run(*it))
    return sizes


def table(predictions, field="scores"):
    return np.array([[*getattr(each, field).values()] for each in predictions])


@pytest.mark.parametrize("multi_label", [False, True])
def test_an_nli_model_equals_the_pipeline(models, multi_label):
    checkpoint, folder = models["nli"]
    pipeline = transformers.pipeline("zero-shot-classification", str(checkpoint), device="cpu")
    pipeline.tokenizer.model_max_length = 64
    found = amx.Classifier(folder, labels=LABELS, multi_label=multi_label).predict(TEXTS)
    for ours, theirs in zip(found, pipeline(TEXTS, LABELS, multi_label=multi_label), strict=True):
        expected = dict(zip(theirs["labels"], theirs["scores"], strict=True))
        assert ours.scores == pytest.approx(expected, abs=1e-5)
    assert [each.truncated for each in found] == [False, False, False, True]


def test_an_embedder_computes_its_labels_once(models, rows_run):
    classifier = amx.Classifier(models["embedder"].folder, labels=LABELS, multi_label=True)
    cosines = np.concatenate([table(classifier.predict(it)) for it in (TEXTS[:3], TEXTS[3:])])
    assert rows_run == [len(LABELS), 3, 1]
    embedder = amx.Embedder(models["embedder"].folder)
    expected = embedder.encode_query(TEXTS) @ embedder.encode_document(LABELS).T
    np.testing.assert_allclose(cosines, expected, atol=1e-5)


def test_a_language_model_loses_its_prior_with_over_two_labels(models):
    def logits(labels, texts, **settings):
        classifier = amx.Classifier(models["language"].folder, labels=labels, **settings)
        return table(classifier.predict(texts), "logits")

    default = "Someone writes: {text}\nThe topic is "
    raw = logits(LABELS, [*TEXTS, "", "N/A", "[MASK]"], template=default, calibrate=False)
    np.testing.assert_allclose(logits(LABELS, TEXTS), raw[:-3] - raw[-3:].mean(0), atol=1e-4)
    two = LABELS[:2]
    np.testing.assert_array_equal(logits(two, TEXTS), logits(two, TEXTS, calibrate=False))


def test_priors_are_computed_once_for_each_instruction(models):
    settings = {"labels": LABELS, "template": "{instruction} {text}\n"}
    classifier = amx.Classifier(models["language"].folder, **settings)
    rounds, run = [], classifier._task.run
    classifier._task.run = lambda rows, keep: rounds.append(len(rows)) or run(rows, keep)
    *_, last = (classifier.predict(TEXTS[:2], it) for it in ("yes", "no", "yes", "no"))
    assert rounds == [3, 2, 3, 2, 2, 2]
    assert last == amx.Classifier(models["language"].folder, **settings).predict(TEXTS[:2], "no")


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_picks_its_method_and_a_text_its_bits(models, kind):
    classifier = amx.Classifier(models[kind].checkpoint, labels=LABELS, threads=1)
    together = classifier.predict(TEXTS)
    copy = pickle.loads(pickle.dumps(classifier))
    assert [copy.predict(text)[0] for text in TEXTS] == together
    assert (classifier.labels, classifier.predict([])) == (LABELS, [])
    exact = amx.Classifier(models[kind].folder, labels=LABELS).predict(TEXTS[:3])
    np.testing.assert_allclose(table(together[:3]), table(exact), atol=0.05)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("language", []),
        ("language", ["--template", "Review {text}:", "--multi-label"]),
        ("language", ["--no-calibrate"]),
        ("nli", ["--template", "it was {label} {}"]),
        ("nli", ["--multi-label"]),
        ("embedder", []),
        ("embedder", ["--template", "the {label}", "--multi-label"]),
    ],
)
def test_verify(cli, models, kind, flags):
    texts = [*TEXTS, *[CONVERSATION] * (kind == "language")]
    rows = (json.dumps({"text": text, "truth": "bad"}) for text in texts)
    Path("in.jsonl").write_text("\n".join(rows))
    labels = [f"--labels={each}" for each in ("up=good movie", "up=yes", "bad", "neutral")]
    reading = "--input", "in.jsonl", "--label-column", "truth", "--tolerance", "1e-4"
    assert "Accuracy" in cli("verify", models[kind].folder, *reading, *labels, *flags).out


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_and_the_server_give_the_scores_of_the_class(cli, models, server, kind):
    folder, texts = models[kind].folder, TEXTS[:3]
    expected = amx.Classifier(folder, labels=LABELS, multi_label=True).predict(texts)
    Path("in.txt").write_text("\n".join(texts))
    flags = "--labels", ",".join(LABELS), "--multi-label", "--scores"
    cli("classify", folder, "--input", "in.txt", "-o", "out.csv", *flags)
    rows = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    written = [[float(row[f"score_{label}"]) for label in LABELS] for row in rows]
    np.testing.assert_allclose(written, table(expected), atol=1e-5)

    body = {"inputs": [[text] for text in texts], "labels": LABELS, "multi_label": True}
    served = server.post(f"/models/{kind}/predict", **body)
    for ranked, prediction in zip(served, expected, strict=True):
        scores = {it["label"]: it["score"] for it in ranked}
        assert scores == pytest.approx(prediction.scores, abs=1e-5)


def test_huggingface_hub_gives_an_nli_model_its_hypothesis(models, server):
    client = InferenceClient(f"{server.url}/models/nli", provider="hf-inference", token="unused")
    options = {"hypothesis_template": "it was {}", "multi_label": True}
    found = client.zero_shot_classification(TEXTS[0], LABELS, **options)
    own = {"labels": LABELS, "template": "it was {label}", "multi_label": True}
    (expected,) = amx.Classifier(models["nli"].folder, **own).predict(TEXTS[0])
    assert {it.label: it.score for it in found} == pytest.approx(expected.scores, abs=1e-5)


def test_labels_without_a_models_name_go_to_the_language_model(server):
    body = {"inputs": "good", "labels": LABELS}
    assert server.post("/predict", **body) == server.post("/models/language/predict", **body)


def test_the_server_bounds_pairs_and_sentences(server):
    reply = server.ask("/models/nli/predict", {"inputs": [["a"]] * 9, "labels": LABELS})
    assert (reply.status, "max_texts" in reply.body["error"]) == (413, True)
    body = {"inputs": "a", "labels": [*map(str, range(200))], "template": "{label}" + " no" * 20}
    assert server.ask("/models/embedder/predict", body).status == 413


def test_a_cache_key_keeps_its_labels_to_itself(server, rows_run):
    for key in ("one", "one", "other", None):
        server.post("/models/embedder/predict", inputs="a", labels=[*"xyz"], prompt_cache_key=key)
    assert rows_run == [3, 1, 1, 3, 1, 3, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_one_label_is_scored_only_on_its_own(models, kind):
    with pytest.raises(AmxError, match="or set multi_label"):
        amx.Classifier(models[kind].folder, labels=["bad"])
    alone, among = (
        amx.Classifier(models[kind].folder, labels=labels, multi_label=True).predict("good")[0]
        for labels in (["bad"], ["yes", "bad"])
    )
    assert alone.score == pytest.approx(among.scores["bad"], abs=1e-5)


@pytest.mark.parametrize("kind", ["nli", "embedder"])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"labels": ["a", "b", "a"]}, "given twice"),
        ({"labels": {"a": "x", "b": "x"}}, "both spelled 'x'"),
        ({"labels": ["a", "no " * 64]}, "The label 'no no"),
        ({"template": "It is {}"}, "must hold {label}"),
        ({"template": "{text} is {label}"}, "no {text}"),
        ({"calibrate": True}, "is for a language model"),
        ({"labels": None, "multi_label": True}, "need labels"),
    ],
)
def test_what_makes_no_classifier_is_refused(models, kind, settings, cause):
    with pytest.raises(AmxError, match=cause):
        amx.Classifier(models[kind].folder, **{"labels": LABELS} | settings)


@pytest.mark.parametrize("classes", [1, 3])
def test_another_model_takes_no_labels(tmp_path, classes):
    make_bert(tmp_path, "score", num_labels=classes)
    with pytest.raises(AmxError, match="are for a language model, an NLI model or an embedder"):
        amx.Classifier(tmp_path, labels=LABELS)


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_input_is_named(models, kind):
    first = CONVERSATION if kind == "language" else "good"
    with pytest.raises(AmxError, match="one text") as raised:
        amx.Classifier(models[kind].folder, labels=LABELS).predict([first, "a", ("a", "pair")])
    assert raised.value.index == 2
