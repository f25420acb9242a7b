"""The small graphs of a bundle for GPUs, at its top level, with which arrays stay on the device."""

# (logits [rows, places, width], count [1]) -> best [rows, places, 3]: of the first `count` columns,
# the first that holds the largest value, that value, and the sum of all.
BEST_FILE = "device-best.onnx"


def cut_file(dtype: str) -> str:
    """(x, starts, stops, pads) -> Pad(Slice(x)), for states of any shape."""
    return f"device-cut-{dtype}.onnx"


def stack_file(dtype: str) -> str:
    """(first, second) -> both, along the first axis."""
    return f"device-stack-{dtype}.onnx"
