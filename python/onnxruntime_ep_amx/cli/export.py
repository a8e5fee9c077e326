from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.messages import AmxError


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name or a folder.")],
    output: options.OutputFolder,
    task: Annotated[
        str | None, Option(metavar="classify|rerank|embed", show_default="the checkpoint's")
    ] = None,
    label: Annotated[
        list[str] | None,
        Option(metavar="NAME=TOKEN", help="A causal model's label and its token; one flag each."),
    ] = None,
    template: Annotated[
        str | None, Option(metavar="TEXT", help="A prompt with {text}, or {query} and {document}.")
    ] = None,
    weights: options.Weights = "bf16",
    max_tokens: Annotated[int, Option(metavar="N", help="Cut texts to fit this many.")] = 512,
    fuse: Annotated[bool, Option(help="--no-fuse writes a graph for stock ONNX Runtime.")] = True,
    base: Annotated[str | None, Option(metavar="MODEL", help="An adapter's base model.")] = None,
    revision: Annotated[str | None, Option(metavar="REF", help="A hub branch or commit.")] = None,
) -> None:
    """Export a Qwen3, Qwen2 or Llama checkpoint, or a LoRA adapter of one."""
    from onnxruntime_ep_amx.export import export_model

    export_model(
        model,
        output,
        task=task,
        labels=_labels(label) if label else None,
        template=template,
        weights=weights,
        max_tokens=max_tokens,
        fuse=fuse,
        base=base,
        revision=revision,
    )


def _labels(flags: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for flag in flags:
        name, _, token = flag.partition("=")
        if not name or not token:
            raise AmxError(f'--label takes NAME=TOKEN, as in "positive= positive", not {flag!r}')
        if name in labels:
            raise AmxError(f"The label {name!r} is given twice")
        labels[name] = token
    return labels
