"""Inspect a model, and print each finding as soon as it is known."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from onnxruntime_ep_amx.running.provider import PROVIDER
from onnxruntime_ep_amx.running.resources import default_threads
from onnxruntime_ep_amx.running.runtime import selected_isa
from onnxruntime_ep_amx.stored.checksums import check_weights
from onnxruntime_ep_amx.stored.onnx_files import find_model, load_model
from onnxruntime_ep_amx.terminal import print_table, printable
from onnxruntime_ep_amx.tools.inspection.costs import Cost, total_costs
from onnxruntime_ep_amx.tools.inspection.fused_nodes import attention_masks, down_weights, stacks
from onnxruntime_ep_amx.tools.inspection.fusing import print_fusing
from onnxruntime_ep_amx.tools.inspection.inputs import make_inputs
from onnxruntime_ep_amx.tools.inspection.roofline import Roofline, measure_roofline
from onnxruntime_ep_amx.tools.inspection.session import Placement, RecordedSession


def print_inspection(
    source: Path, batch: int, tokens: int, every_node: bool, threads: int | None
) -> None:
    file = find_model(source)
    check_weights(file.parent, reread=True)
    threads = threads or default_threads()
    graph = load_model(file).graph
    _print_signature(graph)
    print_fusing(file)
    with (
        TemporaryDirectory() as scratch,
        closing(RecordedSession(file, threads, Path(scratch))) as session,
    ):
        placements = sorted(session.placements(), key=lambda node: node.provider != PROVIDER)
        (_print_nodes if every_node else _print_node_counts)(placements)
        inputs = make_inputs(graph, batch, tokens)
        events, runs = session.profile(inputs)

    downs = down_weights(graph)
    depths = {size: inputs for size, (_, inputs, _) in downs.items()}
    weight_format = next((name for *_, name in downs.values()), "bf16")
    costs = total_costs(events, tokens, depths, attention_masks(graph), stacks(graph))
    roofline = measure_roofline(threads, weight_format)
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
    print(f"\nOne run, as the mean of {runs}, on {printable(shapes)}")
    _print_costs(costs, runs, roofline)
    print(
        f"\nAt best, {threads} threads reach {roofline.our_operations / 1e9:,.0f} GFLOP/s on Amx "
        f"({selected_isa()}, {weight_format}) and {roofline.stock_operations / 1e9:,.0f} "
        f"on CPU,\nand read memory at {roofline.bytes / 1e9:,.0f} GB/s."
    )


def _print_signature(graph: ir.Graph) -> None:
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    print_table(
        ["", "Name", "Type", "Shape"],
        (
            [role, value.name, str(value.type and value.dtype).lower(), value.shape]
            for role, values in (("Input", inputs), ("Output", graph.outputs))
            for value in values
        ),
    )


def _print_nodes(placements: Iterable[Placement]) -> None:
    print()
    rows = ([_short(x.provider), x.node, x.operator, x.reason] for x in placements)
    print_table(["Provider", "Node", "Operator", "Why"], rows)


def _print_node_counts(placements: Iterable[Placement]) -> None:
    groups: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for placement in placements:
        groups[placement.provider, placement.reason][placement.operator] += 1
    print()
    print_table(
        ["Provider", "Why", "Nodes"],
        (
            [_short(provider), reason, ", ".join(f"{n} {name}" for name, n in nodes.most_common())]
            for (provider, reason), nodes in groups.items()
        ),
    )


def _print_costs(costs: dict[tuple[str, str], Cost], runs: int, roofline: Roofline) -> None:
    total = sum(cost.seconds for cost in costs.values())
    print_table(
        ["Operator", "On", "Calls", "ms", "Share", "GFLOP/s", "MB", "GB/s", "Bound"],
        (
            [
                operator,
                _short(provider),
                cost.calls // runs,
                f"{cost.seconds / runs * 1e3:,.2f}",
                _ratio(100 * cost.seconds, total, "%"),
                _ratio(cost.operations / 1e9, cost.seconds),
                f"{cost.bytes / runs / 1e6:,.2f}",
                _ratio(cost.bytes / 1e9, cost.seconds),
                roofline.bound(provider, cost),
            ]
            for (provider, operator), cost in sorted(costs.items(), key=lambda x: -x[1].seconds)
        ),
    )


def _ratio(amount: float, whole: float, unit: str = "") -> str:
    return f"{amount / whole:,.1f}{unit}" if amount and whole else "-"


def _short(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider")
