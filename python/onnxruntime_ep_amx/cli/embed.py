from typing import Annotated

from typer import Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.cli.texts import score_texts
from onnxruntime_ep_amx.jobs.scoring import Scoring


def embed(
    folder: options.Folder,
    texts: options.Texts = None,
    instruction: options.Instruction = None,
    dimensions: Annotated[int | None, Option(metavar="N", help="Keep the first N.")] = None,
    input: options.Input = None,
    column: options.Column = None,
    output: options.Output = None,
    encoding: options.Encoding = "utf-8",
    resume: options.Resume = False,
    max_tokens: options.MaxTokens = None,
    threads: options.Threads = None,
    ray: options.Ray = None,
) -> None:
    """Turn texts into unit vectors. Give queries an --instruction, and documents none."""
    scoring = Scoring("embed", folder, max_tokens, instruction, dimensions)
    columns = [column] if column else []
    source = scoring.source(input, columns, None, encoding) if input else None
    score_texts(scoring, texts, source, output, resume, threads, ray)
