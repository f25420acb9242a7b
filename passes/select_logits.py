"""logits for every place  ->  logits for the `wanted` places alone.

Expects a split program. If it maps ids to next-token logits, this makes it a decoder: it gains the
inputs past_lengths, new_lengths and wanted, and all that follows the last op to mix tokens runs on
the wanted tokens only. Any other program is left as it is.
"""

from typing import Any

import sympy
import torch
from torch import fx

from lora_graph.errors import InputError
from lora_graph.graph import meta, ops
from lora_graph.graph.builder import Builder, is_buildable
from lora_graph.graph.program import (
    calls,
    dim_of,
    facts,
    inputs,
    is_tensor,
    outputs,
    rank_programs,
    shape_of,
    tidy,
)
from lora_graph.manifest.graphs import NEW_LENGTHS, PAST_LENGTHS, WANTED, Decoder
from lora_graph.passes.sharding.vocabulary import split_by_layout
from lora_graph.passes.time_axis import TimeAxis

aten = torch.ops.aten


def select_logits(program: fx.GraphModule) -> fx.GraphModule:
    known, first = facts(program), rank_programs(program)[0]
    if (logits := _logits_place(first)) is None:
        if known.causal_lm:
            raise InputError(
                "This model's code fixes the batch size or the sequence length while it is traced, "
                "as a Python loop over tokens does, so one graph cannot serve every prompt. Export "
                "a model whose forward works on whole tensors."
            )
        return program
    known.decoder = Decoder(
        ids=str(inputs(first)[0].target),
        logits=known.outputs[logits],
        cached=False,
        ragged=False,
        split_logits=len(known.outputs) == 1 and _gathers_finished_logits(first),
    )
    for part in rank_programs(program):
        _select(part)
    return tidy(program)


def _logits_place(program: fx.GraphModule) -> int | None:
    """Which output holds next-token logits, if the one input is ids and all are by token."""
    known, (ids, *others), results = facts(program), inputs(program), outputs(program)
    axes = shape_of(ids)
    others = others[known.has_encoder :]
    if others or len(axes) != 2 or sum(isinstance(axis, sympy.Symbol) for axis in set(axes)) != 2:
        return None
    if any(shape_of(result)[:2] != axes for result in results):
        return None
    place = known.outputs.index("logits") if "logits" in known.outputs else 0
    shape = shape_of(results[place])
    return place if known.causal_lm or shape[2:] == (ids.meta.get(meta.BOUND),) else None


def _gathers_finished_logits(program: fx.GraphModule) -> bool:
    """Whether the output is the last gather's pieces of the layout, with only the padding cut."""
    layout, node = facts(program).layout, outputs(program)[0]
    # The model's own ops have a placement. Those that trim a gather came later, and have none.
    while (
        node.target is not ops.all_gather
        and meta.PLACEMENT not in node.meta
        and node.all_input_nodes
    ):
        node = node.all_input_nodes[0]
    if layout is None or [node] != calls(program, *ops.COLLECTIVES)[-1:]:
        return False
    is_whole = shape_of(outputs(program)[0])[-1] == layout.vocab_size
    return is_whole and node.meta.get(meta.PIECES) == split_by_layout(layout, 2)


def _select(program: fx.GraphModule) -> None:
    time = TimeAxis(program)
    build = Builder(program.graph.output_node())
    batch = inputs(program)[0].meta["val"].shape[0]
    build.input(PAST_LENGTHS, [batch], torch.int64)
    build.input(NEW_LENGTHS, [batch], torch.int64)
    places = build.input(WANTED, [batch, build.new_axis(WANTED)], torch.int64)
    shorter = {time.seq: shape_of(places)[1]}

    tail = _tail(program, time)
    new: dict[fx.Node, Any] = {}

    def narrowed(x: fx.Node) -> Any:
        if x not in new and time.varies(x):
            if is_tensor(x):
                new[x] = build.call(ops.take_tokens, x, places)
            else:
                new[x] = build.size(sympy.sympify(dim_of(x.meta["val"])).xreplace(shorter))
        return new.get(x, x)

    for node in tail:
        new[node] = build.copy(node, narrowed)
    build.node.args = (tuple(map(narrowed, outputs(program))),)


def _tail(program: fx.GraphModule, time: TimeAxis) -> list[fx.Node]:
    """The longest tokenwise run of last ops that reads only [batch, seq, ...] from before."""

    def can_narrow(x: fx.Node) -> bool:
        if is_tensor(x):
            return shape_of(x)[:2] == (time.batch, time.seq)
        return isinstance(x.meta["val"], torch.SymInt) and is_buildable(dim_of(x.meta["val"]))

    read = set(outputs(program))
    run: list[fx.Node] = []
    longest = 0
    for node in reversed(program.graph.nodes):
        if node.op != "call_function" or hasattr(node.meta["val"], "node"):
            continue
        if not time.is_tokenwise(node):
            break
        run.append(node)
        read = (read - {node}) | set(filter(time.varies, node.all_input_nodes))
        if all(map(can_narrow, read)):
            longest = len(run)
    return run[:longest][::-1]
