"""Gives a format 1 rank the graph with slots that format 2 stores, so that it can be refitted.

Its program is gone, but its model.onnx marks the nodes of each product with the weight's name.
"""

from collections.abc import Iterator
from itertools import groupby

import onnx
from onnx import TensorProto, helper

from lora_graph.export.lowering.emitter import MICROSOFT
from lora_graph.export.lowering.names import reads
from lora_graph.passes.add_slots import slot_names
from lora_graph.weights.storage import Plan, parts


def _slotted_weights(model: onnx.ModelProto, plan: Plan) -> set[str]:
    """The weights that only products read: a slot can stand for a change to these alone."""
    spans = list(_spans(model))
    elsewhere = {name for weight, nodes in spans if not weight for x in nodes for name in reads(x)}
    return {
        weight
        for weight, _ in spans
        if weight and elsewhere.isdisjoint(weight + p.suffix for p in parts(plan.recipes[weight]))
    }


def with_slots(model: onnx.ModelProto, plan: Plan) -> onnx.ModelProto:
    twin = onnx.ModelProto()
    twin.CopyFrom(model)
    graph, constants = twin.graph, {tensor.name for tensor in model.graph.initializer}
    del graph.node[:]
    declared, slotted = set(), _slotted_weights(model, plan)
    for weight, nodes in _spans(model):
        graph.node.extend(nodes)
        if weight not in slotted:
            continue
        made = {name for node in nodes for name in node.output}
        x = next(n for node in nodes for n in reads(node) if n not in made and n not in constants)
        y, label, (a, b) = nodes[-1].output[0], nodes[-1].name, slot_names(weight)
        base, down, up = (f"{label}/{step}" for step in ("base", "lora_a", "lora_b"))
        graph.node[-1].output[0] = base
        graph.node.extend(
            [
                helper.make_node("FusedMatMul", [x, a], [down], down, domain=MICROSOFT, transB=1),
                helper.make_node("FusedMatMul", [down, b], [up], up, domain=MICROSOFT, transB=1),
                helper.make_node("Add", [base, up], [y], f"{label}/lora"),
            ]
        )
        if weight not in declared:
            declared.add(weight)
            (out, features), width = plan.recipes[weight].shape, f"{weight}.lora_rank"
            shapes: dict[str, list[str | int]] = {a: [width, features], b: [out, width]}
            for name, shape in shapes.items():
                empty = [size if isinstance(size, int) else 0 for size in shape]
                graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
                graph.initializer.add(name=name, data_type=TensorProto.FLOAT, dims=empty)
    return twin


def _spans(model: onnx.ModelProto) -> Iterator[tuple[str, list[onnx.NodeProto]]]:
    """The nodes in runs: a product's, with its weight's name, or those between, with ""."""

    def mark(node: onnx.NodeProto) -> dict[str, str]:
        return {entry.key: entry.value for entry in node.metadata_props}

    for props, nodes in groupby(model.graph.node, mark):
        yield props.get("weight", ""), list(nodes)
