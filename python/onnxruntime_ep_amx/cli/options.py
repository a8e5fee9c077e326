"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.jobs import formats

Model = Annotated[
    str, Argument(metavar="MODEL", help="An exported folder, or a checkpoint's folder or hub name.")
]
Revision = Annotated[
    str | None,
    Option(
        metavar="REF",
        help="A hub model's branch, tag or commit.",
        show_default="the one that was first used",
    ),
]
OutputFolder = Annotated[
    Path, Option("--output", "-o", metavar="DIR", help="The folder to write or replace.")
]
Weights = Annotated[
    str, Option(metavar="bf16|int8|int4", help="Fewer bits are less exact: check with verify.")
]
Input = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="CSV, TSV, JSON Lines, Parquet, Excel or lines; a folder or pattern; - is stdin.",
    ),
]
Columns = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="The column of texts; twice for pairs.", show_default="text"),
]
Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", help="A .csv, .tsv, .jsonl, .parquet or .xlsx file."),
]
Keep = Annotated[
    list[str] | None,
    Option(metavar="A,B,...", help="The only columns of the input to write beside the results."),
]
Encoding = Annotated[str, Option(metavar="NAME", help="The input's encoding.")]
Quoting = Annotated[
    formats.Quoting | None, Option(help="What quotation marks mean in a CSV or TSV input.")
]
HeaderLine = Annotated[
    int | None, Option(min=1, metavar="N", help="The line or row of a table's header.")
]
Sheet = Annotated[
    str | None,
    Option(metavar="NAME", help="A workbook's sheet.", show_default="the one with the column"),
]
OutputFormat = Annotated[
    formats.Format | None, Option(metavar="csv|tsv|jsonl", help="For standard output.")
]
SpecialTokens = Annotated[
    bool, Option("--special-tokens", help="Let texts that you have formatted spell special tokens.")
]
Resume = Annotated[bool, Option("--resume", help="Continue an interrupted job.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run the job on a Ray cluster.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", show_default="the CPUs allowed")]
MaxTokens = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="The most of a text, or of a window of it.",
        show_default="the export's",
    ),
]
KvCacheMb = Annotated[
    float | None,
    Option(
        min=0,
        metavar="N",
        help="The most memory for a causal model's key-value cache. 0 turns it off.",
        show_default="a quarter of the memory allowed, up to 2048",
    ),
]
Instruction = Annotated[
    str | None,
    Option(metavar="TEXT", help="For the template's {instruction}: the task, or what to retrieve."),
]
QueryColumn = Annotated[
    str | None, Option(metavar="NAME", help="A reranker's column of queries.", show_default="query")
]
Template = Annotated[
    str | None, Option(metavar="TEXT", help="A prompt with {text}, or {query} and {document}.")
]
TemplateFile = Annotated[
    Path | None, Option(metavar="FILE", help="The template, to the last character.")
]
