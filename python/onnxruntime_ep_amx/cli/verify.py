from pathlib import Path
from typing import Annotated

from typer import Option

from onnxruntime_ep_amx.cli import options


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
    from onnxruntime_ep_amx.on_demand import exported_folder
    from onnxruntime_ep_amx.tools.verify import run

    reading = (input, column or [], query_column, encoding, quoting, header_line, sheet)
    run.verify(
        exported_folder(model, revision=revision),
        lambda scoring: scoring.input_spec(*reading),
        label_column=label_column,
        rows=rows,
        tolerance=tolerance,
        checkpoint=checkpoint,
        instruction=instruction,
        prompt_name=prompt_name,
        special_tokens=special_tokens,
        threads=threads,
    )
