"""From a rank's fx graph to its ONNX model."""
