from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options


def rerank(
    model: options.Model,
    query: Annotated[str | None, Argument(metavar="QUERY")] = None,
    documents: Annotated[list[str] | None, Argument(metavar="DOCUMENT")] = None,
    instruction: options.Instruction = None,
    raw: Annotated[bool, Option("--raw", help="Give logits, not scores from 0 to 1.")] = False,
    input: options.Input = None,
    column: Annotated[
        str | None, Option(metavar="NAME", help="The column of documents.", show_default="document")
    ] = None,
    query_column: options.QueryColumn = None,
    output: options.Output = None,
    output_format: options.OutputFormat = None,
    encoding: options.Encoding = "utf-8",
    quoting: options.Quoting = None,
    header_line: options.HeaderLine = None,
    sheet: options.Sheet = None,
    mark_truncated: options.MarkTruncated = False,
    special_tokens: options.SpecialTokens = False,
    resume: options.Resume = False,
    max_tokens: options.MaxTokens = None,
    revision: options.Revision = None,
    threads: options.Threads = None,
    kv_cache_mb: options.KvCacheMb = None,
    ray: options.Ray = None,
) -> None:
    """Score documents from 0 to 1, against QUERY or against the query in each one's row."""
    from onnxruntime_ep_amx.cli.texts import score_texts
    from onnxruntime_ep_amx.jobs.results import Extras
    from onnxruntime_ep_amx.jobs.run import Destination, Workers
    from onnxruntime_ep_amx.jobs.scoring import Scoring
    from onnxruntime_ep_amx.on_demand import exported_folder

    folder = exported_folder(model, "rerank", revision)
    scoring = Scoring(
        "rerank",
        folder,
        max_tokens,
        instruction,
        query=query,
        special_tokens=special_tokens,
        raw=raw,
        extras=Extras(mark_truncated=mark_truncated),
        kv_cache_mb=kv_cache_mb,
    )
    columns = [column] if column else []
    source = (
        scoring.source(input, columns, query_column, encoding, quoting, header_line, sheet)
        if input
        else None
    )
    score_texts(
        scoring,
        documents,
        source,
        Destination(output, output_format, resume),
        Workers(threads, ray),
    )
