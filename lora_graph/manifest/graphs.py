"""A bundle's graphs: what they take and give, and how they are run."""

import sys
from typing import Literal

from lora_graph.manifest.schema import RelativePath, Schema, Shape
from lora_graph.manifest.sizes import Sizes

# A decoder's graph takes these beside its ids [batch, seq], which are padded on the right.
PAST_LENGTHS = "past_lengths"  # int64 [batch]: tokens that each row's states already hold
NEW_LENGTHS = "new_lengths"  # int64 [batch]: real tokens in each row of ids, at least 1
WANTED = "wanted"  # int64 [batch, wanted]: places along seq; logits are [batch, wanted, vocab]
STEP_INPUTS = (PAST_LENGTHS, NEW_LENGTHS, WANTED)

StateKind = Literal["appended", "recurrent", "write_once"]


class TensorSpec(Schema):
    """An input or output of `run`."""

    name: str
    dtype: str  # numpy's name
    shape: Shape
    default: int | None = None  # an optional input is filled with this
    bound: int | None = None  # the values index a table, and must lie in [0, bound)


class Collective(Schema):
    kind: Literal["all_reduce", "all_gather"]
    input: str  # the value that the stage before leaves, of one shape on every rank
    output: str  # the value that later stages read
    axis: int | None = None  # of an all_gather
    dtype: str
    shape: Shape  # of the input
    module: str  # an all_reduce yields this module's output, less its bias


class GraphFile(Schema):
    file: RelativePath
    kept_file: RelativePath | None = None  # the same graph with slots for kept adapters' factors


class Stage(GraphFile):
    """Every rank runs its own `file`, then all join in `collective`.

    A stage reads graph inputs and earlier values by name.
    """

    collective: Collective | None = None


class Entry(Sizes):
    """An entry point: one computation that a bundle offers."""

    entry: Literal["step", "encode", "forward"]
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    schedule: list[Stage]
    joined: GraphFile | None = None  # all ranks as one graph, at the bundle's top level

    @property
    def collectives(self) -> list[Collective]:
        return [stage.collective for stage in self.schedule if stage.collective]


class State(Schema):
    """A tensor carried from step to step, with the batch on axis 0.

    appended: a KV cache [batch, heads, capacity, size], of any capacity that holds the rows. A row
        is rewound by lowering its past length.
    recurrent: zeros at first, then its value after each row's last real token.
    write_once: `encode` gives its `present` for one row, and steps only read it. A step's rows are
        padded with zeros to one size.
    """

    past: str
    present: str | None
    kind: StateKind
    dtype: str
    shape: Shape
    in_place: bool = False  # `past` and `present` may be one buffer


class Decoder(Schema):
    """Present when the model maps ids to next-token logits."""

    ids: str
    logits: str
    cached: bool  # if not, there are no states: past lengths are 0 and a step reruns the sequence
    ragged: bool  # if not, the rows of one run must agree in past length and in new length
    # If not, several rows take several tokens at once only while none of them has a past.
    chunks_together: bool = True
    capped_attention: bool = False  # set in a bundle for GPUs, not all of which can cap scores
    # The last collective gathers finished logits on the last axis: on rank r, the first
    # len(vocab_layout.tokens(r)) columns of its input are that rank's.
    split_logits: bool
    # The model changes its rope when a row grows past one of these lengths, so the row starts over.
    refill_at: list[int] = []
    context: int | None = None  # the most tokens that the model was built for
    stop_tokens: list[int] = []
    token_count: int | None = None  # rows from here on have no token, and are never chosen
    # With no cache: a step's working memory for each pair of tokens, over all ranks.
    pair_bytes: int = 0
    # An optional input [batch, wanted, vocab]. A head that scores only its best tokens finely adds
    # it to the coarse scores, to pick those.
    preference: str | None = None

    def refill_point(self, length: int) -> int:
        """States made on no more tokens than this are stale in a sequence of `length`."""
        return max((point for point in self.refill_at if point < length), default=0)

    def reach(self, past: int | None = None) -> int:
        """The most tokens in a sequence; given its `past`, the most before it must start over."""
        points = [point for point in self.refill_at if past is not None and point > past]
        return min([self.context or sys.maxsize, *points])
