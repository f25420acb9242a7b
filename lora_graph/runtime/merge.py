"""In a joined graph, run the ranks' pieces of a layer as one.

    f(x A0ᵀ) B0ᵀ + f(x A1ᵀ) B1ᵀ   ->   h0 B0ᵀ + h1 B1ᵀ, where h0, h1 = split(f(x [A0; A1]ᵀ))

A small model's step costs as much in operators as in arithmetic, and each rank repeats them all.
Starting at a sum, we walk back through all ranks' nodes in step, down to the products that share
an input. A sum with any node that has no rule here stays as it is. ONNX Runtime concatenates the
weights once, as it loads.

The products by B stay apart: merged, they would round otherwise than ranks under MPI do, and in
int8 and int4 that changes tokens.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lora_graph.onnx_names import reads
from lora_graph.runtime.onnx_schema import INT64, INT_ATTRIBUTE, Graph

Values = tuple[str, ...]  # one for each rank
# Each rank's features, as the widths of sections. Merged, they lie section by section, and within
# a section rank by rank: [q0 k0 v0] and [q1 k1 v1] give [q0 q1 k0 k1 v0 v1].
Sections = tuple[tuple[int, ...], ...]

_ELEMENTWISE = {
    "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Clip", "Relu", "Sigmoid", "Tanh", "Erf", "Gelu",
    "QuickGelu",
}  # fmt: skip
_ROWS_A_TILE = 16
_PASTS, _SINKS = (3, 4), 11  # among GroupQueryAttention's inputs


class _Unlike(Exception):
    """The ranks' nodes are not one computation on different features."""


def merge_ranks(graph: Any, sums: Iterable[Values]) -> None:
    """`sums` are the terms of each all-reduce. A merged cache takes rank 0's name."""
    index = _Index(graph)
    regions, replaced = {}, set()
    for terms in sums:
        with suppress(_Unlike):
            region = _Region(index, terms)
            regions[region.place] = region
            replaced |= region.replaced

    nodes = []
    for place, node in enumerate(index.nodes):
        if place in regions:
            nodes += regions[place].made.node
        elif place not in replaced:
            nodes.append(node)
    for region in regions.values():
        graph.initializer.extend(region.made.initializer)
        for first, *others in region.caches:
            _heads(index.ports[first]).dim_value += sum(
                _heads(index.ports.pop(other)).dim_value for other in others
            )
    used = {name for node in nodes for name in reads(node)} | index.ports.keys()
    merged = Graph(
        name=graph.name,
        node=nodes,
        initializer=[tensor for tensor in graph.initializer if tensor.name in used],
        input=[value for value in graph.input if value.name in index.ports],
        output=[value for value in graph.output if value.name in index.ports],
    )
    graph.CopyFrom(merged)


class _Index:
    def __init__(self, graph: Any) -> None:
        self.nodes = list(graph.node)
        self.ports = {value.name: value for value in (*graph.input, *graph.output)}
        self.constants = {x.name: x for x in graph.initializer if x.name not in self.ports}
        self.makers = {name: at for at, node in enumerate(self.nodes) for name in node.output}
        self.readers: dict[str, set[int]] = defaultdict(set)
        for at, node in enumerate(self.nodes):
            for name in reads(node):
                self.readers[name].add(at)


