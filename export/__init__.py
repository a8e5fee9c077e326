"""Checkpoint to standard ONNX graph, without torch."""
