"""The manifest of a lowered program, less what only writing its files can tell."""

from torch import fx

from lora_graph.export.lowering.emitter import numpy_dtype
from lora_graph.export.lowering.model import Lowered, collective_names, named_shape, output_names
from lora_graph.graph import ops
from lora_graph.graph.program import args, calls, dtype_of, facts, inputs, outputs, rank_programs
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import Rank, Replicated
from lora_graph.manifest.graphs import Collective, Stage, State, TensorSpec
from lora_graph.models.source import Source
from lora_graph.weights.storage import Plan, parts


def draft_manifest(program: fx.GraphModule, lowered: list[Lowered], source: Source) -> Manifest:
    known, ranks = facts(program), rank_programs(program)
    collectives = [_collective(*pair) for pair in enumerate(calls(ranks[0], *ops.COLLECTIVES))]
    decoder = known.decoder and known.decoder.model_copy(update={"context": source.context})
    return Manifest(
        export_id="",
        ranks=known.ranks,
        precision=known.precision,
        vocab_layout=known.layout,
        inputs=[_input(node, source) for node in inputs(program)],
        outputs=[_spec(*pair) for pair in zip(known.outputs, outputs(ranks[0]), strict=False)],
        max_sizes=known.max_sizes,
        min_sizes=known.min_sizes,
        decoder=decoder,
        schedule=[
            Stage(file=f"stage{index}.onnx", collective=collective)
            for index, collective in enumerate([*collectives, None])
        ],
        shards=[
            Rank(weights=[], weights_size=rank.plan.size, states=_states(part))
            for part, rank in zip(ranks, lowered, strict=True)
        ],
        model=source.model,
        adapter=source.adapter,
        folded=sorted(known.folded),
        replicated=[_as_stored(matrix, lowered[0].plan) for matrix in known.replicated],
        notes=[*source.notes, *known.notes],
    )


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
        if "state" in node.meta:
            (kind, place), past = node.meta["state"], _spec(str(node.target), node)
            present = names[place]
            states.append(
                State(
                    past=past.name, present=present, kind=kind, dtype=past.dtype, shape=past.shape
                )
            )
    return states
