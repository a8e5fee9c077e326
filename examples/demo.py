"""Turns a small language model into a sentiment classifier, and labels a few reviews with it."""

import os
import time
from pathlib import Path

import onnxruntime_ep_amx as amx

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


def main() -> None:
    amx.export_model(MODEL, FOLDER, labels=LABELS, template=TEMPLATE)
    classifier = amx.Classifier(FOLDER)
    classifier.predict(["The first run reads the weights and computes the template's start."])
    back_end = os.getenv("ORT_AMX_ISA") or amx.available_isas()[0]

    print(f"\n{'label':10}{'score':7}{'back end':10}{'time':>8}  review")
    for review in REVIEWS:
        began = time.perf_counter()
        (prediction,) = classifier.predict([review])
        milliseconds = 1000 * (time.perf_counter() - began)
        result = f"{prediction.label:10}{prediction.score:<7.3f}{back_end:10}"
        print(f"{result}{milliseconds:5.1f} ms  {review}")


if __name__ == "__main__":
    main()
