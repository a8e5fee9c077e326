import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from tests.support.folders import SENTIMENT
from tests.support.reference import load_reference, reference_embeddings, reference_logits

TEXTS = ["the movie was good", "bad", "Review: neutral, 語 {text}", "the movie was bad " * 9]

# Unfused graphs and transformers both compute in fp32, and differ by the order of their sums. The
# fused ones' arithmetic is bounded in tests/models; here it need only tell prompts apart.
both_graphs = pytest.mark.parametrize(("fuse", "tolerance"), [(False, 1e-5), (True, 2e-2)])


def tokenize(checkpoint, *sequences):
    return transformers.AutoTokenizer.from_pretrained(checkpoint)(*sequences)["input_ids"]


def token_logits(checkpoint, prompts, tokens):
    ids = [token for (token,) in tokenize(checkpoint, tokens)]
    rows = tokenize(checkpoint, prompts)
    return torch.tensor(reference_logits(load_reference(checkpoint), rows, ids))


@both_graphs
@pytest.mark.parametrize("name", ["classifier", "multi_label", "regression", "one_logit"])
def test_scores_are_those_of_the_transformers_pipeline(exported, name, fuse, tolerance):
    checkpoint, folder = exported(name, fuse)
    pipeline = transformers.pipeline("text-classification", str(checkpoint), dtype=torch.float32)
    pairs = [(text, "good") for text in TEXTS]
    inputs = pairs if name == "one_logit" else TEXTS + pairs
    for item, prediction in zip(inputs, amx.Classifier(folder).predict(inputs), strict=True):
        item = item if isinstance(item, str) else {"text": item[0], "text_pair": item[1]}
        expected = {each["label"]: each["score"] for each in pipeline(item, top_k=None)}
        assert prediction.scores == pytest.approx(expected, abs=tolerance)
        raw = pipeline(item, top_k=None, function_to_apply="none")
        logits = {each["label"]: each["score"] for each in raw}
        assert prediction.logits == pytest.approx(logits, abs=2 * tolerance)
        assert prediction.score == prediction.scores[prediction.label]
        assert prediction.score == max(prediction.scores.values())


@both_graphs
def test_a_prompted_classifier_scores_its_label_tokens(exported, fuse, tolerance):
    checkpoint, folder = exported("prompted", fuse)
    prompts = [SENTIMENT.replace("{text}", text) for text in TEXTS]
    expected = token_logits(checkpoint, prompts, [" negative", " positive"]).softmax(1)
    scores = [each.scores for each in amx.Classifier(folder).predict(TEXTS)]
    actual = [[each["negative"], each["positive"]] for each in scores]
    np.testing.assert_allclose(actual, expected, atol=tolerance)


@both_graphs
@pytest.mark.parametrize("instruction", [None, "Find reviews"])
def test_a_reranker_follows_the_published_usage(exported, instruction, fuse, tolerance):
    checkpoint, folder = exported("reranker", fuse)
    web = "Given a web search query, retrieve relevant passages that answer the query"
    prompts = [
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: {instruction or web}\n<Query>: good?\n<Document>: {text}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        for text in TEXTS
    ]
    expected = token_logits(checkpoint, prompts, ["no", "yes"]).softmax(1)[:, 1]
    scores = amx.Reranker(folder).score("good?", TEXTS, instruction)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, expected, atol=tolerance)


@both_graphs
def test_a_reranker_with_one_logit_scores_its_sigmoid(exported, fuse, tolerance):
    checkpoint, folder = exported("one_logit", fuse)
    rows = tokenize(checkpoint, ["good?"] * len(TEXTS), TEXTS)
    expected = torch.tensor(reference_logits(load_reference(checkpoint), rows)).sigmoid()[:, 0]
    np.testing.assert_allclose(amx.Reranker(folder).score("good?", TEXTS), expected, atol=tolerance)


@both_graphs
@pytest.mark.parametrize(("instruction", "dimensions"), [(None, None), ("Find reviews", 32)])
def test_an_embedder_pools_its_closing_token_though_it_is_the_pad_id(
    exported, instruction, dimensions, fuse, tolerance
):
    checkpoint, folder = exported("embedder", fuse)
    prompts = [(instruction or "") + text for text in TEXTS]
    model, rows = load_reference(checkpoint), tokenize(checkpoint, prompts)
    assert {row[-1] for row in rows} == {model.config.pad_token_id}
    expected = reference_embeddings(model, rows)[:, :dimensions]
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    vectors = amx.Embedder(folder).encode(TEXTS, instruction, dimensions)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, expected, atol=tolerance)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)


