"""Where ONNX Runtime puts a graph's nodes."""

import math
import tempfile

import onnx
import onnxruntime as ort

CPU = "CPUExecutionProvider"
INTEGERS = onnx.TensorProto.INT64, onnx.TensorProto.INT32
SMALL = 256  # values


def misplaced(provider, file):
    """The operators that a GPU's provider leaves to the CPU, but for arithmetic on shapes."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.optimized_model_filepath = optimised = f"{folder}/optimised.onnx"
        parts = provider.open(file, options).get_provider_graph_assignment_info()
        graph = onnx.load(optimised, load_external_data=False).graph
        # A node may be placed, and then fused or folded away.
        working = _working(graph) | _working(onnx.load(file, load_external_data=False).graph)
    assert any(part.ep_name != CPU for part in parts)
    on_cpu = (x for part in parts if part.ep_name == CPU for x in part.get_nodes())
    return [node.op_type for node in on_cpu if (node.name, node.op_type) in working]


def _working(graph):
    """The nodes that read more than shapes, whole numbers from the host and small constants."""
    known = {"", *(x.name for x in graph.input if x.type.tensor_type.elem_type in INTEGERS)}
    known.update(
        x.name for x in graph.initializer if x.data_type in INTEGERS or math.prod(x.dims) <= SMALL
    )
    found = set()
    for node in graph.node:
        if node.op_type == "Shape" or known.issuperset(node.input):
            known.update(node.output)
        else:
            found.add((node.name, node.op_type))
    return found
