"""Up, or gate and up, with the activation and down become Mlp."""

import onnx_ir as ir

from ..constants import dims
from ..joining import joined
from ..operators import add_operator, optional, required
from ..rewriting import DOMAIN, either_order, made_by, nodes_of, remove_unused, replace, sole_user


def fuse_mlp(model: ir.Model) -> None:
    for down in nodes_of(model.graph, "Linear", domain=DOMAIN):
        ups = _up_gemms(required(down, "x"))
        if not ups or _activation(down):
            continue
        mlp = add_operator(
            down,
            "Mlp",
            x=required(ups[0], "x"),
            up=joined("weights", [(up, None) for up in ups]),
            down=required(down, "weights"),
            up_bias=joined("bias", [(up, None) for up in ups]),
            down_bias=optional(down, "bias"),
            activation=_activation(ups[0]),
        )
        replace(down.outputs[0], mlp.outputs[0])
    remove_unused(model)


def _activation(linear: ir.Node) -> str | None:
    return linear.attributes.get_string("activation")


def _up_gemms(hidden: ir.Value) -> list[ir.Node]:
    """The one or two GEMMs that make `hidden` and nothing else, the activated one first."""

    def linear(value: ir.Value, activated: bool) -> ir.Node | None:
        node = made_by(value, "Linear", DOMAIN) if sole_user(value) else None
        return node if node and bool(_activation(node)) == activated else None

    if up := linear(hidden, activated=True):
        return [up]
    product = made_by(hidden, "Mul") if sole_user(hidden) else None
    for one, other in either_order(product) if product else ():
        gate, up = linear(one, activated=True), linear(other, activated=False)
        if gate and up and required(gate, "x") is required(up, "x") and dims(one) == dims(other):
            return [gate, up]
    return []
