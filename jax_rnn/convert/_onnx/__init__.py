"""ONNX models, both ways."""
