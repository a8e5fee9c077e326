from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options


def inspect(
    model: Annotated[Path, Argument(metavar="MODEL", help="An .onnx file, or its folder.")],
    batch: Annotated[int, Option(min=1, metavar="N", help="The texts in the timed run.")] = 1,
    tokens: Annotated[int, Option(min=1, metavar="N", help="The length of each.")] = 128,
    nodes: Annotated[bool, Option("--nodes", help="List every node.")] = False,
    threads: options.Threads = None,
) -> None:
    """Show which nodes run where and why, and where a run's time goes."""
    from onnxruntime_ep_amx.inspection.report import print_inspection

    print_inspection(model, batch, tokens, nodes, threads)
