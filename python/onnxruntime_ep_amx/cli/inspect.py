from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options


def inspect(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An .onnx file, its folder, or a checkpoint.")
    ],
    batch: Annotated[int, Option(min=1, metavar="N", help="The texts in the timed run.")] = 1,
    tokens: Annotated[int, Option(min=1, metavar="N", help="The length of each.")] = 128,
    nodes: Annotated[bool, Option("--nodes", help="List every node.")] = False,
    revision: options.Revision = None,
    threads: options.Threads = None,
) -> None:
    """Show which nodes run where and why, and where a run's time goes."""
    from onnxruntime_ep_amx.on_demand import exported_folder
    from onnxruntime_ep_amx.stored.folder import has_checkpoint_weights
    from onnxruntime_ep_amx.tools.inspection.report import print_inspection

    path = Path(model)
    is_graph = (
        path.suffix.lower() == ".onnx"
        or path.is_file()
        or (path.is_dir() and not has_checkpoint_weights(path.iterdir()))
    )
    source = path if is_graph and revision is None else exported_folder(model, revision=revision)
    print_inspection(source, batch, tokens, nodes, threads)
