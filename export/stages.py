"""Cuts a rank's model at its collectives, into the stages that the stock ONNX Runtime can run."""

import onnx
from onnx import helper

from lora_graph.onnx_names import reads

COLLECTIVES = ("AllReduce", "AllGather")


def cut(model: onnx.ModelProto) -> list[onnx.ModelProto]:
    """Each stage takes what it reads from before it, and gives what is read after it."""
    graph = model.graph
    types = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    overridable = {value.name for value in graph.input}
    read_later = {value.name for value in graph.output}
    stages = []
    nodes: list[onnx.NodeProto] = []
    for node in [*reversed(graph.node), None]:
        if node is not None and node.op_type not in COLLECTIVES:
            nodes.append(node)
            continue
        nodes.reverse()
        made = dict.fromkeys(name for inner in nodes for name in inner.output)
        taken = list(
            dict.fromkeys(name for inner in nodes for name in reads(inner) if name not in made)
        )
        stage = helper.make_graph(
            nodes,
            "stage",
            [types[name] for name in taken if name in overridable or name not in initializers],
            [types[name] for name in made if name in read_later],
            [initializers[name] for name in taken if name in initializers],
            value_info=[types[name] for name in made if name in types and name not in read_later],
        )
        header = {"ir_version": model.ir_version, "producer_name": model.producer_name}
        stages.append(helper.make_model(stage, opset_imports=model.opset_import, **header))
        read_later.update(taken, node.input if node else ())
        nodes = []
    return stages[::-1]
