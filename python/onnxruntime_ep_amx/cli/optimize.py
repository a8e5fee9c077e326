from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options


def optimize(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="An .onnx file, its folder, or a hub name.")
    ],
    output: options.OutputFolder,
    weights: options.Weights = "bf16",
    revision: Annotated[
        str | None, Option(metavar="REF", help="A hub model's branch, tag or commit.")
    ] = None,
) -> None:
    """Fuse a graph that Optimum or PyTorch exported."""
    from onnxruntime_ep_amx.tools.optimize import optimize_model

    optimize_model(source, output, weights=weights, revision=revision)