class _Region:
    """The nodes and tensors that give all ranks the input of the products that one sum adds."""

    def __init__(self, index: _Index, terms: Values) -> None:
        self.index = index
        self.made = Graph()
        self.replaced: set[int] = set()  # places in the index
        self.caches: list[Values] = []  # inputs and outputs that become one
        self._outputs: dict[tuple[Values, Sections], list[str]] = {}
        self._names = (f"{terms[0]}/merged_{number}" for number in itertools.count())

        values, widths = self._contracted(terms)
        _require(len(set(values)) == len(values))
        self.replaced.clear()
        operands = [self._beside(values, _whole(widths)), self._constant(widths)]
        split = self.made.node.add(op_type="Split", input=operands, output=values)
        split.attribute.add(name="axis", i=-1, type=INT_ATTRIBUTE)
        self.place = index.makers[values[0]]
        # Whatever else reads a rank's own piece would keep that rank's nodes alive as well.
        private = {name for at in self.replaced for name in index.nodes[at].output}
        private -= {"", *values, *(name for names in self.caches for name in names)}
        _require(all(index.readers[x] <= self.replaced and x not in index.ports for x in private))

    def _contracted(self, terms: Values) -> tuple[Values, list[int]]:
        """The float inputs of the products that give `terms`, and their widths."""
        nodes = self._makers(terms, "FusedMatMul", "MatMulNBits", "MatMulIntegerToFloat")
        x = _inputs(nodes, 0)
        if nodes[0].op_type == "MatMulNBits":
            return x, [_attribute(node, "K") for node in nodes]
        if nodes[0].op_type == "FusedMatMul":
            _require(all(map(_is_transposing, nodes)))
        else:
            x = _inputs(self._makers(_inputs(self._makers(x, "QuantizeLinear"), 0), "Div"), 0)
        return x, [tensor.dims[1] for tensor in self._stored(_inputs(nodes, 1))]

    def _beside(self, values: Values, sections: Sections) -> str:
        """The ranks' values side by side, on their last axis."""
        if values[0] in self.index.constants:
            return self._vector(values, sections)
        nodes = self._makers(values)
        output = list(nodes[0].output).index(values[0])
        _require(tuple(node.output[output] for node in nodes) == values)
        key = tuple(node.output[0] for node in nodes), sections
        if nodes[0].op_type == "Split":
            sizes = tuple(map(self._integers, _inputs(nodes, 1)))
            _require(sections == _whole(own[output] for own in sizes))
            key = key[0], sizes
        if key not in self._outputs:
            self._outputs[key] = self._merge_features(nodes, key[1])
        return self._outputs[key][output]

    def _merge_features(self, nodes: Sequence[Any], sections: Sections) -> list[str]:
        first = nodes[0]
        match first.op_type:
            case kind if kind in _ELEMENTWISE:
                operands = [at for at, name in enumerate(first.input) if not self._is_scalar(name)]
                return self._merge(
                    nodes, {at: self._beside(_inputs(nodes, at), sections) for at in operands}
                )
            case "Split":
                # On another axis than the last, its sizes would not add up to the product's width.
                totals = self._constant(map(sum, zip(*sections, strict=True)))
                return self._merge(nodes, {0: self._beside(_inputs(nodes, 0), sections), 1: totals})
            case "Reshape":
                return self._merge_groups(nodes, sections)
            case "GroupQueryAttention":
                return self._merge_attention(nodes, sections)
            case "FusedMatMul" if _is_transposing(first):
                return self._merge(nodes, {1: self._rows(_inputs(nodes, 1), sections)})
            case "MatMulNBits":
                # It takes the last few rows of a matrix through another kernel.
                _require(not any(width % _ROWS_A_TILE for own in sections for width in own))
                merged = {at: self._rows(_inputs(nodes, at), sections) for at in (1, 2)}
                return self._merge(nodes, merged, "N")
            case "MatMulIntegerToFloat":
                merged = {at: self._rows(_inputs(nodes, at), sections) for at in (1, 3)}
                return self._merge(nodes, merged)
        raise _Unlike

    def _merge_groups(self, closers: Sequence[Any], sections: Sections) -> list[str]:
        """Features reshaped into groups and back, around a rotation or a norm of each group."""
        middles = self._makers(_inputs(closers, 0), "MatMul", "RMSNormalization")
        openers = self._makers(_inputs(middles, 0), "Reshape")
        size = self._integers(openers[0].input[1])[-1]
        _require(size > 0 and not any(width % size for own in sections for width in own))
        for opener, closer, own in zip(openers, closers, sections, strict=True):
            _require(self._integers(opener.input[1]) == (0, 0, sum(own) // size, size))
            _require(self._integers(closer.input[1]) == (0, 0, sum(own)))
        shape = list(self._constants(_inputs(middles, 1))[0].dims)
        if middles[0].op_type == "MatMul":
            _require(shape == [size, size])
        else:
            _require(shape == [size] and _attribute(middles[0], "axis") == -1)
        width, x = sum(map(sum, sections)), self._beside(_inputs(openers, 0), sections)
        (x,) = self._merge(openers, {0: x, 1: self._constant((0, 0, width // size, size))})
        (x,) = self._merge(middles, {0: x})
        return self._merge(closers, {0: x, 1: self._constant((0, 0, width))})

    def _merge_attention(self, nodes: Sequence[Any], sections: Sections) -> list[str]:
        heads = [(_attribute(x, "num_heads"), _attribute(x, "kv_num_heads")) for x in nodes]
        size = sections[0][0] // heads[0][0]
        _require(sections == _whole(size * queries for queries, _ in heads))
        _require(len({queries / keys for queries, keys in heads}) == 1)
        widths = tuple((size * queries, size * keys, size * keys) for queries, keys in heads)
        if nodes[0].input[1]:
            merged = {
                at: self._beside(_inputs(nodes, at), _whole(own[at] for own in widths))
                for at in range(3)
            }
        else:
            merged = {0: self._beside(_inputs(nodes, 0), widths)}
        if nodes[0].input[_SINKS]:
            merged[_SINKS] = self._vector(_inputs(nodes, _SINKS), _whole(q for q, _ in heads))
        merged |= {at: nodes[0].input[at] for at in _PASTS}
        outputs = self._merge(nodes, merged, "num_heads", "kv_num_heads")
        self.made.node[-1].output[1:] = nodes[0].output[1:]
        self.caches += [_inputs(nodes, at) for at in _PASTS]
        self.caches += [tuple(node.output[at] for node in nodes) for at in (1, 2)]
        return outputs

    def _vector(self, values: Values, sections: Sections) -> str:
        _require(all(len(tensor.dims) == 1 for tensor in self._constants(values)))
        return self._rows(values, sections)

    def _rows(self, values: Values, sections: Sections) -> str:
        """Stored weights, one under another. A section of rows is a range of its rank's file."""
        tensors, pieces = self._stored(values), []
        for tensor, own in zip(tensors, sections, strict=True):
            _require(tensor.external_data and tensor.dims[0] == sum(own))
            starts = itertools.accumulate(own, initial=0)
            pieces.append([self._range(tensor, *span) for span in zip(starts, own, strict=False)])
        ranges = [piece for section in zip(*pieces, strict=True) for piece in section]
        joined = self.made.node.add(op_type="Concat", input=ranges, output=[next(self._names)])
        joined.attribute.add(name="axis", i=0, type=INT_ATTRIBUTE)
        if values[0] in self.index.constants:
            return joined.output[0]
        return self._merge(self._makers(values), {0: joined.output[0]})[0]  # cast or transposed

    def _range(self, tensor: Any, start: int, count: int) -> str:
        piece = self.made.initializer.add()
        piece.CopyFrom(tensor)
        piece.name, piece.dims[0] = next(self._names), count
        place = {entry.key: entry for entry in piece.external_data}
        row = int(place["length"].value) // tensor.dims[0]
        place["offset"].value = str(int(place["offset"].value) + start * row)
        place["length"].value = str(count * row)
        return piece.name

    def _stored(self, values: Values) -> list[Any]:
        if values[0] not in self.index.constants:
            values = _inputs(self._makers(values, "Cast", "Transpose"), 0)
        return self._constants(values)

    def _merge(self, nodes: Sequence[Any], inputs: Mapping[int, str], *summed: str) -> list[str]:
        """One node for all. They must be equal, but for these inputs and `summed` attributes."""
        totals = {name: sum(_attribute(node, name) for node in nodes) for name in summed}
        merged = Graph(node=nodes).node
        outputs = [name and next(self._names) for name in nodes[0].output]
        for node in merged:
            node.name, node.output[:] = outputs[0], outputs
            for at, name in inputs.items():
                node.input[at] = name
            for attribute in node.attribute:
                if attribute.name in totals:
                    attribute.i = totals[attribute.name]
        _require(all(node == merged[0] for node in merged[1:]))
        self.made.node.append(merged[0])
        return outputs

    def _makers(self, values: Values, *kinds: str) -> list[Any]:
        _require(all(name in self.index.makers for name in values))
        places = [self.index.makers[name] for name in values]
        nodes = [self.index.nodes[at] for at in places]
        _require(len({(x.op_type, len(x.input), len(x.output)) for x in nodes}) == 1)
        _require(not kinds or nodes[0].op_type in kinds)
        self.replaced.update(places)
        return nodes

    def _constants(self, values: Values) -> list[Any]:
        _require(all(name in self.index.constants for name in values))
        return [self.index.constants[name] for name in values]

    def _is_scalar(self, name: str) -> bool:
        return not name or (name in self.index.constants and not self.index.constants[name].dims)

    def _integers(self, name: str) -> tuple[int, ...]:
        (tensor,) = self._constants((name,))
        _require(tensor.data_type == INT64 and tensor.raw_data)
        return tuple(np.frombuffer(tensor.raw_data, "<i8").tolist())

    def _constant(self, integers: Iterable[int]) -> str:
        values = np.fromiter(integers, "<i8")
        return self.made.initializer.add(
            name=next(self._names), data_type=INT64, dims=values.shape, raw_data=values.tobytes()
        ).name


def _require(condition: object) -> None:
    if not condition:
        raise _Unlike


def _whole(widths: Iterable[int]) -> Sections:
    return tuple((width,) for width in widths)


def _inputs(nodes: Sequence[Any], at: int) -> Values:
    _require(at < len(nodes[0].input))
    return tuple(node.input[at] for node in nodes)


def _attribute(node: Any, name: str) -> int:
    found = [attribute.i for attribute in node.attribute if attribute.name == name]
    _require(found)
    return found[0]


def _is_transposing(product: Any) -> bool:
    return [(attribute.name, attribute.i) for attribute in product.attribute] == [("transB", 1)]


def _heads(cache: Any) -> Any:
    return cache.type.tensor_type.shape.dim[1]
