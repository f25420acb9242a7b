"""x Wᵀ  ->  x round(W)ᵀ, for the matrices of products and lookups.

Expects a split and fused program, so that each rank rounds its own piece. Leaves those matrices
with `Quantised` recipes; every other weight, and every value between ops, stays fp32.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import fx

from lora_graph.graph import meta, ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.constants import as_recipe
from lora_graph.graph.program import (
    ancestors,
    args,
    calls,
    facts,
    name_of,
    outputs,
    rank_programs,
    recipe_of,
    shape_of,
    tidy,
    unpack,
)
from lora_graph.weights.grouped import GPU_GROUP, GroupedInt8, InGroups
from lora_graph.weights.quantised import (
    Half,
    Int4,
    Int8,
    Quantised,
    RotatedInt4,
    Table,
    TwoStep,
    UnbalancedInt4,
)
from lora_graph.weights.recipes import Recipe, anonymous

aten = torch.ops.aten

Rounded = dict[fx.Node, Quantised]  # the matrix that each product or lookup is to get

# Each op's matrix: its place among the arguments, and its number of axes.
_MATRICES = {aten.linear.default: (1, 2), aten.embedding.default: (0, 2), ops.expert_linear: (1, 3)}
_INT4_GROUPS = (256, 128, 64)  # the larger, the faster; each holds whole runs of the rotation
_FEW_BYTES = 1_000_000  # a step reads fewer so fast that rotating their input does not pay
_MANY_PRODUCTS = 32  # among fewer, two would be a large share of the bytes
_MANY_TOKENS = 4096  # a head with fewer rows gains nothing from two steps
_NARROWEST = 16  # integers would save a narrower matrix next to nothing


def quantise(program: fx.GraphModule) -> fx.GraphModule:
    if facts(program).precision == "fp32":
        return program
    for rank, part in enumerate(rank_programs(program)):
        # A router's rounding would choose other experts, which is no small error.
        routers = _products_before(args(node)[0] for node in calls(part, aten.topk.default))
        users = [node for node in calls(part, *_MATRICES) if _has_matrix(node)]
        if facts(part).precision == "fp16":
            rounded: Rounded = {node: Half(as_recipe(_matrix(node))) for node in users}
        else:
            on_gpu = facts(part).target == "gpu"
            rounded = _integers_for_gpu(part, users) if on_gpu else _integers(part, rank, users)
            rounded = {node: x for node, x in rounded.items() if min(x.shape[-2:]) >= _NARROWEST}
        for node, recipe in rounded.items():
            if node not in routers:
                weight = _matrix(node)
                node.replace_input_with(weight, Builder(node).weight(recipe, name_of(weight)))
    return tidy(program)


def _integers(program: fx.GraphModule, rank: int, users: list[fx.Node]) -> Rounded:
    exact = {node: as_recipe(_matrix(node)) for node in users}
    gains = _gains(exact)
    rounded: Rounded = {node: Int8(recipe, gains[node]) for node, recipe in exact.items()}
    tables = _tables(program, users)
    rounded |= {node: Table(exact[node], gain) for node, gain in tables.items()}
    if facts(program).precision == "int4":
        sensitive = _sensitive(program, users)
        for node in exact.keys() - tables.keys():
            if _is_small(program, exact[node], bits=8 if node in sensitive else 4):
                rounded[node] = _unrotated(node, exact[node], node in sensitive)
            elif node not in sensitive:
                rounded[node] = RotatedInt4(exact[node], _group(exact[node]))
        decoder = facts(program).decoder
        if decoder and users and (tokens := _tokens_scored(program, rank, head := users[-1])):
            head.meta[meta.TOKENS], decoder.preference = tokens, "preference"
            for node, gain in tables.items():
                if anonymous(exact[node]) == anonymous(exact[head]):
                    rounded[node] = TwoStep(exact[node], gain, rough_group=_group(exact[node]))
    return rounded


def _integers_for_gpu(program: fx.GraphModule, users: list[fx.Node]) -> Rounded:
    finer = set(users)
    if facts(program).precision == "int4":
        finer = _tables(program, users).keys() | _sensitive(program, users)
    exact = {node: as_recipe(_matrix(node)) for node in users}
    return {
        node: GroupedInt8(recipe) if node in finer else Int4(recipe, GPU_GROUP)
        for node, recipe in exact.items()
    }


def _unrotated(user: fx.Node, matrix: Recipe, is_sensitive: bool) -> InGroups:
    """In the smallest groups. Attention gives averages, which gain nothing from a balance."""
    if is_sensitive:
        return GroupedInt8(matrix, _INT4_GROUPS[-1])
    before = ancestors(args(user)[:1], until=lambda node: node.target in _MATRICES)
    follows_attention = any(node.target is ops.cached_attention for node in before)
    return (UnbalancedInt4 if follows_attention else Int4)(matrix, _INT4_GROUPS[-1])


def _is_small(program: fx.GraphModule, matrix: Recipe, bits: int) -> bool:
    """Whether the operators before its product would weigh on a step of one token.

    An encoder takes many tokens at once, and experts share those operators. All ranks' pieces
    count, so that a model's accuracy does not depend on its split.
    """
    known = facts(program)
    takes_single_tokens = bool(known.decoder and known.decoder.cached) and not known.has_encoder
    size = known.ranks * math.prod(matrix.shape) * bits // 8
    return takes_single_tokens and len(matrix.shape) == 2 and size < _FEW_BYTES


def _group(matrix: Recipe) -> int:
    """The largest that pads a row by an eighth at most."""
    features = matrix.shape[-1]
    return next((x for x in _INT4_GROUPS if -features % x <= features / 8), _INT4_GROUPS[-1])


def _sensitive(program: fx.GraphModule, users: list[fx.Node]) -> set[fx.Node]:
    """The products that lose most by four bits, for the bytes that they would save."""
    attentions = calls(program, ops.attention, ops.cached_attention)
    found = _products_before(x for node in attentions for x in args(node)[:3] if x)
    # No later layer dilutes the error of the last two before a decoder's head.
    if facts(program).decoder and len(users) > _MANY_PRODUCTS:
        found.update(users[-3:-1])
    return found


def _tokens_scored(program: fx.GraphModule, rank: int, head: fx.Node) -> range | None:
    """The tokens of `head`'s first rows, if it gives a large share of a decoder's logits."""
    known = facts(program)
    if not known.decoder or not known.layout or head.target is not aten.linear.default:
        return None
    logits = outputs(program)[known.outputs.index(known.decoder.logits)]
    fits = (
        _products_before([logits]) == {head}
        and shape_of(logits)[2:] == (known.layout.vocab_size,)
        and shape_of(head) == (*shape_of(logits)[:2], known.layout.widths[rank])
    )
    tokens = known.layout.tokens(rank)
    return tokens if fits and len(tokens) > _MANY_TOKENS else None


def _matrix(node: fx.Node) -> fx.Node:
    return args(node)[_MATRICES[node.target][0]]


def _has_matrix(node: fx.Node) -> bool:
    recipe = recipe_of(_matrix(node))
    return (
        recipe is not None
        and not isinstance(recipe, Quantised)
        and recipe.dtype == node.meta["val"].dtype == torch.float32
        and len(recipe.shape) == _MATRICES[node.target][1]
        and all(recipe.shape)
    )


def _tables(program: fx.GraphModule, users: list[fx.Node]) -> dict[fx.Node, Recipe | None]:
    """The lookups, a decoder's head and all that is tied to them, with the gain before the head."""
    values = {node: anonymous(as_recipe(_matrix(node))) for node in users}
    gains: dict[Recipe, Recipe | None] = {
        values[node]: None for node in users if node.target is aten.embedding.default
    }
    if facts(program).decoder and users and (head := users[-1]).target is aten.linear.default:
        gains[values[head]] = _gain(args(head)[0])
    return {node: gains[value] for node, value in values.items() if value in gains}


def _gains(exact: dict[fx.Node, Recipe]) -> dict[fx.Node, Recipe | None]:
    """The gain before each product. A matrix that follows several has none, and is stored once."""
    values = {node: anonymous(matrix) for node, matrix in exact.items()}
    found: dict[Recipe, set[Recipe | None]] = defaultdict(set)
    for node, value in values.items():
        found[value].add(_gain(args(node)[0]) if node.target is aten.linear.default else None)
    agreed = {value: gains.pop() for value, gains in found.items() if len(gains) == 1}
    return {node: agreed.get(value) for node, value in values.items()}


def _gain(x: fx.Node) -> Recipe | None:
    """The gain of the norm that gives `x`, if one does."""
    match unpack(x):
        case operator.getitem, norm, 0:
            return _gain(norm)
        case aten.rms_norm.default | aten.layer_norm.default | ops.add_rms_norm, _, _, gain, *_:
            recipe = recipe_of(gain)
            return recipe if recipe and len(recipe.shape) == 1 else None
    return None


def _products_before(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nearest products that `nodes` are computed from."""
    seen = ancestors(nodes, until=lambda node: node.target in _MATRICES)
    return {node for node in seen if node.target in _MATRICES}
