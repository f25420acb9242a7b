"""Reads and changes the names that an ONNX node uses, its subgraphs' included."""

from collections.abc import Iterator, Mapping
from typing import Any


def reads(node: Any) -> Iterator[str]:
    """The values that `node` takes from the graph it stands in."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        own = _defined_in(graph)
        yield from (name for inner in graph.node for name in reads(inner) if name not in own)


def rename(node: Any, names: Mapping[str, str], local: str = "") -> None:
    """Apply `names`, and prefix `local` to the values that `node`'s subgraphs define."""
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for graph in _subgraphs(node):
        inside = {**names, **{name: local + name for name in _defined_in(graph)}}
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = inside.get(value.name, value.name)
        for inner in graph.node:
            rename(inner, inside, local)


def _subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _defined_in(graph: Any) -> set[str]:
    names = {value.name for value in (*graph.input, *graph.initializer)}
    return names | {name for node in graph.node for name in node.output if name}
