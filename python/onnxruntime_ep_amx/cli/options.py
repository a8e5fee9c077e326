"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Folder = Annotated[Path, Argument(metavar="DIR", help="An exported model.")]
OutputFolder = Annotated[
    Path, Option("--output", "-o", metavar="DIR", help="The folder to write or replace.")
]
Weights = Annotated[
    str, Option(metavar="bf16|int8", help="int8 is smaller and less exact: check it with verify.")
]
Texts = Annotated[list[str] | None, Argument(metavar="TEXT", show_default=False)]
Input = Annotated[
    Path | None,
    Option(metavar="FILE", help="CSV, TSV, JSON Lines, Parquet or plain lines; - is stdin."),
]
Column = Annotated[
    str | None, Option(metavar="NAME", help="The column of texts.", show_default="text")
]
Columns = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="The column of texts; twice for pairs.", show_default="text"),
]
Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", help="A .csv, .tsv, .jsonl or .parquet file."),
]
Encoding = Annotated[str, Option(metavar="NAME", help="The input's encoding.")]
Resume = Annotated[bool, Option("--resume", help="Continue an interrupted job.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run the job on a Ray cluster.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", show_default="the CPUs allowed")]
MaxTokens = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Cut texts to fit this many.", show_default="the export's"),
]
Instruction = Annotated[str | None, Option(metavar="TEXT", help="What to retrieve.")]
QueryColumn = Annotated[
    str | None, Option(metavar="NAME", help="A reranker's column of queries.", show_default="query")
]
