"""Sessions that stand in for ONNX Runtime's own, in programs that know nothing of us."""
