"""A kept adapter's own head: a classifier, or the steps after sentence-transformers' pooling.

A head is small, so the adapter's file holds it whole. In the graph with slots, each weight that is
made from a head's parameters is also an input, which takes the stored weight's place when fed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from lora_graph.export.lowering.names import rename
from lora_graph.models.source import Source
from lora_graph.weights.factors import NotLowRank
from lora_graph.weights.read import blocks, sharing
from lora_graph.weights.recipes import ZEROS, Parameter, Recipe, folded, parameters, rewrite, select
from lora_graph.weights.storage import Plan, encode, parts

LABEL_COUNT = "/label_count"  # an input [1]: a head with fewer labels is padded, and then cut


def head_paths(source: Source) -> set[str]:
    model: Any = source.module
    if source.task is None:
        return set()
    body = model if hasattr(model, "sentence_steps") else model.base_model
    inside = {
        id(x) for name, x in body.named_parameters() if not name.startswith("sentence_steps.")
    }
    return {path for path, x in model.named_parameters() if id(x) not in inside}


def open_head(source: Source, slotted: onnx.ModelProto, plan: Plan) -> None:
    """Let one rank's graph be fed another head."""
    graph, own = slotted.graph, _weights(plan, head_paths(source))
    names = {weight + part.suffix for weight, recipe in own.items() for part in parts(recipe)}
    inputs = {value.name for value in graph.input}
    if source.task and source.task.labels and LABEL_COUNT not in inputs:
        _cut_labels(graph, source.task.output, len(source.task.labels))
        names.add(LABEL_COUNT)
    graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if tensor.name in names - inputs
    )


def head_of(source: Source, adapter: Source) -> dict[str, Recipe]:
    """The adapter's head, in the shapes of `source`'s. Empty if the two are the same."""
    ours, theirs = (len(x.task.labels) if x.task else 0 for x in (source, adapter))
    paths = head_paths(source)
    if theirs > ours:
        raise NotLowRank(f"its {theirs} labels, since the bundle's own head has room for {ours}")
    if paths != head_paths(adapter):
        return {}
    head = {path: _trained(adapter, path) for path in paths}
    if all(recipe == _trained(source, path) for path, recipe in head.items()):
        return {}
    for path, recipe in head.items():
        shape = source.weights[path].shape
        if recipe.shape != shape:
            if (recipe.shape, shape[0]) != ((theirs, *shape[1:]), ours):
                raise NotLowRank(f"the shape of {path}")
            head[path] = select(recipe, 0, [*range(theirs), *[ZEROS] * (ours - theirs)])
    return head


def head_tensors(
    head: dict[str, Recipe], adapter: Source, plan: Plan, inputs: set[str]
) -> dict[str, torch.Tensor]:
    """What one rank is fed for `head`, stored as the bundle's own head is."""

    def swap(part: Recipe) -> Recipe:
        if not isinstance(part, Parameter):
            return part
        return replace(part, source=head.get(part.path) or _trained(adapter, part.path))

    tensors = {}
    if head and adapter.task and adapter.task.labels:
        tensors[LABEL_COUNT] = torch.tensor([len(adapter.task.labels)])
    for weight, old in _weights(plan, set(head)).items():
        recipe = rewrite(old, swap)
        with sharing():
            pieces = zip(*(encode(recipe, block) for block in blocks(recipe.shape)), strict=True)
            for part, own in zip(parts(recipe), pieces, strict=True):
                whole = torch.cat([piece.flatten() for piece in own])
                tensors[weight + part.suffix] = whole.view(part.dtype).reshape(part.shape)
    if tensors.keys() - inputs:
        raise NotLowRank("its head, which this bundle's graphs cannot be fed")
    return tensors


def _trained(source: Source, path: str) -> Recipe:
    return folded(source.weights[path], source.updates.get(path, ()))


def _weights(plan: Plan, paths: set[str]) -> dict[str, Recipe]:
    """Those of a rank's weights that are made from any of `paths`."""
    return {
        weight: recipe
        for weight, recipe in plan.recipes.items()
        if paths and any(parameter.path in paths for parameter in parameters(recipe))
    }


def _cut_labels(graph: onnx.GraphProto, output: str, count: int) -> None:
    whole, start, axis = (f"/{output}/{name}" for name in ("whole", "start", "axis"))
    for node in graph.node:
        rename(node, {output: whole})
    constants: Sequence[tuple[str, int]] = (start, 0), (LABEL_COUNT, count), (axis, 1)
    graph.initializer.extend(numpy_helper.from_array(np.array([n]), name) for name, n in constants)
    graph.node.append(helper.make_node("Slice", [whole, start, LABEL_COUNT, axis], [output]))
    result = next(value for value in graph.output if value.name == output)
    result.type.tensor_type.shape.dim[1].dim_param = "labels"
