"""Requests of varied shapes for an exported folder, and the answers of one thread."""

import numpy as np
import onnx

from onnxruntime_ep_amx.stored.folder import MODEL_FILE
from tests.operators.nodes import open_session

SHAPES = [(1, 70), (3, 45), (2, 33), (1, 90), (1, 1), (9, 17), (1, 150)]


class Traffic:
    def __init__(self, folder):
        self.path = folder / MODEL_FILE
        graph = onnx.load(self.path, load_external_data=False).graph
        (packing,) = (node for node in graph.node if node.op_type == "PackTokens")
        prefix = [id for a in packing.attribute if a.name == "prefix" for id in a.ints]

        self.requests = []
        for shape in SHAPES:
            rng = np.random.default_rng(shape)
            ids = rng.integers(3, 100, shape)
            ids[::2, : len(prefix)] = prefix[: shape[1]]
            mask = np.int64(
                np.arange(shape[1]) < rng.integers(shape[1] // 2, shape[1], (shape[0], 1)) + 1
            )
            self.requests.append({"input_ids": ids, "attention_mask": mask})
        self.expected = self.serve(self.open())

    def open(self, threads=1):
        return open_session(self.path, threads)

    def serve(self, session=None):
        session = session or self.open(threads=2)
        return [session.run(None, request)[0] for request in self.requests]
