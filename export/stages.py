"""Cuts a rank's model at its collectives, into the stages that the stock ONNX Runtime can run."""

from collections.abc import Iterator

import onnx_ir as ir

COLLECTIVES = ("AllReduce", "AllGather")


def runs(graph: ir.Graph) -> Iterator[tuple[list[ir.Node], ir.Node | None]]:
    """Each stage's nodes, with the collective after them."""
    nodes: list[ir.Node] = []
    for node in graph:
        if node.op_type in COLLECTIVES:
            yield nodes, node
            nodes = []
        else:
            nodes.append(node)
    yield nodes, None


def cut(graph: ir.Graph) -> list[ir.GraphView]:
    """Each stage takes what it reads from before it, and gives what is read after it."""
    stages, read_later = [], set(graph.outputs)
    for nodes, collective in reversed(list(runs(graph))):
        read_later.update(filter(None, collective.inputs) if collective else ())
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        taken = list(dict.fromkeys(x for node in nodes for x in _reads(node) if x not in made))
        stages.append(
            ir.GraphView(
                [value for value in taken if value.is_graph_input() or not value.is_initializer()],
                [value for value in made if value in read_later],
                nodes=nodes,
                initializers=[value for value in taken if value.is_initializer()],
                opset_imports=graph.opset_imports,
                name="stage",
            )
        )
        read_later.update(taken)
    return stages[::-1]


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """The values that `node` takes from its graph, in its loops and branches too."""
    yield from filter(None, node.inputs)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph().all_nodes():
                yield from (x for x in inner.inputs if x is not None and x.graph is node.graph)
