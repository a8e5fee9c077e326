"""A language model as a classifier, against each label's own pass through transformers."""

import tracemalloc

import numpy as np
import pytest
import torch
import transformers

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running import batching
from onnxruntime_ep_amx.running.zero_shot import LabelTree
from onnxruntime_ep_amx.text.spellings import continuations
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer
from tests.support.checkpoints import VOCAB_SIZE, make_tokenizer
from tests.support.generating import all_logits
from tests.support.reference import load_reference

TEMPLATE = "<|im_start|>Review: {text}\nSentiment:"
TEXTS = ["the movie was good", "Café 語", "no " * 50]
LABELS = {"up": [" good movie", " good yes", " positive"], "down": " bad movie was", "?": " né"}


@pytest.fixture(scope="module")
def log_probability(language_model):
    """Of a spelling after a prompt, where no token spans both."""
    reference, tokenizer = load_reference(language_model().checkpoint), make_tokenizer()

    def of(prompt, spelling):
        before, after = tokenizer([prompt, spelling]).input_ids
        logits = torch.tensor(all_logits(reference, before + after)[len(before) - 1 : -1])
        return float(logits.log_softmax(1)[range(len(after)), after].sum())

    return of


@pytest.fixture
def classifier(language_model):
    def make(template=TEMPLATE, labels=LABELS, weights="fp32"):
        folder = language_model(weights=weights).folder
        return amx.Classifier(folder, template=template, labels=labels, threads=1, calibrate=False)

    return make


def logits_of(predictions):
    return np.array([[*each.logits.values()] for each in predictions])


def test_a_label_scores_the_probability_of_its_spellings(classifier, log_probability):
    spellings = [its if isinstance(its, list) else [its] for its in LABELS.values()]
    for text, prediction in zip(TEXTS, classifier().predict(TEXTS), strict=True):
        prompt = TEMPLATE.format(text=text)
        own = [sum(np.exp(log_probability(prompt, each)) for each in its) for its in spellings]
        assert list(prediction.scores) == list(LABELS)
        np.testing.assert_allclose([*prediction.logits.values()], np.log(own), atol=1e-4)
        np.testing.assert_allclose([*prediction.scores.values()], own / sum(own), rtol=2e-4)


def test_a_label_after_a_colon_also_counts_with_a_space(classifier, log_probability):
    prompt, names = TEMPLATE.format(text=TEXTS[0]), ["good", "bad"]
    expected = [np.logaddexp(*(log_probability(prompt, s + it) for s in ("", " "))) for it in names]
    np.testing.assert_allclose(
        logits_of(classifier(labels=names).predict(TEXTS[0]))[0], expected, atol=1e-4
    )
    apart = classifier(labels={"glued": "good", "spaced": " good"}).predict(TEXTS[0])
    expected = [log_probability(prompt, each) for each in ("good", " good")]
    np.testing.assert_allclose(logits_of(apart)[0], expected, atol=1e-4)


def test_all_labels_take_one_run_and_each_node_of_their_tree_once(classifier, runs):
    expected = logits_of(classifier().predict(TEXTS))
    runs.clear()
    fused = logits_of(classifier(weights="bf16").predict(TEXTS))
    inner_nodes = 1 + 1 + 2 + len(make_tokenizer()(" né").input_ids) - 1
    assert [feed["logits_mask"].sum() for feed in runs] == [len(TEXTS) * inner_nodes]
    np.testing.assert_allclose(fused, expected, rtol=0.01)


def test_a_template_is_computed_once_for_all_calls(classifier):
    policy, tokenizer = "no " * 70 + "\n", make_tokenizer()
    labels = {"up": " good movie was", "down": " good movie yes", "?": " bad"}
    judge = classifier(policy + "{text}", labels, "bf16")

    def computed(text):
        before = judge._model.cache.stats().missed_tokens
        judge.predict(text)
        return judge._model.cache.stats().missed_tokens - before

    assert computed("yes") == len(tokenizer(policy + "yes good movie").input_ids)
    assert computed("no") == len(tokenizer("no good movie").input_ids)


def test_a_large_batch_is_split_to_bound_its_logits(classifier, runs, monkeypatch):
    expected = logits_of(classifier(weights="bf16").predict(TEXTS))
    runs.clear()
    monkeypatch.setattr(batching, "_MOST_LOGITS", 4 * VOCAB_SIZE)
    np.testing.assert_array_equal(logits_of(classifier(weights="bf16").predict(TEXTS)), expected)
    assert max(feed["logits_mask"].sum() for feed in runs) <= 4


