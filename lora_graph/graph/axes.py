"""Names a trace's dynamic axes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import sympy
from torch import Tensor
from torch.export import ExportedProgram

from lora_graph.graph.program import dim_of
from lora_graph.private.torch import check, pytree

_AXIS_NAMES = {0: "batch", 1: "seq"}


def example_values(exported: ExportedProgram) -> list[Any]:
    """The fake tensors of the model's own inputs."""
    names = exported.graph_signature.user_inputs
    return [
        node.meta["val"]
        for node in exported.graph.find_nodes(op="placeholder")
        if node.name in names
    ]


def name_axes(exported: ExportedProgram) -> dict[sympy.Symbol, str]:
    names: dict[sympy.Symbol, str] = {}
    for tensor in example_values(exported):
        for dim, size in enumerate(tensor.shape):
            name = _AXIS_NAMES.get(dim, f"axis{dim}")
            for symbol in getattr(dim_of(size), "free_symbols", ()):
                taken = sum(other.startswith(name) for other in names.values())
                names.setdefault(symbol, f"{name}_{taken}" if taken else name)
    return names


def axis_name(size: sympy.Expr, axes: Mapping[sympy.Symbol, str]) -> str:
    """Such as "seq", or "seq + 1" for a size that follows from another."""
    return str(size.xreplace({symbol: sympy.Symbol(name) for symbol, name in axes.items()}))


def share_batch(exported: ExportedProgram, examples: Sequence[Tensor]) -> None:
    """Give one batch axis to inputs whose examples have equally many rows.

    torch joins two axes only where an op needs them equal. They stay apart if the model sets one
    against the other, as in a table of scores, or stacks them.
    """
    values = example_values(exported)
    elsewhere = {symbol for x in values for size in x.shape[1:] for symbol in _symbols(size)}
    rows = [
        (x.shape[0], len(example))
        for x, example in zip(values, examples, strict=True)
        if x.ndim and isinstance(dim_of(x.shape[0]), sympy.Symbol)
        if dim_of(x.shape[0]) not in elsewhere
    ]
    for (one, given), (other, also_given) in combinations(rows, 2):
        a, b = dim_of(one), dim_of(other)
        if a == b or given != also_given:
            continue
        if not any({a, b} <= dims or a + b in dims for dims in _shapes(exported)):
            check(one == other)


def _symbols(size: Any) -> set[sympy.Symbol]:
    return getattr(dim_of(size), "free_symbols", set())


def _shapes(exported: ExportedProgram) -> Iterator[set[Any]]:
    for node in exported.graph.nodes:
        for value in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, Tensor):
                yield set(map(dim_of, value.shape))
