"""Gives attention a KV cache and each scan its last state, so that a step runs only new tokens.

    attention(q, k, v)  ->  cached_attention(q, k, v, past keys, past values, lengths)
    gated_scan(a, b)    ->  gated_scan(a, b, past state)
    positions           ->  positions + past_lengths

Expects a decoder, from `select_logits`. If any other op mixes tokens, it stays one that reruns the
sequence, and a note says why. Each new input has `meta["state"]`: its kind and its next value.
"""

import operator
from functools import cached_property
from typing import Any

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.kinds import packet
from lora_graph.graph.program import (
    args,
    facts,
    inputs,
    outputs,
    rank_programs,
    shape_of,
    tidy,
    unpack,
)
from lora_graph.passes.time_axis import TimeAxis

aten = torch.ops.aten

_HEAD_SIZE_STEP = 8  # GroupQueryAttention takes multiples of this


def add_state(program: fx.GraphModule) -> fx.GraphModule:
    known = facts(program)
    if known.decoder is None:
        return program
    steps = [_Step(part) for part in rank_programs(program)]
    stubborn = [node for step in steps for node in step.mixers if step.rewriter(node) is None]
    if stubborn:
        op = getattr(packet(stubborn[0]), "__name__", "an op")
        known.notes.append(
            f"{stubborn[0].meta['module'] or 'forward'} mixes positions ({op}) in a way that no "
            "cache holds, so each step of generation reruns the whole sequence."
        )
        return program
    for step in steps:
        step.rewrite()
    known.decoder.cached = True
    known.decoder.ragged = steps[0].ragged
    known.decoder.refill_at = sorted(steps[0].switches)
    return tidy(program)


