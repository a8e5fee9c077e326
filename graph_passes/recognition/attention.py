"""Softmax attention, with the GEMMs before it, becomes QkvProjection and Attention.

One that differs in any detail stays in standard nodes, and the reason is reported.
"""

import dataclasses
import functools
from collections import Counter
from typing import Any

import numpy as np
import onnx_ir as ir

from ..building import Before
from ..constants import Array, add_constant, dims
from ..joining import joined
from ..operators import add_operator, required
from ..probing import Probe
from ..rewriting import (
    PADDED,
    NotFusable,
    made_by,
    nodes_of,
    operand,
    remove_unused,
    replace,
    sole_user,
)
from .heads import Heads, merged_heads, trace_heads
from .mask import Mask, Masking, find_mask
from .movement import RESHAPES
from .padding_queries import LOWEST, PaddingQueries, find_padding_queries, what_lowest_gives
from .relative_positions import Term, bias_term, bucket_tables, find_index, lookup_term
from .rotary_table import find_frequencies
from .scores import Condition, Grid, Scores


@dataclasses.dataclass(frozen=True)
class Findings:
    causal: bool
    unfused: Counter[str]  # For each reason, the number of layers.
    padding: dict[ir.Node, PaddingQueries]  # For each Attention.


@dataclasses.dataclass
class Parts:
    """One attention, however it was spelled."""

    q: Heads
    k: Heads
    v: Heads
    scale: float
    scores: Scores
    mask: Mask
    padding: PaddingQueries
    result: ir.Value


def recognise_attention(model: ir.Model, probe: Probe) -> Findings:
    recogniser, unfused = _Recogniser(probe), Counter[str]()
    for node in nodes_of(model.graph, "Attention", "Softmax"):
        x = operand(node)
        is_output = probe.is_per_row(x) or (probe.is_per_token(x) and dims(x)[-1] != probe.length)
        pools = dims(x)[-2:] == (1, probe.length)  # With one learned query, as SigLIP's head does.
        if node.op_type == "Attention" or (probe.is_hidden_state(x) and not (is_output or pools)):
            try:
                recogniser.recognise(node)
            except NotFusable as error:
                unfused[error.reason] += 1
    remove_unused(model)
    return Findings(bool(recogniser.causal), unfused, recogniser.padding)


