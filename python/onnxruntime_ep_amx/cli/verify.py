from pathlib import Path
from typing import Annotated

from typer import Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.folder import read_manifest
from onnxruntime_ep_amx.jobs.scoring import Scoring
from onnxruntime_ep_amx.messages import AmxError


def verify(
    folder: options.Folder,
    input: Annotated[Path, Option(metavar="FILE", help="Your own texts, as for classify.")],
    column: options.Columns = None,
    query_column: options.QueryColumn = None,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="The true labels, for accuracy.")
    ] = None,
    rows: Annotated[
        int, Option(min=1, metavar="N", help="Compare this many, spread over the file.")
    ] = 200,
    tolerance: Annotated[
        float, Option(min=0, metavar="X", help="The largest score difference that passes.")
    ] = 0.05,
    checkpoint: Annotated[
        str | None, Option(metavar="MODEL", show_default="the one that was exported")
    ] = None,
    encoding: options.Encoding = "utf-8",
    threads: options.Threads = None,
) -> None:
    """Compare an exported model with its checkpoint in transformers, on your texts."""
    from onnxruntime_ep_amx.verify.comparison import compare
    from onnxruntime_ep_amx.verify.report import print_report

    scoring = Scoring(read_manifest(folder).task, folder)
    source = scoring.source(input, column or [], query_column, encoding)
    comparison = compare(scoring, source, label_column, rows, checkpoint, threads)
    print_report(comparison)
    largest = comparison.differences.max()
    if not largest <= tolerance:
        raise AmxError(f"Scores differ by up to {largest:.2g}, past the tolerance of {tolerance:g}")
    print(f"\nEvery score is within the tolerance of {tolerance:g}.")
