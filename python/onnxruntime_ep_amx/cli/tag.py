from typing import Annotated

from typer import Option

from onnxruntime_ep_amx.cli import options


def tag(
    model: options.Model,
    texts: options.Texts = None,
    input: options.Input = None,
    column: options.Column = None,
    output: options.Output = None,
    output_format: options.OutputFormat = None,
    encoding: options.Encoding = "utf-8",
    quoting: options.Quoting = None,
    header_line: options.HeaderLine = None,
    sheet: options.Sheet = None,
    special_tokens: options.SpecialTokens = False,
    resume: options.Resume = False,
    max_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The tokens of one window.", show_default="the export's"),
    ] = None,
    revision: options.Revision = None,
    threads: options.Threads = None,
    ray: options.Ray = None,
) -> None:
    """Find the entities in texts of any length, or in every row of a file."""
    from onnxruntime_ep_amx.cli.texts import score_texts
    from onnxruntime_ep_amx.jobs.run import Destination, Workers
    from onnxruntime_ep_amx.jobs.scoring import Scoring
    from onnxruntime_ep_amx.on_demand import exported_folder

    folder = exported_folder(model, "tag", revision)
    scoring = Scoring("tag", folder, max_tokens, special_tokens=special_tokens)
    columns = [column] if column else []
    source = (
        scoring.source(input, columns, None, encoding, quoting, header_line, sheet)
        if input
        else None
    )
    score_texts(
        scoring, texts, source, Destination(output, output_format, resume), Workers(threads, ray)
    )
