"""The keys of `node.meta` by which one pass tells later ones what it found.

torch's own "val" holds each node's fake value.
"""

from typing import NamedTuple

from lora_graph.manifest.graphs import StateKind

# Left by tracing.
MODULE = "module"  # on every op: the path of the module that made it
FROM_ADAPTER = "from_adapter"  # on a `lora` node: its update is the adapter's, so refit swaps it

HINT = "hint"  # by canonicalise, on a parallel layer's product or lookup: a `Hint`
BOUND = "bound"  # by bound_inputs, on an input of ids: the rows of the smallest table it indexes

# Left by place.
PLACEMENT = "placement"  # on every node: where its value lies, as its op makes it
NEEDS = "needs"  # on every node: the placement that it needs of each input
COLUMN = "column"  # on every node: whether it is a product, not the head, with its features split

SETTLED = "settled"  # by insert_collectives, on every node: its inputs lie as it needs them
PIECES = "pieces"  # by split, on an all_gather: the `Split` of what it joins

# Left by add_state.
POSITIONS = "positions"  # on the one node that holds each new token's position, [batch, seq]
STATE = "state"  # on an input that holds a state: its `Carried`
IN_PLACE = "in_place"  # on such an input: whether its next value may be written over it

TOKENS = "tokens"  # by quantise, on a head in two steps: the range that its first rows score
ENCODER = "encoder"  # by the export, on what an encoder-decoder computes once for a request
DEFAULT = "default"  # by add_slots, on an input that may be left out: its value then, in numpy


class Carried(NamedTuple):
    kind: StateKind
    output: int  # which of the program's outputs is its next value
