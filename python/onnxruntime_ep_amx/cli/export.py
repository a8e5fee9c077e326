from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.cli.prompting import listed, read_text
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.task_table import TASKS


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name or a folder.")],
    output: options.OutputFolder,
    task: Annotated[
        str | None,
        Option(metavar="|".join(TASKS), show_default="the checkpoint's"),
    ] = None,
    label: Annotated[
        list[str] | None,
        Option(metavar="NAME=TEXT", help="A causal model's label and its spelling; one flag each."),
    ] = None,
    template: options.Template = None,
    template_file: options.TemplateFile = None,
    label_names: Annotated[
        list[str] | None,
        Option(metavar="A,B,...", help="The head's labels in order; or one flag for each."),
    ] = None,
    problem_type: Annotated[
        str | None,
        Option(
            metavar="TYPE",
            help="single_label_classification, multi_label_classification or regression.",
        ),
    ] = None,
    truncation_side: Annotated[
        str | None, Option(metavar="right|left", help="left keeps the end of a long text.")
    ] = None,
    head_bias: Annotated[
        bool | None, Option(help="Apply or drop a decoder's score.bias.", show_default=False)
    ] = None,
    weights: options.Weights = "bf16",
    max_tokens: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Cut texts to fit this many.",
            show_default="what the checkpoint declares",
        ),
    ] = None,
    fuse: Annotated[bool, Option(help="--no-fuse writes a graph for stock ONNX Runtime.")] = True,
    base: Annotated[str | None, Option(metavar="MODEL", help="An adapter's base model.")] = None,
    adapter: Annotated[
        str | None, Option(metavar="NAME", help="One of the checkpoint's own, as Jina v3 has.")
    ] = None,
    revision: Annotated[
        str | None, Option(metavar="REF", help="A hub model's branch, tag or commit.")
    ] = None,
) -> None:
    """Export a checkpoint, or a LoRA adapter of one."""
    from onnxruntime_ep_amx.export import export_model

    export_model(
        model,
        output,
        task=task,
        labels=_labels(label) if label else None,
        template=read_text("template", template, template_file),
        weights=weights,
        max_tokens=max_tokens,
        fuse=fuse,
        base=base,
        revision=revision,
        label_names=listed(label_names) if label_names else None,
        problem_type=problem_type,
        truncation_side=truncation_side,
        head_bias=head_bias,
        adapter=adapter,
    )


def _labels(flags: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for flag in flags:
        name, _, token = flag.partition("=")
        if not name or not token:
            raise AmxError(f'--label takes NAME=TEXT, as in "positive= positive", not {flag!r}')
        if name in labels:
            raise AmxError(f"The label {name!r} is given twice")
        labels[name] = token
    return labels
