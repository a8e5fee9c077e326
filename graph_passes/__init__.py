"""Standard ONNX graph to fused operators."""
