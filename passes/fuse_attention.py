"""attention(rotary(q), rotary(k), v), from one product  ->  attention(qkv, cos table, sin table)

Expects a fused program. A decode step of a small model costs as much in nodes as in arithmetic,
and this takes three from each layer. The kernel looks its angles up by position, so each step
writes its own tokens' rows into a table of zeros; a stored table could outweigh the model.
"""

import operator

import torch
from torch import fx

from lora_graph.graph import meta, ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.program import ancestors, args, calls, rank_programs, shape_of, tidy, unpack
from lora_graph.passes.declining import declined

aten = torch.ops.aten

_HEAD_SIZE_STEP = 16  # with rotary inside, GroupQueryAttention takes multiples of this


def fuse_attention(program: fx.GraphModule) -> fx.GraphModule:
    for part in rank_programs(program):
        positions = next((node for node in part.graph.nodes if meta.POSITIONS in node.meta), None)
        tables: dict[fx.Node, fx.Node] = {}
        for node in calls(part, ops.cached_attention):
            if positions:
                _take_in_rotary(node, positions, tables)
            _take_packed(node)
    return tidy(program)


def _take_in_rotary(node: fx.Node, positions: fx.Node, tables: dict[fx.Node, fx.Node]) -> None:
    q, k, v, keys, values, *lengths = args(node)[:8]
    size = shape_of(keys)[3]
    match unpack(q), unpack(k):
        case (ops.rotary, q, cos, sin), (ops.rotary, k, *same) if same == [cos, sin]:
            if size != 2 * shape_of(cos)[2] or size % _HEAD_SIZE_STEP:
                declined(node, "fused rotary", f"the kernel does not turn heads of {size} values")
            elif not (_follows_from(cos, positions) and _follows_from(sin, positions)):
                declined(node, "fused rotary", "its angles depend on more than positions")
            else:
                for angles in (cos, sin):
                    if angles not in tables:
                        tables[angles] = Builder(node).call(
                            ops.by_position, angles, positions, lengths[2]
                        )
                node.args = (
                    q,
                    k,
                    v,
                    keys,
                    values,
                    *lengths,
                    tables[cos],
                    tables[sin],
                    *node.args[10:],
                )


def _follows_from(node: fx.Node, positions: fx.Node) -> bool:
    """Whether tokens at one position are sure to have one value of `node`."""
    sources = ancestors([node], until=lambda x: x is positions or x.target is aten.sym_size.int)
    return not any(x.op == "placeholder" for x in sources)


def _take_packed(node: fx.Node) -> None:
    split = args(node)[0].args[0] if args(node)[0].args else None
    pieces = [(operator.getitem, split, index) for index in range(3)]
    match unpack(split):
        case aten.split_with_sizes.default, qkv, [_, _, _], -1 if (
            list(map(unpack, node.args[:3])) == pieces
        ):
            node.args = (qkv, None, None, *node.args[3:])