def test_a_long_label_runs_in_pieces(classifier, log_probability, runs, monkeypatch):
    monkeypatch.setattr(batching, "_MOST_LOGITS", 128 * VOCAB_SIZE)
    labels = {"long": " no" * 300, "fork": " no" * 200 + " yes", "short": " bad"}
    (prediction,) = classifier("{text}", labels).predict("good")
    expected = [log_probability("good", each) for each in labels.values()]
    assert [*prediction.logits.values()] == pytest.approx(expected, 1e-5)
    marks = [feed["logits_mask"].sum() for feed in runs]
    assert (sum(marks), max(marks)) == (300, 128)


def test_a_tree_takes_memory_in_proportion_to_its_labels():
    tracemalloc.start()
    tree = LabelTree(0, {(0,) * 8000: "a", (1,): "b"})
    found = tree.log_probabilities(iter(np.zeros((8000, 2), np.float32)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == pytest.approx({"a": -8000 * np.log(2), "b": -np.log(2)})
    assert peak < 300 * 8000


def test_a_label_that_starts_another_leaves_it_its_share():
    tree = LabelTree(0, {(0,): "a", (0, 0): "aa", (0, 0, 1): "aab", (1,): "b", (1, 1): "b"})
    nodes = [[0.8, 0.2], [0.9, 0.1], [0.25, 0.75], [0.5, 0.5]]
    found = tree.log_probabilities(iter(np.log(np.float32(nodes))))
    expected = {"a": 0.08, "aa": 0.18, "aab": 0.54, "b": 0.2}
    assert {name: np.exp(each) for name, each in found.items()} == pytest.approx(expected, 1e-5)


def test_a_space_may_end_the_template_or_start_the_labels(classifier):
    names = np.array(["good", "bad movie"])  # As a table's column gives them.
    before = classifier(TEMPLATE + " ", names).predict(TEXTS)
    assert before == classifier(labels={name: f" {name}" for name in names}).predict(TEXTS)


def test_a_label_may_continue_the_texts_own_last_word(classifier, log_probability):
    (prediction,) = classifier("{text}", ["ie", "ie was"]).predict(["the mov"])
    assert prediction.logits["ie was"] == pytest.approx(log_probability("the", " movie was"), 1e-5)


def test_sentencepiece_gives_a_label_no_space_of_its_own():
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", ":", "b", "▁a", "▁b"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    llama = transformers.LlamaTokenizer(vocabulary, [("▁", "a"), ("▁", "b")]).backend_tokenizer
    tokenizer = TextTokenizer(llama, special_tokens=False, never_special=False)
    found = continuations(tokenizer, [7, 5], {"glued": ["b"], "spaced": [" b"]})
    assert found == (0, {(6,): "glued", (8,): "spaced"})


def test_a_conversation_gets_the_start_of_the_answer(classifier, log_probability):
    (prediction,) = classifier(None, ["yes", "no"]).predict([{"role": "user", "content": "good?"}])
    prompt = "<|im_start|>user\ngood?<|im_end|>\n<|im_start|>assistant\n"
    assert prediction.logits["no"] == pytest.approx(log_probability(prompt, "no"), 1e-5)


def test_a_long_text_leaves_room_for_the_labels(classifier):
    (prediction,) = classifier(weights="bf16").predict([" no" * 2000])
    assert prediction.truncated


def test_a_checkpoint_and_an_export_with_long_labels_give_the_same(language_model, tmp_path):
    checkpoint, labels = language_model().checkpoint, {"up": " good movie", "down": " bad"}
    folder = amx.export_model(checkpoint, tmp_path / "out", template=TEMPLATE, labels=labels)
    expected = amx.Classifier(checkpoint, template=TEMPLATE, labels=labels).predict(TEXTS)
    assert amx.Classifier(folder).predict(TEXTS) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": None}, "give labels"),
        ({"labels": ["a"]}, "two labels or more"),
        ({"labels": ["a", "", "b"]}, "name is empty"),
        ({"labels": ["a", "b" * 1024]}, "at most 1,023 bytes"),
        ({"labels": "a,b"}, "list of names"),
        ({"labels": ["a", "b", "a"]}, "twice"),
        ({"labels": {"a": "", "b": "b"}}, "no empty one"),
        ({"labels": {"a": ["x", "y"], "b": "y"}}, "both spelled 'y'"),
        ({"template": "no place"}, "{text}"),
        ({"template": 3}, "must be a string"),
    ],
)
def test_what_makes_no_classifier_is_refused(classifier, options, cause):
    with pytest.raises(AmxError, match=cause):
        classifier(**options)
