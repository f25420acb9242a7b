"""Running a bundle's graphs in ONNX Runtime."""
