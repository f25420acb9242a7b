"""Runs a program in torch, whole or split."""

from collections.abc import Generator
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx, nn

from lora_graph.graph import meta, ops
from lora_graph.graph.program import (
    args,
    dtype_of,
    facts,
    inputs,
    new_program,
    rank_programs,
    shape_of,
)
from lora_graph.manifest.graphs import NEW_LENGTHS, PAST_LENGTHS, WANTED

_LIMIT = 1e-4


def execute(program: fx.GraphModule, **tensors: Tensor) -> dict[str, Tensor]:
    """The program's outputs by name. A decoder starts from no past, and gives every logit."""
    given = [tensors[str(node.target)] for node in inputs(program) if node.target in tensors]
    with torch.no_grad():
        results = Ranks(rank_programs(program))(*given)
    return dict(zip(facts(program).outputs, results, strict=False))


def evaluate(node: fx.Node, sizes: dict[Any, int]) -> Any:
    """The value of one node, where the program's inputs are zeros of these sizes."""

    @cache
    def value(x: fx.Node) -> Any:
        if x.op == "placeholder":
            return torch.zeros([sizes.get(size, size) for size in shape_of(x)], dtype=dtype_of(x))
        if x.target is torch.ops.aten.sym_size.int:
            return sizes[shape_of(args(x)[0])[args(x)[1]]]
        arguments, named = fx.map_arg((x.args, x.kwargs), value)
        return x.target(*arguments, **named)  # type: ignore[operator]

    return value(node)


def difference(actual: Tensor, expected: Tensor) -> str | None:
    """How two results differ, if by more than 1e-4 of the largest value."""
    if actual.shape != expected.shape:
        return f"the shape is {list(actual.shape)}, not {list(expected.shape)}"
    actual, expected = actual.double(), expected.double()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    if torch.allclose(actual, expected, rtol=0, atol=_LIMIT * scale, equal_nan=True):
        return None
    return f"values up to {scale:.3g} are off by as much as {(actual - expected).abs().max():.3g}"


class Ranks(nn.ModuleList):
    """The ranks' programs, run side by side from one collective to the next."""

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        runs = [_run_rank(program, tensors) for program in self]
        reached = [next(run) for run in runs]
        while (node := reached[0][0]).op != "output":
            pieces = [piece for _, piece in reached]
            if node.target is ops.all_reduce:
                whole = torch.stack(pieces).sum(0)
            else:
                whole = torch.cat(pieces, args(node)[1])
            reached = [run.send(whole) for run in runs]
        return reached[0][1]


def join_ranks(whole: fx.GraphModule, ranks: list[fx.GraphModule]) -> fx.GraphModule:
    """The program that stands for `whole` once it is split. It keeps `whole`'s inputs."""
    graph = fx.Graph()
    graph.output(graph.call_module("ranks", tuple(map(graph.node_copy, inputs(whole)))))
    root = nn.Module()
    root.ranks = Ranks(ranks)
    return new_program(graph, facts(whole), root)


def describe(program: fx.GraphModule) -> str:
    """The program as text, a line for each node, with shapes and placements."""
    names = {symbol: type(symbol)(name) for symbol, name in facts(program).axes.items()}
    lines = []
    for rank, part in enumerate(parts := rank_programs(program)):
        if len(parts) > 1:
            lines.append(f"# rank {rank}")
        for node in part.graph.nodes:
            kind = node.op if node.op != "call_function" else node.target.__name__
            line = f"{node.name} = {kind}({', '.join(map(str, node.args))})"
            if isinstance(node.meta.get("val"), Tensor):
                shape = [s if isinstance(s, int) else s.xreplace(names) for s in shape_of(node)]
                line += f"  # {shape} {node.meta.get(meta.PLACEMENT, '')}".rstrip()
            lines.append(line)
    return "\n".join(lines)


def _run_rank(program: Any, tensors: tuple[Tensor, ...]) -> Generator[Any, Any, None]:
    """Yields at each collective with the rank's piece, and at the end with the outputs."""
    env: dict[fx.Node, Any] = dict(zip(inputs(program), tensors, strict=False))
    for node in program.graph.nodes:
        arguments, named = fx.map_arg((node.args, node.kwargs), env.__getitem__)
        if node.op == "placeholder":
            if node not in env:
                env[node] = _fresh_start(node, tensors[0])
        elif node.op == "output" or node.target in ops.COLLECTIVES:
            env[node] = yield node, arguments[0]
        else:
            env[node] = node.target(*arguments, **named)
        for source in node.all_input_nodes:
            if max(source.users) is node:
                del env[source]


def _fresh_start(node: fx.Node, ids: Tensor) -> Tensor:
    batch, seq = ids.shape
    steps = {
        PAST_LENGTHS: torch.zeros(batch, dtype=torch.int64),
        NEW_LENGTHS: torch.full((batch,), seq),
        WANTED: torch.arange(seq).repeat(batch, 1),
    }
    if node.target in steps:
        return steps[str(node.target)]
    sizes = [size if isinstance(size, int) else 0 for size in shape_of(node)[1:]]
    return torch.zeros(batch, *sizes, dtype=dtype_of(node))
