from typing import Annotated

from typer import Option

from onnxruntime_ep_amx.cli import options


def embed(
    model: options.Model,
    texts: options.Texts = None,
    instruction: options.Instruction = None,
    dimensions: Annotated[int | None, Option(metavar="N", help="Keep the first N.")] = None,
    prompt_name: Annotated[
        str | None, Option(metavar="NAME", help="One of the checkpoint's prompts, such as query.")
    ] = None,
    normalize: Annotated[bool, Option(help="Scale each vector to unit length.")] = True,
    input: options.Input = None,
    column: options.Column = None,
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
    """Turn texts into vectors. Give queries an --instruction or a --prompt-name."""
    from onnxruntime_ep_amx.cli.texts import score_texts
    from onnxruntime_ep_amx.jobs.results import Extras
    from onnxruntime_ep_amx.jobs.run import Destination, Workers
    from onnxruntime_ep_amx.jobs.scoring import Scoring
    from onnxruntime_ep_amx.on_demand import exported_folder

    folder = exported_folder(model, "embed", revision)
    scoring = Scoring(
        "embed",
        folder,
        max_tokens,
        instruction,
        dimensions,
        special_tokens=special_tokens,
        prompt_name=prompt_name,
        normalize=normalize,
        extras=Extras(mark_truncated=mark_truncated),
        kv_cache_mb=kv_cache_mb,
    )
    columns = [column] if column else []
    source = (
        scoring.source(input, columns, None, encoding, quoting, header_line, sheet)
        if input
        else None
    )
    score_texts(
        scoring, texts, source, Destination(output, output_format, resume), Workers(threads, ray)
    )
