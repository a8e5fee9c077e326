"""`ort-amx`. A command imports what it needs when it runs, so that every command starts fast."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from onnxruntime_ep_amx.cli.cache import cache
from onnxruntime_ep_amx.cli.export import export
from onnxruntime_ep_amx.cli.fit import fit
from onnxruntime_ep_amx.cli.generate import generate
from onnxruntime_ep_amx.cli.info import info
from onnxruntime_ep_amx.cli.inspect import inspect
from onnxruntime_ep_amx.cli.optimize import optimize
from onnxruntime_ep_amx.cli.serve import serve
from onnxruntime_ep_amx.cli.tune import tune
from onnxruntime_ep_amx.cli.verify import verify
from onnxruntime_ep_amx.messages import AmxError, RunError, log, log_to_standard_error
from onnxruntime_ep_amx.task_table import TASKS
from onnxruntime_ep_amx.terminal import printable

_TASK_COMMANDS = {name: entry.summary for name, entry in TASKS.items() if entry.summary}


class _Commands(TyperGroup):
    """A task's command is only listed until it is called, since making it imports the task."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if summary := _TASK_COMMANDS.get(name := args[0]):
            from onnxruntime_ep_amx.cli.tasks import task_command

            alone = typer.Typer(add_completion=False, rich_markup_mode=None)
            alone.command(name, help=summary)(task_command(name))
            self.commands[name] = typer.main.get_command(alone)
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Commands,
    help="Small transformers that classify, rerank, embed, tag and generate, fast on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(export)
app.command()(optimize)
app.command()(fit)
for _name, _summary in _TASK_COMMANDS.items():
    app.command(_name, help=_summary)(lambda: None)
app.command()(generate)
app.command()(serve)
app.command()(verify)
app.command()(inspect)
app.command()(tune)
app.command()(cache)
app.command()(info)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print("ort-amx", version("onnxruntime-ep-amx"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    log_to_standard_error()
    try:
        app(prog_name="ort-amx")
    except (AmxError, RunError, OSError) as error:
        log.error(f"Error: {printable(str(error))}")
        sys.exit(1)