class _Recogniser:
    def __init__(self, probe: Probe) -> None:
        self.probe, self.graph = probe, probe.graph
        self.causal: bool | None = None
        self.padding: dict[ir.Node, PaddingQueries] = {}
        # Layers share their masks and tables.
        self.padding_queries = functools.cache(functools.partial(find_padding_queries, probe))
        self.mask = functools.cache(functools.partial(find_mask, probe))
        self.index = functools.cache(functools.partial(find_index, probe))
        self.frequencies = functools.cache(functools.partial(find_frequencies, probe))
        self.rotary_tables: dict[bytes, ir.Value] = {}

    def recognise(self, node: ir.Node) -> None:
        parts = self.standard(node) if node.op_type == "Attention" else self.spelled_out(node)
        q, k, v, mask = parts.q, parts.k, parts.v, parts.mask
        x, where = required(q.linear, "x"), node.outputs[0]
        # QkvProjection has no norm over all heads, so the GEMMs and such norms keep their nodes.
        stay_apart = any(each.linear.op_type == "LayerNorm" for each in (q, k, v))
        if stay_apart and not all(each.is_plain(q.channels.shape) for each in (q, k, v)):
            raise NotFusable("its heads are changed again after a LayerNorm of them all", where)
        if not stay_apart and any(required(each.linear, "x") is not x for each in (k, v)):
            raise NotFusable("Q, K and V do not come from one value", where)
        if v.norm or v.rotation or v.factor != 1:
            raise NotFusable("its values are normalised, rotated or scaled", where)
        if self.causal not in (None, mask.causal):
            raise NotFusable("some of its layers are causal and some are not", where)
        # Here only padding before a row's start sees no key. With learned positions, as CLIP has,
        # nobody pads there, so such a run may as well be refused.
        pads_at_the_end = (
            self.probe.has_fallback and mask.causal and not (mask.window or q.rotation)
        )
        needed = [parts.padding.padding_sees_keys] if pads_at_the_end else parts.padding
        if self.probe.computes_padding and None in needed:
            raise NotFusable("its attention mask has a rule of its own for padding", where)
        epsilons = {each.norm.attributes.get_float("epsilon") for each in (q, k) if each.norm}
        if len(epsilons) > 1:
            raise NotFusable("the norms of Q and K differ in epsilon", where)
        frequencies, stretch = self.rotation(q, k)
        scale = parts.scale * q.factor * k.factor * stretch**2
        if not scale > 0:
            raise NotFusable("its attention's scale is not positive", where)
        tables = self.relative_positions(parts, stretch / scale)
        # With buckets, the kernels want a key head for each query head.
        keys, values = _key_value_heads(q, k, v, grouped=not (tables or stay_apart))

        # Nothing can fail from here on.
        self.causal = mask.causal
        heads, head_dim = q.channels.shape
        sizes: dict[str, Any] = {"heads": heads, "kv_heads": len(keys), "head_dim": head_dim}
        chosen = [(q.linear, q.channels), (k.linear, keys), (v.linear, values)]
        last = parts.result.producer()
        assert last is not None
        if stay_apart:
            queries = q.linear.outputs[0]
            kv = Before(last).Concat(k.linear.outputs[0], v.linear.outputs[0], axis=-1)
        else:
            projection = add_operator(
                last,
                "QkvProjection",
                PADDED,
                outputs=2,
                x=x,
                weights=joined("weights", chosen),
                bias=joined("bias", chosen),
                rotary=None if frequencies is None else self.rotary_table(frequencies),
                q_gain=q.norm and required(q.norm, "gain"),
                k_gain=k.norm and required(k.norm, "gain"),
                epsilon=next(iter(epsilons), None),
                **sizes,
            )
            queries, kv = projection.outputs
        for value, width in ((queries, q.channels.size), (kv, 2 * keys.size)):
            value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([*dims(x)[:-1], width])
        sizes |= {name: add_constant(self.graph, name, table) for name, table in tables.items()}
        attention = add_operator(
            last, "Attention", PADDED, q=queries, kv=kv, scale=scale, window=mask.window, **sizes
        )
        replace(parts.result, attention.outputs[0])
        self.padding[attention] = parts.padding

    def standard(self, node: ir.Node) -> Parts:
        probe, result = self.probe, node.outputs[0]
        if len(dims(result)) != 4 or any(node.inputs[4:]):
            raise NotFusable("its attention is not on [batch, heads, length, channels]", result)
        if node.attributes.get_float("softcap", 0.0):
            raise NotFusable("its attention caps its scores", result)
        scores = Scores(probe)
        if (mask := (*node.inputs, None)[3]) and mask.dtype != ir.DataType.BOOL:
            scores.add(mask)
        elif mask and not probe.is_hidden_state(mask):
            scores.conditions.append(Condition(True, Grid(mask, flat=False), float(LOWEST)))
        elif mask:
            raise NotFusable("its attention mask depends on the hidden states", mask)
        if scores.products:
            raise NotFusable("its attention scores are not one product of Q and K", result)
        q, k, v = (trace_heads(probe, operand(node, index)) for index in range(3))
        scale = node.attributes.get_float("scale", dims(operand(node))[-1] ** -0.5)
        is_causal = bool(node.attributes.get_int("is_causal", 0))
        masking = Masking(tuple(scores.added), tuple(scores.conditions), is_causal)
        found = self.mask(masking)
        padding = self.padding_queries(masking, found, what_lowest_gives(node))
        return Parts(q, k, v, scale, scores, found, padding, merged_heads(probe, _untidied(result)))

    def spelled_out(self, softmax: ir.Node) -> Parts:
        probe, weights = self.probe, softmax.outputs[0]
        scores = Scores(probe)
        scores.add(operand(softmax))
        over_keys = softmax.attributes.get_int("axis", -1) in (-1, len(dims(weights)) - 1)
        if len(scores.products) != 1 or not over_keys or dims(weights)[-1] != probe.length:
            raise NotFusable("its attention scores are not one product of Q and K", weights)
        ((scale, product),) = scores.products
        masking = Masking(tuple(scores.added), tuple(scores.conditions))
        mask = self.mask(masking)
        padding = self.padding_queries(masking, mask)

        while user := sole_user(weights := _untidied(weights)):
            reshapes = user.op_type in RESHAPES and dims(user.outputs[0])[-1] == probe.length
            if not reshapes and not self.zeroes_hidden_keys(user, masking):
                break
            padding = padding if reshapes else padding._replace(keyless="zeros")
            weights = user.outputs[0]
        if not user or user.op_type != "MatMul" or operand(user) is not weights:
            raise NotFusable("its attention weights do not go straight to V", weights)
        q = trace_heads(probe, operand(product, 0))
        k = trace_heads(probe, operand(product, 1), transposed=True)
        v = trace_heads(probe, operand(user, 1))
        return Parts(
            q, k, v, scale, scores, mask, padding, merged_heads(probe, _untidied(user.outputs[0]))
        )

    def zeroes_hidden_keys(self, where: ir.Node, masking: Masking) -> bool:
        """Whether a node after the softmax applies the mask again, as older DeBERTa graphs do."""
        condition = operand(where)
        if where.op_type != "Where" or self.probe.is_hidden_state(condition):
            return False
        if self.probe.constant(operand(where, 1)) != 0:
            return False
        grid = Grid(condition, flat=len(dims(where.outputs[0])) == 3)
        mask = self.mask(masking)
        again = self.mask(Masking(masking.added, (*masking.conditions, Condition(False, grid))))
        return (again.causal, again.window) == (mask.causal, mask.window)

    def rotation(self, q: Heads, k: Heads) -> tuple[Array | None, float]:
        if q.rotation != k.rotation:
            raise NotFusable("its queries and keys do not share a rotary embedding")
        return self.frequencies(q.rotation) if q.rotation else (None, 1.0)

    def relative_positions(self, parts: Parts, factor: float) -> dict[str, Array]:
        heads = len(parts.q.channels)
        terms: dict[str, Term] = {}
        for lookup in parts.scores.lookups:
            name, own = (
                ("bucket_keys", parts.q) if lookup.of_queries else ("bucket_queries", parts.k)
            )
            tokens = trace_heads(self.probe, lookup.tokens, transposed=not lookup.tokens_first)
            if name in terms or not tokens.is_like(own):
                raise NotFusable("its relative positions meet other queries or keys", lookup.tokens)
            rows, total = self.index(lookup.rows), factor * lookup.factor * tokens.factor
            terms[name] = lookup_term(self.probe, lookup, rows, heads, total)
        if parts.mask.bias is not None:
            terms["bucket_bias"] = bias_term(parts.mask.bias, heads)
        return bucket_tables(terms) if terms else {}

    def rotary_table(self, frequencies: Array) -> ir.Value:
        key = frequencies.tobytes()
        if key not in self.rotary_tables:
            value = add_constant(self.graph, "frequencies", frequencies)
            table = add_operator(self.graph[0], "RotaryTable", PADDED, frequencies=value)
            self.rotary_tables[key] = table.outputs[0]
        return self.rotary_tables[key]


def _untidied(value: ir.Value) -> ir.Value:
    """Step past Where(IsNaN(x), 0, x): how exporters tidy up after padding, which sees no key."""
    users = value.consumers()
    for user in users if len(users) == 2 else ():
        test = made_by(operand(user), "IsNaN") if user.op_type == "Where" else None
        if test and operand(test) is value and operand(user, 2) is value:
            return user.outputs[0]
    return value


def _key_value_heads(q: Heads, k: Heads, v: Heads, grouped: bool) -> tuple[Array, Array]:
    """The channels of K and V. If `grouped`, a head that several queries read is kept once."""
    heads, head_dim = q.channels.shape
    if any(heads % len(each.channels) or each.channels.shape[1] != head_dim for each in (k, v)):
        raise NotFusable("the heads of Q, K and V differ in size")
    both = np.stack([each.channels.repeat(heads // len(each.channels), axis=0) for each in (k, v)])
    group = max(
        size
        for size in range(1, heads + 1 if grouped else 2)
        if np.array_equal(both, both[:, ::size].repeat(size, axis=1))
    )
    return both[0, ::group], both[1, ::group]
