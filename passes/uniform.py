"""Tensors that hold one value throughout, as the padding mask of rows with no padding does."""

from typing import Any

import torch
from torch import fx

from lora_graph.graph.kinds import is_pointwise, packet
from lora_graph.graph.program import args, dtype_of, is_tensor

aten = torch.ops.aten

# None stands for the last argument.
_FILLS: dict[Any, float | None] = {
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), 1),
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros), 0),
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full, aten.scalar_tensor), None),
}
_MOVES = (aten.reshape, aten.permute, aten.expand, aten.slice, aten.index)


def filling(node: Any, depth: int = 16) -> float | None:
    """The value of a number, or of every element of a tensor if the graph shows it."""
    if (
        not is_tensor(node) or not depth
    ):  # or it would follow the residual stream through every layer
        return node if isinstance(node, int | float) else None
    if packet(node) in _FILLS:
        value = _FILLS[packet(node)]
        return filling(args(node)[-1]) if value is None else value
    if packet(node) in _MOVES:
        return filling(args(node)[0], depth - 1)
    if not is_pointwise(node):
        return None
    values = {}
    for x in node.all_input_nodes:
        if (value := filling(x, depth - 1)) is None:
            return None
        values[x] = torch.tensor([value], dtype=dtype_of(x))
    return node.target(*fx.map_arg(node.args, values.__getitem__), **node.kwargs).item()
