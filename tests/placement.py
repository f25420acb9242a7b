"""Where ONNX Runtime put a graph's nodes."""

import onnx


def misplaced(session, file):
    """The operators that a GPU's session leaves to the CPU, but for arithmetic on shapes."""
    allowed = _follow_from_shapes(onnx.load(file, load_external_data=False).graph)
    parts = session.get_provider_graph_assignment_info()
    assert any(part.ep_name != "CPUExecutionProvider" for part in parts)
    on_cpu = (
        x for part in parts if part.ep_name == "CPUExecutionProvider" for x in part.get_nodes()
    )
    return [node.op_type for node in on_cpu if node.name not in allowed]


def _follow_from_shapes(graph):
    """The nodes that read nothing but shapes, whole numbers from the host and small constants."""
    integers = onnx.TensorProto.INT64, onnx.TensorProto.INT32
    known = {"", *(x.name for x in graph.input if x.type.tensor_type.elem_type in integers)}
    known.update(x.name for x in graph.initializer if not x.external_data)
    found = set()
    for node in graph.node:
        if node.op_type == "Shape" or known.issuperset(node.input):
            known.update(node.output)
            found.add(node.name)
    return found
