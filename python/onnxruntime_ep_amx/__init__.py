"""Small language models on CPU matrix units, inside ONNX Runtime."""
