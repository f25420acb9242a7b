"""Joins the ranks' models into one, for ranks that share a process.

    all_reduce(x0, x1)  ->  Add(x0, x1)
    all_gather(x0, x1)  ->  Concat(x0, x1)

One session then runs a whole step on one thread pool, with no Python between the stages. What all
ranks compute alike, such as a norm, is computed once. The weights stay in the ranks' files.
"""

from collections.abc import Collection, Hashable, Sequence
from functools import reduce

import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, RemoveUnusedNodesPass

from lora_graph.export.stages import runs
from lora_graph.manifest.bundle import Rank, rank_name


def join(
    models: Sequence[ir.Model], shards: Sequence[Rank], shared: Collection[str], results: int
) -> ir.Model:
    """Takes `models` apart. The inputs in `shared`, and the first `results` outputs, which are
    rank 0's, keep their names. Every other value gets its `rank_name`.
    """
    graph = ir.Graph([], [], nodes=[], opset_imports=models[0].opset_imports, name="ranks")
    stages = [list(runs(model.graph)) for model in models]
    names = [output.name for output in models[0].graph.outputs[:results]]
    known: dict[Hashable, ir.Value] = {}
    outputs: list[ir.Value] = []
    for rank, (model, shard) in enumerate(zip(models, shards, strict=True)):
        outputs += model.graph.outputs[results if rank else 0 :]
        _adopt(graph, model.graph, rank, shard, shared, known)
    for stage in zip(*stages, strict=True):
        graph.extend(node for nodes, _ in stage for node in nodes)
        if collectives := [collective for _, collective in stage if collective]:
            result = _combine(graph, collectives)
            for collective in collectives:
                collective.outputs[0].replace_all_uses_with(result)
                collective.replace_input_with(0, None)
                outputs = [result if x is collective.outputs[0] else x for x in outputs]
    graph.outputs.extend(outputs)
    for output, name in zip(outputs, names, strict=False):
        output.name = name
    joined = ir.Model(graph, ir_version=models[0].ir_version)
    CommonSubexpressionEliminationPass()(joined)
    RemoveUnusedNodesPass()(joined)
    return joined


def _adopt(
    joined: ir.Graph,
    graph: ir.Graph,
    rank: int,
    shard: Rank,
    shared: Collection[str],
    known: dict[Hashable, ir.Value],
) -> None:
    """Rename a rank's values, free its nodes, and move over the inputs and tensors that are new."""
    for node in graph.all_nodes():
        node.name = node.name and rank_name(rank, node.name)
        for value in node.outputs:
            value.name = value.name and rank_name(rank, value.name)
    for body in graph.subgraphs():
        for value in (*body.inputs, *body.initializers.values()):
            value.name = rank_name(rank, str(value.name))
    inputs, tensors = dict.fromkeys(graph.inputs), list(graph.initializers.values())
    for owned in (graph.inputs, graph.outputs, graph.initializers):
        owned.clear()
    graph.remove(list(graph))
    checksums = {(weight.offset, weight.size): weight.checksum for weight in shard.weights}
    for value in inputs | dict.fromkeys(tensors):
        name, tensor = str(value.name), value.const_value
        key: object = None
        if value in inputs:
            key = name if name in shared else None
        elif not isinstance(tensor, ir.ExternalTensor):
            key = (tensor.dtype, tuple(tensor.shape), tensor.tobytes()) if tensor else None
        elif checksum := checksums.get((tensor.offset or 0, tensor.length or 0)):
            # By name too: a tied table that the head has repacked then stays on disk.
            key = name, checksum, tuple(tensor.shape)
        if key is not None and known.setdefault(key, value) is not value:
            value.replace_all_uses_with(known[key])
            continue
        value.name = name if name in shared else rank_name(rank, name)
        if isinstance(tensor, ir.ExternalTensor):
            place = rank_name(rank, str(tensor.location)), tensor.offset, tensor.length
            value.const_value = ir.ExternalTensor(
                *place, tensor.dtype, shape=tensor.shape, name=name
            )
        if value in inputs:
            joined.inputs.append(value)
        if tensor is not None:
            joined.register_initializer(value)


def _combine(graph: ir.Graph, collectives: Sequence[ir.Node]) -> ir.Value:
    first, pieces = collectives[0], [x for node in collectives for x in node.inputs if x]

    def add(kind: str, *operands: ir.Value, **attributes: int) -> ir.Value:
        graph.append(node := ir.node(kind, operands, attributes))
        return node.outputs[0]

    if first.op_type == "AllGather":
        result = add("Concat", *pieces, axis=first.attributes["axis"].as_int())
    else:
        result = reduce(lambda total, piece: add("Add", total, piece), pieces)
    result.type, result.shape = first.outputs[0].type, first.outputs[0].shape
    return result
