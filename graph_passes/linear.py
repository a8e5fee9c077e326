"""A product with constant weights, and its bias, becomes Linear."""

import onnx_ir as ir
from onnxscript.rewriter.pattern import Var

from .constants import add_lazy, add_vector, dims, is_weight, reader
from .probing import Probe
from .rewriting import DOMAIN, Builder, Matcher, Pattern, attributes_of, rewrite


def fuse_linear(model: ir.Model, probe: Probe) -> None:
    graph = model.graph

    def matmul(op: Matcher, x: Pattern, weights: Pattern) -> Pattern:
        return op.MatMul(x, weights)

    def linear(
        op: Builder, x: ir.Value, weights: ir.Value, transposed: bool = False
    ) -> ir.Value | None:
        if not is_weight(weights, rank=2) or probe.is_weight_free(x):
            return None
        read = reader(weights)
        if transposed:
            rows = add_lazy(graph, "weights", dims(weights), read)
        else:
            rows = add_lazy(graph, "weights", dims(weights)[::-1], lambda: read().T)
        return op.Linear(x, rows, _domain=DOMAIN)

    def gemm(op: Matcher, x: Pattern, weights: Pattern) -> Pattern:
        return op.Gemm(x, weights, Var("bias", can_match_none=True), _outputs=["result"])

    def from_gemm(
        op: Builder, x: ir.Value, weights: ir.Value, bias: ir.Value | None, result: ir.Value
    ) -> ir.Value | None:
        attributes = attributes_of(result)
        scaled = any(attributes.get_float(name, 1.0) != 1.0 for name in ("alpha", "beta"))
        if scaled or attributes.get_int("transA", 0):
            return None
        product = linear(op, x, weights, transposed=bool(attributes.get_int("transB", 0)))
        if product is None or bias is None:
            return product
        return op.Add(product, bias)

    def biased(op: Matcher, x: Pattern, weights: Pattern, bias: Pattern) -> Pattern:
        return op.Add(op.Linear(x, weights, _domain=DOMAIN), bias)

    def with_bias(op: Builder, x: ir.Value, weights: ir.Value, bias: ir.Value) -> ir.Value | None:
        if not is_weight(bias, rank=1) or dims(bias) != dims(weights)[:1]:
            return None
        return op.Linear(x, weights, add_vector(graph, "bias", bias), _domain=DOMAIN)

    rewrite(model, (matmul, linear), (gemm, from_gemm))
    rewrite(model, (biased, with_bias), commute=True)
