"""Graph to graph, one pass a file. A pass edits the program that it is given, and returns it."""

from collections.abc import Callable

from torch import fx

from lora_graph.graph.builder import Builder
from lora_graph.graph.program import calls, facts, name_of, rank_programs, recipe_of, shape_of, tidy
from lora_graph.passes.add_state import add_state
from lora_graph.passes.bound_inputs import bound_inputs
from lora_graph.passes.canonicalise import canonicalise
from lora_graph.passes.declining import declined
from lora_graph.passes.expand_einsum import expand_einsum
from lora_graph.passes.fold_adapters import fold_adapters
from lora_graph.passes.fold_constants import fold_constants
from lora_graph.passes.fuse import fuse
from lora_graph.passes.fuse_attention import fuse_attention
from lora_graph.passes.insert_collectives import insert_collectives
from lora_graph.passes.match_alibi import match_alibi
from lora_graph.passes.match_attention import match_attention
from lora_graph.passes.match_convolution import match_convolution
from lora_graph.passes.match_gelu import match_gelu
from lora_graph.passes.match_lora import match_lora
from lora_graph.passes.match_norms import match_norms
from lora_graph.passes.match_rotary import match_rotary
from lora_graph.passes.place import place
from lora_graph.passes.quantise import quantise
from lora_graph.passes.select_logits import select_logits
from lora_graph.passes.sharding.rules import elementwise, keeping_whole
from lora_graph.passes.sharding.units import sharding_rule
from lora_graph.passes.simplify import simplify
from lora_graph.passes.split import split
from lora_graph.passes.state.step import state_rule

__all__ = [
    "PASSES",
    "Builder",
    "Pass",
    "calls",
    "declined",
    "elementwise",
    "facts",
    "keeping_whole",
    "name_of",
    "rank_programs",
    "recipe_of",
    "shape_of",
    "sharding_rule",
    "state_rule",
    "tidy",
]

Pass = Callable[[fx.GraphModule], fx.GraphModule]

PASSES: tuple[Pass, ...] = (
    expand_einsum,
    canonicalise,
    simplify,
    match_lora,
    fold_adapters,
    match_convolution,
    fold_constants,  # after the adapters, whose factors it would multiply out whole
    match_norms,
    match_gelu,
    match_rotary,
    match_alibi,
    match_attention,
    simplify,  # again, for the moves that the matches leave
    bound_inputs,
    place,
    insert_collectives,
    split,
    select_logits,  # from here on, each rank has its own program
    add_state,
    fuse,
    fuse_attention,
    quantise,
)
