from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.cli.texts import score_texts
from onnxruntime_ep_amx.jobs.scoring import Scoring


def classify(
    folder: options.Folder,
    texts: options.Texts = None,
    input: options.Input = None,
    column: options.Columns = None,
    output: options.Output = None,
    encoding: options.Encoding = "utf-8",
    resume: options.Resume = False,
    max_tokens: options.MaxTokens = None,
    threads: options.Threads = None,
    ray: options.Ray = None,
) -> None:
    """Label texts, or every row of a file."""
    scoring = Scoring("classify", folder, max_tokens)
    source = scoring.source(input, column or [], None, encoding) if input else None
    score_texts(scoring, texts, source, output, resume, threads, ray)
