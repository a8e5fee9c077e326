"""`ort-amx`. A command imports what it needs when it runs, so that every command starts fast."""

import sys

import typer

from onnxruntime_ep_amx.cli.classify import classify
from onnxruntime_ep_amx.cli.embed import embed
from onnxruntime_ep_amx.cli.export import export
from onnxruntime_ep_amx.cli.info import info
from onnxruntime_ep_amx.cli.inspect import inspect
from onnxruntime_ep_amx.cli.optimize import optimize
from onnxruntime_ep_amx.cli.rerank import rerank
from onnxruntime_ep_amx.cli.tune import tune
from onnxruntime_ep_amx.cli.verify import verify
from onnxruntime_ep_amx.messages import AmxError, notice
from onnxruntime_ep_amx.terminal import printable

app = typer.Typer(
    help="Small language models as classifiers, rerankers and embedders, fast on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(export)
app.command()(optimize)
app.command()(classify)
app.command()(rerank)
app.command()(embed)
app.command()(verify)
app.command()(inspect)
app.command()(tune)
app.command()(info)


def main() -> None:
    try:
        app(prog_name="ort-amx")
    except (AmxError, OSError) as error:
        notice(f"Error: {printable(str(error))}")
        sys.exit(1)
