"""Puts a collective wherever a placement differs from what its user needs.

    Partial    ->  Replicate    all_reduce
    Split      ->  Replicate    all_gather
    Replicate  ->  Split        take_share, which sends nothing

Expects a placed program. Leaves every op with inputs that lie as it needs them.
"""

import torch
from torch import fx

from lora_graph.graph import meta, ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.placements import Partial, Placement, Replicate, Split
from lora_graph.graph.program import args, require, tidy

aten = torch.ops.aten


def insert_collectives(program: fx.GraphModule) -> fx.GraphModule:
    require(program, meta.NEEDS, by="place", then="insert_collectives")
    whole: dict[fx.Node, fx.Node] = {}
    shares: dict[tuple[fx.Node, Placement], fx.Node] = {}
    for node in list(program.graph.nodes):
        build = Builder(node)
        for x, needed in node.meta.pop(meta.NEEDS).items():
            if x not in node.all_input_nodes or x.meta[meta.PLACEMENT] == needed:
                continue
            if x not in whole:
                whole[x] = _make_whole(build, x)
            new = whole[x]
            if isinstance(needed, Split):
                if (new, needed) not in shares:
                    shares[new, needed] = _placed(build.call(ops.take_share, new), needed)
                new = shares[new, needed]
            node.replace_input_with(x, new)
    for node in program.graph.nodes:
        node.meta[meta.SETTLED] = True
    return tidy(program)


def _make_whole(build: Builder, x: fx.Node) -> fx.Node:
    match x.meta[meta.PLACEMENT]:
        case Partial():
            build.module = _summed_module(x)
            total = _placed(build.call(ops.all_reduce, x))
            if x.target is aten.linear.default and (bias := args(x)[2]):
                # After the sum, or it would count once for each rank.
                x.update_arg(2, None)
                return _placed(build.call(aten.add.Tensor, total, bias))
            return total
        case Split(dim=dim):
            build.module = x.meta[meta.MODULE]
            return _placed(build.call(ops.all_gather, x, dim, 1))
    return x


def _summed_module(x: fx.Node) -> str:
    while x.target in (aten.reshape.default, aten.permute.default):
        x = x.all_input_nodes[0]
    return x.meta[meta.MODULE]


def _placed(node: fx.Node, placement: Placement | None = None) -> fx.Node:
    node.meta[meta.PLACEMENT] = placement or Replicate()
    return node
