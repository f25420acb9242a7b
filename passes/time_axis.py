"""Tells the ops that treat each token alone from those that mix tokens."""

import math
import operator
from typing import Any

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.kinds import is_pointwise, mixed_dims, packet
from lora_graph.graph.program import args, inputs, is_tensor, shape_of

aten = torch.ops.aten

# Sizes reach these only as the sizes of their results.
_SHAPED = {
    aten.expand,
    aten.zeros,
    aten.ones,
    aten.full,
    aten.new_zeros,
    aten.new_ones,
    aten.new_full,
    aten.new_empty,
    aten.empty,
}
_ON_LEADING_AXES = {
    *(aten.permute.default, aten.one_hot.default, operator.getitem),
    *(aten.polar.default, aten.view_as_complex.default, aten.view_as_real.default),
    *(ops.rotary, ops.all_reduce),
}


class TimeAxis:
    """The batch and sequence axes of a program whose first input is ids."""

    def __init__(self, program: fx.GraphModule) -> None:
        self.batch, self.seq = shape_of(inputs(program)[0])

    def token_dims(self, node: fx.Node) -> set[int]:
        """The axes that count rows or places."""
        return {dim for dim, size in enumerate(shape_of(node)) if not isinstance(size, int)}

    def varies(self, node: fx.Node) -> bool:
        """Whether `node`'s size, or its value if it is a size, depends on the sequence's length."""
        value = node.meta["val"]
        if isinstance(value, torch.Tensor):
            return any(_has(size, self.seq) for size in shape_of(node))
        if isinstance(value, list | tuple):
            return any(map(self.varies, node.users))
        return hasattr(value, "node") and _has(value.node.expr, self.seq)

    def is_tokenwise(self, node: fx.Node) -> bool:
        """Whether each token's result depends on that token alone, wherever it stands."""
        if node.op != "call_function" or hasattr(node.meta["val"], "node"):
            return True
        tensors = [x for x in (node, *node.all_input_nodes) if is_tensor(x)]
        sizes = [x for x in node.all_input_nodes if hasattr(x.meta["val"], "node")]
        if not sizes and not any(map(self.token_dims, tensors)):
            return True
        if any(sum(_has(size, self.seq) for size in shape_of(x)) > 1 for x in tensors):
            return False
        if node.target is aten.reshape.default:
            return self._layout(node) == self._layout(args(node)[0])
        if packet(node) in _SHAPED:
            return not any(
                isinstance(argument, fx.Node) and argument in sizes for argument in node.args
            )
        return not sizes and self._keeps_tokens_apart(node)

    def _keeps_tokens_apart(self, node: fx.Node) -> bool:
        if is_pointwise(node) or node.target in _ON_LEADING_AXES:
            return True
        first: Any = node.all_input_nodes[0]
        dims = [args(node)[1]] if node.target is ops.all_gather else mixed_dims(node)
        if dims is not None:
            operands = [x for x in node.all_input_nodes if len(shape_of(x)) == len(shape_of(first))]
            if packet(node) in (aten.gather, aten.index_select):
                operands = [first]  # each index picks its own value
            return not any(self.token_dims(x) & set(dims) for x in operands)
        if node.target in (aten.linear.default, ops.expert_linear):
            return not self.token_dims(args(node)[1])
        if node.target in (aten.embedding.default, aten.index.Tensor):
            return not self.token_dims(first)
        if node.target in (aten.matmul.default, aten.bmm.default):
            return isinstance(shape_of(first)[-1], int)
        return False

    def _layout(self, node: fx.Node) -> tuple[Any, ...]:
        """The dynamic sizes in order, and the fixed sizes before and after them."""
        shape, dims = shape_of(node), self.token_dims(node)
        if not dims:
            return ()
        first, last = min(dims), max(dims)
        middle = [size for size in shape[first : last + 1] if size != 1]
        inner, middle[-1] = middle[-1].as_coeff_Mul()  # as in [tokens * experts, features]
        if middle == [self.batch, self.seq]:
            middle = [self.batch * self.seq]
        return math.prod(shape[:first]), *middle, inner * math.prod(shape[last + 1 :])


def _has(size: Any, symbol: Any) -> bool:
    return not isinstance(size, int) and symbol in size.free_symbols
