from pathlib import Path
from typing import Annotated

from typer import Argument

from onnxruntime_ep_amx.cli import options


def optimize(
    source: Annotated[Path, Argument(metavar="SOURCE", help="An .onnx file, or its folder.")],
    output: options.OutputFolder,
    weights: options.Weights = "bf16",
) -> None:
    """Fuse a graph that Optimum or PyTorch exported."""
    from onnxruntime_ep_amx.tools.optimize import optimize_model

    optimize_model(source, output, weights=weights)
