from typing import Annotated

from typer import Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.cli.prompting import listed, read_template


def classify(
    model: options.Model,
    texts: options.Texts = None,
    instruction: options.Instruction = None,
    template: options.Template = None,
    template_file: options.TemplateFile = None,
    labels: Annotated[
        list[str] | None,
        Option(
            metavar="A,B,...",
            help="What a language model may answer; or one flag for each NAME or NAME=SPELLING.",
        ),
    ] = None,
    scores: Annotated[
        bool, Option("--scores", help="Add a column for each label's score.")
    ] = False,
    top_k: Annotated[int | None, Option(min=1, metavar="N", help="List the best N labels.")] = None,
    threshold: Annotated[
        float | None, Option(metavar="X", help="List the labels that score at least X.")
    ] = None,
    logits: Annotated[
        bool, Option("--logits", help="Add a column for each label's logit.")
    ] = False,
    input: options.Input = None,
    column: options.Columns = None,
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
    """Label texts, or every row of a file."""
    from onnxruntime_ep_amx.cli.texts import score_texts
    from onnxruntime_ep_amx.jobs.results import Extras
    from onnxruntime_ep_amx.jobs.run import Destination, Workers
    from onnxruntime_ep_amx.jobs.scoring import Scoring
    from onnxruntime_ep_amx.on_demand import exported_folder

    folder = exported_folder(model, "generate" if labels else "classify", revision)
    extras = Extras(scores, top_k, threshold, logits, mark_truncated)
    scoring = Scoring(
        "classify",
        folder,
        max_tokens,
        instruction,
        special_tokens=special_tokens,
        extras=extras,
        template=read_template(template, template_file),
        labels=tuple(map(_spelled, listed(labels))) if labels else None,
        kv_cache_mb=kv_cache_mb,
    )
    source = (
        scoring.source(input, column or [], None, encoding, quoting, header_line, sheet)
        if input
        else None
    )
    score_texts(
        scoring, texts, source, Destination(output, output_format, resume), Workers(threads, ray)
    )


def _spelled(flag: str) -> tuple[str, str]:
    name, is_spelled, spelling = flag.partition("=")
    return name, spelling if is_spelled else name
