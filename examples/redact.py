"""Write a copy of a text file without the names of people and places.

    python examples/redact.py letter.txt redacted.txt

For a column of a table, use `ort-amx tag MODEL --redact`.
"""

import argparse
from pathlib import Path

import onnxruntime_ep_amx as amx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("input", type=Path, help="UTF-8 text of any length.")
parser.add_argument("output", type=Path, help="A new file.")
arguments = parser.parse_args()

try:
    text = arguments.input.read_bytes().decode()  # As bytes, so that its line ends stay.
except UnicodeError:
    parser.error(f"{arguments.input} is not in UTF-8")
(redacted,) = amx.TokenClassifier("dslim/bert-base-NER").redact([text], labels=["PER", "LOC"])
with arguments.output.open("xb") as file:
    file.write(redacted.encode())
