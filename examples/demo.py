"""Searches a few answers with an embedder and a reranker, and then turns a small language model
into a sentiment classifier."""

import time
from pathlib import Path

import onnxruntime_ep_amx as amx

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ANSWERS = [
    "A replacement card arrives within five working days.",
    "Freeze a lost or stolen card at once in the app, under Security.",
    "Transfers to other countries take up to three days and cost 0.4%.",
    "If a payment appears twice, one is usually a hold that lapses within a week.",
    "Cash withdrawals are free up to 200 euros a month.",
    "To change your PIN, use any cash machine.",
    "You can close your account once its balance is zero.",
    "Interest on savings is paid on the first of each month.",
]
QUESTIONS = [
    "Someone took my wallet, what do I do about my card?",
    "Why was I charged two times for one coffee?",
    "How long does it take to send money abroad?",
]
SHORTLIST = 3

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).resolve().parents[1] / "build" / "demo"

# The two examples are the same for every text, so a session computes them only once.
TEMPLATE = """\
Review: A dull story, badly told.
Sentiment: negative

Review: Warm, clever and a joy to watch.
Sentiment: positive

Review: {text}
Sentiment:"""
LABELS = {"negative": " negative", "positive": " positive"}

REVIEWS = [
    "A wonderful film: I smiled all the way home.",
    "Two hours of my life that I will never get back.",
    "The cast is superb and the ending is perfect.",
    "The jokes fall flat and the plot makes no sense.",
    "I expected little, and left completely charmed.",
    "Loud, long and painfully boring.",
]


def search() -> None:
    embedder, reranker = amx.Embedder(EMBEDDER), amx.Reranker(RERANKER)
    vectors = embedder.encode(ANSWERS)
    reranker.score("The first run reads the weights.", ANSWERS)

    print(f"\nSearch with MiniLM and a reranker, on {embedder.back_end}")
    for question in QUESTIONS:
        began = time.perf_counter()
        nearest = (vectors @ embedder.encode([question])[0]).argsort()[-SHORTLIST:]
        shortlist = [ANSWERS[index] for index in nearest]
        best = shortlist[reranker.score(question, shortlist).argmax()]
        print(f"{1000 * (time.perf_counter() - began):5.1f} ms  {question}\n{'':10}{best}")


def classify() -> None:
    amx.export_model(MODEL, FOLDER, labels=LABELS, template=TEMPLATE)
    classifier = amx.Classifier(FOLDER)
    classifier.predict(["The first run reads the weights and computes the template's start."])

    print(f"\nSentiment with SmolLM2, on {classifier.back_end}")
    for review in REVIEWS:
        began = time.perf_counter()
        (prediction,) = classifier.predict([review])
        milliseconds = 1000 * (time.perf_counter() - began)
        print(f"{milliseconds:5.1f} ms  {prediction.label:10}{prediction.score:<7.3f}{review}")


if __name__ == "__main__":
    search()
    classify()
