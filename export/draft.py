"""The manifest of a lowered program, less what only writing its files can tell."""

import math

import sympy
from torch import fx

from lora_graph.export.lowering.emitter import numpy_dtype
from lora_graph.export.lowering.model import Lowered, collective_names, named_shape, output_names
from lora_graph.graph import meta, ops
from lora_graph.graph.program import (
    args,
    calls,
    dtype_of,
    facts,
    inputs,
    is_tensor,
    outputs,
    rank_programs,
    shape_of,
)
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import Rank, Replicated
from lora_graph.manifest.graphs import Collective, Decoder, Entry, Stage, State, TensorSpec
from lora_graph.models.source import Source
from lora_graph.weights.storage import Plan, parts

_LONG, _LIVE_AT_ONCE = 4096, 4
_LONGEST_SOURCE = 4096  # if the model sets no limit; an encoder's memory grows with its square


def draft_manifest(
    program: fx.GraphModule, lowered: list[Lowered], source: Source, slots_by_row: bool
) -> Manifest:
    known, ranks = facts(program), rank_programs(program)
    given = [_input(node, source) for node in inputs(program) if meta.DEFAULT not in node.meta]
    encode = [_encode_entry(program, given.pop())] if known.has_encoder else []
    decoder = known.decoder and _decoder(known.decoder, program, source)
    return Manifest(
        entry="step" if decoder else "forward",
        export_id="",
        ranks=known.ranks,
        precision=known.precision,
        target=known.target,
        vocab_layout=known.layout,
        inputs=given,
        outputs=[_spec(*pair) for pair in zip(known.outputs, outputs(ranks[0]), strict=False)],
        max_sizes=known.max_sizes,
        min_sizes=known.min_sizes,
        conditions=known.conditions,
        other_entries=encode,
        decoder=decoder,
        encoder_decoder=source.encoder_decoder,
        task=source.task,
        slots_by_row=slots_by_row,
        # int4 would gain a fifth of a short wait, and keep a fifth more memory.
        packs_in_parallel=(known.precision, known.target) == ("int8", "cpu"),
        schedule=_schedule(ranks[0], encoder=False),
        shards=[_rank(part, rank.plan) for part, rank in zip(ranks, lowered, strict=True)],
        model=source.model,
        adapter=source.adapter,
        folded=sorted(known.folded),
        replicated=[_as_stored(matrix, lowered[0].plan) for matrix in known.replicated],
        notes=[*source.notes, *known.notes],
    )


def _schedule(program: fx.GraphModule, encoder: bool) -> list[Stage]:
    collectives = [
        _collective(index, node)
        for index, node in enumerate(calls(program, *ops.COLLECTIVES))
        if (meta.ENCODER in node.meta) == encoder
    ]
    return [
        Stage(file=f"{'encode' if encoder else 'stage'}{index}.onnx", collective=collective)
        for index, collective in enumerate([*collectives, None])
    ]


def _encode_entry(program: fx.GraphModule, source: TensorSpec) -> Entry:
    """It takes one source at a time, so none is padded."""
    known, (batch, length, *_) = facts(program), source.shape
    most = {str(batch): 1}
    if isinstance(length, str):
        most[length] = known.max_sizes.get(length, _LONGEST_SOURCE)
    return Entry(
        entry="encode",
        inputs=[source],
        outputs=[],
        schedule=_schedule(rank_programs(program)[0], encoder=True),
        min_sizes=known.min_sizes,
        max_sizes=most,
        conditions=known.conditions,
    )


def _rank(program: fx.GraphModule, plan: Plan) -> Rank:
    rank = Rank(weights=[], weights_size=plan.size)
    for state in _states(program):
        (rank.written_once if state.kind == "write_once" else rank.states).append(state)
    return rank


def _decoder(decoder: Decoder, program: fx.GraphModule, source: Source) -> Decoder:
    longest = facts(program).max_sizes.get(str(named_shape(inputs(program)[0])[1]))
    pair_bytes = 0 if decoder.cached else sum(map(_pair_bytes, rank_programs(program)))
    context = min(filter(None, [source.context, longest]), default=None)
    return decoder.model_copy(update={"context": context, "pair_bytes": pair_bytes})


def _pair_bytes(program: fx.GraphModule) -> int:
    """A few times the largest value of a long sequence, by the pairs of its tokens."""
    seq, sizes = shape_of(inputs(program)[0])[1], {sympy.Integer(0)}
    for node in filter(is_tensor, program.graph.nodes):
        sizes.add(sympy.prod(shape_of(node)) * sympy.Integer(dtype_of(node).itemsize))
        if node.target is ops.attention:  # Its kernel holds every head's scores.
            sizes.add(4 * seq**2 * (shape_of(args(node)[0])[2] // args(node)[5]))
    largest = max(
        size.xreplace({x: _LONG if x == seq else 1 for x in size.free_symbols})
        for size in sizes
        if size.has(seq) or size == 0
    )
    return math.ceil(_LIVE_AT_ONCE * int(largest) / _LONG**2)


def _as_stored(matrix: Replicated, plan: Plan) -> Replicated:
    """With its size in the bundle's precision."""
    if matrix.name not in plan.recipes:
        return matrix  # fused with others
    return matrix.model_copy(
        update={"size": sum(part.nbytes for part in parts(plan.recipes[matrix.name]))}
    )


def _spec(name: str, node: fx.Node) -> TensorSpec:
    return TensorSpec(name=name, dtype=numpy_dtype(dtype_of(node)).name, shape=named_shape(node))


def _input(node: fx.Node, source: Source) -> TensorSpec:
    spec = _spec(str(node.target), node)
    spec.default, spec.bound = source.defaults.get(spec.name), node.meta.get("bound")
    return spec


def _collective(index: int, node: fx.Node) -> Collective:
    before, after = collective_names(index)
    piece, gathers = _spec(before, args(node)[0]), node.target is ops.all_gather
    return Collective(
        kind="all_gather" if gathers else "all_reduce",
        input=before,
        output=after,
        axis=args(node)[1] if gathers else None,
        dtype=piece.dtype,
        shape=piece.shape,
        module=node.meta["module"],
    )


def _states(program: fx.GraphModule) -> list[State]:
    states, names = [], output_names(program)
    for node in inputs(program):
        if carried := node.meta.get(meta.STATE):
            past = _spec(str(node.target), node)
            states.append(
                State(
                    past=past.name,
                    present=names[carried.output],
                    kind=carried.kind,
                    dtype=past.dtype,
                    shape=past.shape,
                    in_place=node.meta[meta.IN_PLACE],
                )
            )
    return states
