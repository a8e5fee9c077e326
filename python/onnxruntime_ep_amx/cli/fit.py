from pathlib import Path
from typing import Annotated

from typer import Option

from onnxruntime_ep_amx.cli import options


def fit(
    model: options.Model,
    input: Annotated[Path, Option(metavar="FILE", help="A table of texts and their labels.")],
    output: options.OutputFolder,
    column: Annotated[str, Option(metavar="NAME", help="The column of texts.")] = "text",
    label_column: Annotated[str, Option(metavar="NAME", help="The column of labels.")] = "label",
    encoding: options.Encoding = "utf-8",
    quoting: options.Quoting = None,
    header_line: options.HeaderLine = None,
    sheet: options.Sheet = None,
    revision: options.Revision = None,
    threads: options.Threads = None,
) -> None:
    """Train a classifier on an embedder, from labelled texts."""
    from onnxruntime_ep_amx.jobs.input_files import InputSpec
    from onnxruntime_ep_amx.tools.fitting.examples import read_examples
    from onnxruntime_ep_amx.tools.fitting.run import write_classifier

    spec = InputSpec(input, [column], False, encoding, quoting, header_line, sheet)
    print(write_classifier(model, read_examples(spec, label_column), output, revision, threads))
