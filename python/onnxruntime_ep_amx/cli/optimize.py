from typing import Annotated

from typer import Argument

from onnxruntime_ep_amx.cli import options


def optimize(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="An .onnx file, its folder, or a hub name.")
    ],
    output: options.OutputFolder,
    weights: options.Weights = "bf16",
) -> None:
    """Fuse a graph that Optimum or PyTorch exported."""
    from onnxruntime_ep_amx.tools.optimize import optimize_model

    optimize_model(source, output, weights=weights)
