"""What is kept on disk: exported folders, their manifests and their ONNX files."""
