from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.cli.texts import score_texts
from onnxruntime_ep_amx.jobs.scoring import Scoring


def rerank(
    folder: options.Folder,
    query: Annotated[str | None, Argument(metavar="QUERY")] = None,
    documents: Annotated[list[str] | None, Argument(metavar="DOCUMENT")] = None,
    instruction: options.Instruction = None,
    input: options.Input = None,
    column: Annotated[
        str | None, Option(metavar="NAME", help="The column of documents.", show_default="document")
    ] = None,
    query_column: options.QueryColumn = None,
    output: options.Output = None,
    encoding: options.Encoding = "utf-8",
    resume: options.Resume = False,
    max_tokens: options.MaxTokens = None,
    threads: options.Threads = None,
    ray: options.Ray = None,
) -> None:
    """Score documents from 0 to 1, against QUERY or against the query in each one's row."""
    scoring = Scoring("rerank", folder, max_tokens, instruction, query=query)
    columns = [column] if column else []
    source = scoring.source(input, columns, query_column, encoding) if input else None
    score_texts(scoring, documents, source, output, resume, threads, ray)
