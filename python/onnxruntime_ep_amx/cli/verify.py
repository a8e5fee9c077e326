from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.stored.folder import read_manifest

if TYPE_CHECKING:
    from onnxruntime_ep_amx.jobs.input_files import InputSpec


def verify(
    model: options.Model,
    input: Annotated[Path, Option(metavar="FILE", help="Your own texts, as for classify.")],
    column: options.Columns = None,
    query_column: options.QueryColumn = None,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="The true labels, for accuracy.")
    ] = None,
    rows: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Compare this many, spread over the file.",
            show_default="200, or 20 to generate",
        ),
    ] = None,
    tolerance: Annotated[
        float, Option(min=0, metavar="X", help="The largest score difference that passes.")
    ] = 0.05,
    checkpoint: Annotated[
        str | None, Option(metavar="MODEL", show_default="the one that was exported")
    ] = None,
    instruction: options.Instruction = None,
    prompt_name: Annotated[
        str | None, Option(metavar="NAME", help="One of the checkpoint's prompts.")
    ] = None,
    special_tokens: options.SpecialTokens = False,
    encoding: options.Encoding = "utf-8",
    quoting: options.Quoting = None,
    header_line: options.HeaderLine = None,
    sheet: options.Sheet = None,
    revision: options.Revision = None,
    threads: options.Threads = None,
) -> None:
    """Compare an exported model with its checkpoint in its own library, on your texts."""
    from onnxruntime_ep_amx.jobs.scoring import Scoring
    from onnxruntime_ep_amx.on_demand import exported_folder
    from onnxruntime_ep_amx.text.encoding import special_tokens_warning
    from onnxruntime_ep_amx.tools.verify.comparison import compare, tokenized_differently
    from onnxruntime_ep_amx.tools.verify.report import print_report

    folder = exported_folder(model, revision=revision)
    scoring_to = partial(
        Scoring.of,
        model=folder,
        instruction=instruction,
        prompt_name=prompt_name,
        special_tokens=special_tokens,
        threads=threads,
    )
    scoring = scoring_to(task := read_manifest(folder).task)
    reading = (input, column or [], query_column, encoding, quoting, header_line, sheet)
    spec = scoring.input_spec(*reading)
    if task == "rerank" and query_column is None and input.is_file() and not _fits(spec):
        # A checkpoint with one logit is exported to rerank, and may be meant to score one text.
        classifying = scoring_to("classify")
        if _fits(texts := classifying.input_spec(*reading)):
            scoring, spec = classifying, texts
    rows = rows or (20 if task == "generate" else 200)
    comparison = compare(scoring, spec, label_column, rows, checkpoint)
    print_report(comparison)
    if spelling := sum(row.spells_special for row in comparison.encoded):
        log.warning(special_tokens_warning(spelling, len(comparison.rows)))
    if different := len(tokenized_differently(comparison)):
        raise AmxError(f"The token ids differ in {different:,} of {len(comparison.rows):,} rows")
    largest = comparison.differences.max()
    if not largest <= tolerance:
        raise AmxError(f"Scores differ by up to {largest:.2g}, past the tolerance of {tolerance:g}")
    print(f"\nEvery score is within the tolerance of {tolerance:g}.")


def _fits(spec: "InputSpec") -> bool:
    """Whether the file has the columns."""
    from onnxruntime_ep_amx.jobs.reading import open_table

    try:
        with open_table(spec):
            return len(spec.columns) <= 2
    except AmxError:
        return False
