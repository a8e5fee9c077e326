"""Send tickets to a team, after learning from a few that have been sent already.

    python examples/triage.py tickets.csv

The file has the columns `text` and `team`. The tickets whose team is empty get one.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import onnxruntime_ep_amx as amx

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SURE_ENOUGH = 0.6

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tickets", type=Path)
with parser.parse_args().tickets.open(newline="", encoding="utf-8-sig") as file:
    tickets = list(csv.DictReader(file))
known = [ticket for ticket in tickets if ticket["team"]]
new = [ticket["text"] for ticket in tickets if not ticket["team"]]

with tempfile.TemporaryDirectory() as folder:  # Keep it instead, to serve it or run it on files.
    texts, teams = [it["text"] for it in known], [it["team"] for it in known]
    classifier = amx.fit_classifier(MODEL, texts, teams, folder)
    if (accuracy := classifier.held_out_accuracy) is not None:
        print(f"Right on {accuracy:.0%} of the tickets that it was not shown")
    for text, found in zip(new, classifier.predict(new), strict=True):
        team = found.label if found.score >= SURE_ENOUGH else "(ask a person)"
        print(f"{team:16}{found.score:.2f}  {text!r}")