@pytest.mark.parametrize("name", ["classifier", "prompted"])
def test_a_text_gets_the_same_bits_alone_in_any_batch_and_on_any_thread(exported, name, isa):
    classifier = amx.Classifier(exported(name).folder)
    texts = ["", *(f"the movie was {index} " + "good " * (index % 70) for index in range(150))]
    with ThreadPoolExecutor(3) as pool:
        alone = [prediction for (prediction,) in pool.map(classifier.predict, texts)]
    assert classifier.predict(iter(texts)) == alone


def test_a_cut_is_reported(exported, capsys):
    texts = ["good", "good " * 600]
    folder = exported("prompted").folder
    predictions = amx.Classifier(folder, max_tokens=512).predict(texts)
    assert [each.truncated for each in predictions] == [False, True]
    assert not amx.Classifier(folder, max_tokens=1000).predict(texts)[1].truncated
    assert capsys.readouterr().err.count("1 of 2 texts were truncated") == 1
    amx.Embedder(exported("embedder").folder, max_tokens=8).encode(texts * 300)  # In many batches.
    amx.Reranker(exported("one_logit").folder, max_tokens=8).score("good", texts * 300)
    assert capsys.readouterr().err.count("300 of 600 texts were truncated to 8 tokens") == 2


def test_a_job_warns_once_and_not_for_each_batch(exported, caplog):
    texts = np.array(["good", "good <|im_end|>" * 20])
    names = {amx.Classifier: "classifier", amx.Reranker: "one_logit", amx.Embedder: "embedder"}
    for kind, name in names.items():
        actor = kind(exported(name).folder, max_tokens=16)
        caplog.clear()
        for _ in range(3):
            actor({"text": texts, "query": texts[:1].repeat(2), "document": texts})
        assert len(caplog.records) == 2  # The other is about the special token.
        assert caplog.text.count("1 of 2 texts were truncated to 16 tokens") == 1


def test_a_class_says_what_it_has_loaded(exported, isa):
    classifier = amx.Classifier(model=exported("classifier").folder, max_tokens=99)
    assert classifier.labels == ["negative", "neutral", "positive"]
    assert (classifier.max_tokens, classifier.back_end) == (99, isa)
    assert repr(classifier).endswith(f"3 labels, up to 99 tokens, on {isa}>")


def test_no_texts_give_no_results(exported):
    assert amx.Classifier(exported("classifier").folder).predict([]) == []
    assert amx.Reranker(exported("reranker").folder).score("q", []).shape == (0,)
    assert amx.Embedder(exported("embedder").folder).encode([], dimensions=8).shape == (0, 8)


@pytest.mark.parametrize(
    ("name", "use", "message"),
    [
        ("embedder", amx.Classifier, "exported to embed, not to classify"),
        ("classifier", amx.Embedder, "--task embed"),
        ("classifier", amx.Reranker, "one or two labels"),
        ("classifier", lambda folder: amx.Classifier(folder, threads=0), "at least 1"),
        ("classifier", lambda folder: amx.Classifier(folder, max_tokens=5000), "limit is 1024"),
        ("classifier", lambda folder: amx.Classifier(folder).predict([3.5]), "not float"),
        (
            "classifier",
            lambda folder: amx.Classifier(folder).predict({"text": ["a"]}),
            "whole dict",
        ),
        ("embedder", lambda folder: amx.Embedder(folder).encode({"text": ["a"]}), "whole dict"),
        ("classifier", lambda folder: amx.Classifier(folder / "none"), "There is no folder"),
        ("embedder", lambda folder: amx.Embedder(folder).encode("a", dimensions=73), "1 to 72"),
    ],
)
def test_misuse_is_named(exported, name, use, message):
    with pytest.raises(AmxError, match=message):
        use(exported(name).folder)


def test_serving_imports_nothing_heavy(exported):
    script = """if True:
        import sys, onnxruntime_ep_amx as amx, onnxruntime_ep_amx.cli
        amx.Classifier(sys.argv[1]).predict(["good"])
        print({"onnx", "onnxscript", "pyarrow", "ray", "torch", "transformers"} & set(sys.modules))
    """
    command = [sys.executable, "-c", script, exported("classifier").folder]
    assert subprocess.check_output(command, text=True) == "set()\n"