class _Step:
    """Rewrites one rank's program."""

    def __init__(self, program: fx.GraphModule) -> None:
        self.program, self.time = program, TimeAxis(program)
        self.ids, self.past_lengths, self.new_lengths, self.wanted = inputs(program)
        # What follows the wanted tokens' selection is tokenwise already.
        selections = set(self.wanted.users)
        self.mixers = []
        for node in program.graph.nodes:
            if node in selections or selections.intersection(node.all_input_nodes):
                selections.add(node)
            elif not self.time.is_tokenwise(node):
                self.mixers.append(node)
        self.top = Builder(self.wanted.next)
        self.layer = 0  # counts the ops that have a state
        self.ragged = True
        self.switches: set[int] = set()

    def rewriter(self, node: fx.Node) -> Any:
        tokens = (self.time.batch, self.time.seq)
        match unpack(node):
            case ops.attention, q, k, _, None, *_, True, _ if (
                shape_of(q)[:2] == shape_of(k)[:2] == tokens
            ):
                return self._cache_attention
            case ops.gated_scan, a, _, None if shape_of(a)[:2] == tokens:
                return self._carry_scan
            case ops.positions, _:
                return lambda build, node: self.positions
            case (aten.arange.default, _) | (aten.arange.start, 0, _) if (
                shape_of(node) == tokens[1:]
            ):
                return self._shared_positions
            case aten.slice.Tensor, table, dim, 0 | None, _, 1 if shape_of(node)[dim] == tokens[1]:
                return None if self.time.token_dims(table) else self._slide_table
            case aten.max.default, source if source.target is ops.positions and _switch(node):
                return self._note_switch
        return None

    def rewrite(self) -> None:
        for node, rewriter in [(node, self.rewriter(node)) for node in self.mixers]:
            if new := rewriter(Builder(node), node):
                node.replace_all_uses_with(new)
            self.layer += node.target in (ops.attention, ops.gated_scan)

    @cached_property
    def places(self) -> fx.Node:
        return self.top.call(aten.arange.default, self.top.size(self.time.seq))

    @cached_property
    def last_places(self) -> fx.Node:
        return self.top.reshape(
            self.top.call(aten.sub.Tensor, self.new_lengths, 1), (self.time.batch, 1)
        )

    @cached_property
    def positions(self) -> fx.Node:
        """Padding repeats a row's last position, so that it stays inside any table."""
        past = self.top.reshape(self.past_lengths, (self.time.batch, 1))
        places = self.top.call(aten.minimum.default, self.places, self.last_places)
        positions = self.top.call(aten.add.Tensor, places, past)
        positions.meta["positions"] = True
        return positions

    @cached_property
    def lengths(self) -> tuple[fx.Node, ...]:
        """As GroupQueryAttention takes them: new tokens, last positions, and the longest row."""
        call = self.top.call
        totals = call(aten.add.Tensor, self.past_lengths, self.new_lengths)
        lengths = self.new_lengths, call(aten.sub.Tensor, totals, 1), call(aten.max.default, totals)
        return tuple(self.top.cast(x, torch.int32) for x in lengths)

    def _first_row(self, build: Builder) -> fx.Node:
        """One set of positions for all the rows, which must then agree."""
        self.ragged = False
        return build.call(aten.select.int, self.positions, 0, 0)

    def _shared_positions(self, build: Builder, node: fx.Node) -> fx.Node:
        return build.cast(self._first_row(build), node.meta["val"].dtype)

    def _slide_table(self, build: Builder, node: fx.Node) -> fx.Node:
        return build.call(aten.index_select.default, *args(node)[:2], self._first_row(build))

    def _note_switch(self, build: Builder, node: fx.Node) -> None:
        self.ragged = False
        self.switches.add(_switch(node))

    def _new_state(self, build: Builder, name: str, shape: list[Any]) -> fx.Node:
        return build.input(f"past_{name}", [self.ids.meta["val"].shape[0], *shape], torch.float32)

    def _carry(self, past: fx.Node, present: fx.Node, kind: str) -> None:
        past.meta["state"] = kind, len(outputs(self.program))
        self.program.graph.output_node().args = ((*outputs(self.program), present),)

    def _cache_attention(self, build: Builder, node: fx.Node) -> fx.Node:
        q, k, v, _, sinks, size, scale, softcap, _, window = args(node)
        heads = shape_of(k)[2] // size
        value_size = shape_of(v)[2] // heads
        padded = -(-max(size, value_size) // _HEAD_SIZE_STEP) * _HEAD_SIZE_STEP
        sizes = (q, size), (k, size), (v, value_size)
        qkv = [_resize_heads(build, x, old, padded) for x, old in sizes]
        shape = [heads, build.new_axis("capacity"), padded]
        pasts = [
            self._new_state(build, f"{name}_{self.layer}", shape) for name in ("keys", "values")
        ]
        options = None, None, sinks, scale, softcap, window
        step = build.call(ops.cached_attention, *qkv, *pasts, *self.lengths, *options)
        result, *presents = (build.call(operator.getitem, step, index) for index in range(3))
        for past, present in zip(pasts, presents, strict=True):
            self._carry(past, present, "appended")
        return _resize_heads(build, result, padded, value_size)

    def _carry_scan(self, build: Builder, node: fx.Node) -> fx.Node:
        batch, _, channels = shape_of(node)
        past = self._new_state(build, f"state_{self.layer}", [channels])
        states = build.call(ops.gated_scan, *args(node)[:2], past)
        last = build.call(ops.take_tokens, states, self.last_places)
        self._carry(past, build.reshape(last, (batch, channels)), "replaced")
        return states


def _resize_heads(build: Builder, x: fx.Node, size: int, new_size: int) -> fx.Node:
    """Pad each head with zeros, which add nothing to a score, or trim them off again."""
    if size == new_size:
        return x
    *tokens, features = shape_of(x)
    x = build.reshape(x, (*tokens, features // size, size))
    if new_size > size:
        x = build.call(aten.constant_pad_nd.default, x, [0, new_size - size])
    else:
        x = build.slice(x, 3, 0, new_size)
    return build.reshape(x, (*tokens, features // size * new_size))


def _switch(longest: fx.Node) -> int:
    """N, if the greatest position is read only to ask whether the length is past N; else 0."""
    match (
        [unpack(user) for user in longest.users],
        [unpack(x) for u in longest.users for x in u.users],
    ):
        case [(aten.add.Tensor, _, 1)], [(aten.gt.Scalar, _, int(length))]:
            return length
    return 0
