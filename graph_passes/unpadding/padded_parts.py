"""The standard nodes that need whole rows. No attended token's result may depend on padding."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ..constants import dims
from ..probing import Probe, compile_part
from ..rewriting import NotFusable, ancestors, operand
from .token_stream import token_inputs


def find_padded_parts(
    probe: Probe, stream: set[ir.Value], pooled: Collection[ir.Value]
) -> dict[ir.Value, set[ir.Value]]:
    """Each result that is needed from whole rows, with the hidden states that it starts from."""
    graph = probe.graph
    results = list(graph.outputs)
    starts = {*stream, *pooled}
    for node in graph:
        if node.domain or node.outputs[0] in stream:
            starts.update(node.outputs)
            operands = (operand(node, index) for index in token_inputs(node))
            results += [x for x in operands if x not in stream]
    parts = {result: ancestors([result], stop_at=starts) & starts for result in results}
    return {result: read for result, read in parts.items() if read & stream}


def padding_is_uniform(probe: Probe) -> bool:
    """Whether the outputs are the same at all of a row's padding, as DeBERTa's are."""
    feeds = probe.inputs.feeds("00111010000"[: probe.max_length])
    padding = ~probe.attended(feeds)
    outputs = compile_part(probe.graph, probe.graph.outputs)(feeds)
    by_place = [output[padding] for output in outputs if output.shape[:2] == padding.shape]
    return all(np.allclose(each, each[0], rtol=1e-5, atol=1e-6) for each in by_place)


def check_ignores_padding(
    probe: Probe, result: ir.Value, read: set[ir.Value], stream: set[ir.Value]
) -> None:
    if result in read:
        return
    run = compile_part(probe.graph, [result], given=read)
    random = np.random.default_rng(0)
    for feeds in probe.batches():
        attended = probe.attended(feeds)
        if attended.all():
            continue
        noisy, zeroed = {}, {}
        for value in read:
            leading = attended.shape if value in stream else attended.shape[:1]
            noisy[value] = zeroed[value] = random.standard_normal((*leading, dims(value)[-1]), "f")
            if value in stream:
                zeroed[value] = noisy[value] * attended[..., None]
        (before,), (after,) = run(feeds | noisy), run(feeds | zeroed)
        if dims(result)[:2] == (probe.batch, probe.length) and before.shape[:2] == attended.shape:
            before, after = before[attended], after[attended]
        if not np.array_equal(before, after, equal_nan=True):
            raise NotFusable("its results depend on what it computes at padding", result)
