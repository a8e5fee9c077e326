"""Sessions on one operator, or on an edited model, and the settings of the property tests."""

import numpy as np
import onnxruntime as ort
from hypothesis import HealthCheck, settings
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.running.runtime import get_library_path

REFUSALS = (Fail, InvalidArgument, RuntimeException)

PORTS = {
    op_type: (
        [name for name, *_ in inputs],
        [name for name, _, optional in outputs if not optional],
    )
    for op_type, inputs, outputs, _ in _native.operator_schemas()
}


def seeded(examples):
    # The `isa` fixture holds nothing that an example could change.
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )


def open_session(model, threads=1):
    """`model` is a path or a ModelProto."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(get_library_path())
    is_proto = hasattr(model, "graph")
    return ort.InferenceSession(model.SerializeToString() if is_proto else model, options)


def open_node(op_type, inputs, threads=1, more_outputs=(), **attributes):
    """A function from named inputs of any shape to the output, or outputs. None is absent."""
    ports, outputs = PORTS[op_type]
    outputs = [*outputs, *more_outputs]
    inputs = {name: array for name, array in inputs.items() if array is not None}
    names = [port if port in inputs else "" for port in ports]
    graph = helper.make_graph(
        [
            helper.make_node(
                op_type,
                names,
                [f"{name}:out" for name in outputs],
                domain=_native.DOMAIN,
                **attributes,
            )
        ],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(f"{name}:out") for name in outputs],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_native.DOMAIN, 1)]
    session = open_session(helper.make_model(graph, opset_imports=opsets, ir_version=10), threads)

    def run(**changes):
        results = session.run(None, inputs | changes)
        return results if len(results) > 1 else results[0]

    return run


def run_node(op_type, inputs, **attributes):
    return open_node(op_type, inputs, threads=2, **attributes)()


def with_element(array, index, value):
    changed = array.copy()
    changed[index] = value
    return changed


def pack(weights, weight_format="bf16", gated=False):
    return _native.pack_weights(weights, weight_format, gated)


def plan_for(input_ids, attention_mask, **attributes):
    """The outputs of PackTokens without pooling."""
    inputs = {"input_ids": np.int64(input_ids), "attention_mask": np.int64(attention_mask)}
    return run_node(
        "PackTokens", inputs, vocab_size=1000, max_length=1000, pooling="none", **attributes
    )
