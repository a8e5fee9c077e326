"""Turns a file of support tickets into typed columns.

`python examples/tickets.py [FILE.csv]` reads the columns `subject` and `body`, and writes
tickets.parquet. Without a file it makes up three tickets.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import pyarrow.parquet as pq
from pydantic import BaseModel, Field

# Any chat model will do. This one is quick to fetch, and a larger one is right more often.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = "tickets.parquet"


class Ticket(BaseModel):
    customer: str = Field(max_length=40)
    topic: Literal["billing", "delivery", "login"]
    order: int = Field(ge=0, le=999_999)


# A schema binds the reply, and the model does not see it. These turns show what is wanted. They
# are the same for every row, so they are computed once.
TEMPLATE = "Subject: {subject}\n{body}"
EARLIER = [
    {"role": "system", "content": "Give each ticket's customer, topic and order number as JSON."},
    {"role": "user", "content": "Subject: Password\nI cannot log in to see order 17. Ana Silva"},
    {"role": "assistant", "content": '{"customer": "Ana Silva", "topic": "login", "order": 17}'},
    {"role": "user", "content": "Subject: Parcel\nTom Berg here. Order 5120 has not arrived."},
    {
        "role": "assistant",
        "content": '{"customer": "Tom Berg", "topic": "delivery", "order": 5120}',
    },
    {"role": "user", "content": "Subject: Invoice\nThe bill for order 88 is wrong. Li Wei"},
    {"role": "assistant", "content": '{"customer": "Li Wei", "topic": "billing", "order": 88}'},
]
SAMPLE = [
    ("subject", "body"),
    ("Charged twice", "My bill shows order 4471 twice. Maria Rossi"),
    ("Late parcel", "This is John Okafor. Order 90210 has still not been delivered."),
    ("Locked out", "I cannot log in, and need to change order 312. Yuki Sato"),
]


def extract(tickets: Path) -> None:
    command = [Path(sys.executable).with_name("ort-amx"), "generate", MODEL, "--input", tickets]
    command += ["--conversation", json.dumps(EARLIER), "--template", TEMPLATE]
    command += ["--schema", json.dumps(Ticket.model_json_schema()), "-o", OUTPUT]
    subprocess.run([*map(str, command)], check=True)

    table = pq.read_table(OUTPUT)
    print(table.schema.to_string(show_schema_metadata=False))
    for row in table.drop_columns("body").slice(0, 10).to_pylist():
        print(row)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        sample = Path(folder, "tickets.csv")
        with sample.open("w", newline="") as file:
            csv.writer(file).writerows(SAMPLE)
        extract(Path(sys.argv[1]) if sys.argv[1:] else sample)
