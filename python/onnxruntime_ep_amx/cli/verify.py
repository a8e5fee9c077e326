from pathlib import Path
from typing import Annotated, Any

from typer import Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.cli.prompting import listed, read_text
from onnxruntime_ep_amx.messages import AmxError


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
    labels: Annotated[
        list[str] | None, Option(metavar="A,B,...", help="Your own, as for classify.")
    ] = None,
    template: Annotated[str | None, Option(metavar="TEXT", help="For those labels.")] = None,
    template_file: options.TemplateFile = None,
    multi_label: Annotated[bool, Option("--multi-label", help="As for classify.")] = False,
    calibrate: Annotated[bool | None, Option(help="As for classify.")] = None,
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
    from onnxruntime_ep_amx.tasks.classify import ClassifySettings, ClassifyTask
    from onnxruntime_ep_amx.text.spellings import spelled
    from onnxruntime_ep_amx.tools.verify import run

    own: dict[str, Any] = {
        "template": read_text("template", template, template_file),
        "multi_label": multi_label or None,
        "calibrate": calibrate,
    }
    own = {name: value for name, value in own.items() if value is not None}
    if labels:
        own["labels"] = tuple(map(spelled, listed(labels)))
        folder = ClassifyTask.locate(model, ClassifySettings(**own), revision)
    elif own:
        raise AmxError(f"--{next(iter(own)).replace('_', '-')} goes with --labels")
    else:
        folder = exported_folder(model, revision=revision)
    reading = (input, column or [], query_column, encoding, quoting, header_line, sheet)
    run.verify(
        folder,
        lambda scoring: scoring.input_spec(*reading),
        label_column=label_column,
        rows=rows,
        tolerance=tolerance,
        checkpoint=checkpoint,
        instruction=instruction,
        prompt_name=prompt_name,
        special_tokens=special_tokens,
        threads=threads,
        as_task=ClassifyTask.NAME if labels else None,
        **own,
    )
