"""A bundle's graphs: what they take and give, and how they are run."""

from typing import Literal

from lora_graph.manifest.schema import RelativePath, Schema, Shape

# A decoder's graph takes these beside its ids [batch, seq], which are padded on the right.
PAST_LENGTHS = "past_lengths"  # int64 [batch]: tokens that each row's states already hold
NEW_LENGTHS = "new_lengths"  # int64 [batch]: real tokens in each row of ids, at least 1
WANTED = "wanted"  # int64 [batch, wanted]: places along seq; logits are [batch, wanted, vocab]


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


class Stage(Schema):
    """Every rank runs its own `file`, then all join in `collective`.

    A stage reads graph inputs and earlier values by name.
    """

    file: RelativePath
    kept_file: RelativePath | None = None  # the same stage with inputs for a kept adapter's factors
    collective: Collective | None = None


class State(Schema):
    """A tensor carried from step to step. It starts as zeros, with the batch on axis 0.

    appended: a KV cache [batch, heads, capacity, size]. `past` and `present` may share one buffer
        of any capacity that holds the rows, and a row is rewound by lowering its past length.
    replaced: a scan's [batch, dim], after each row's last real token. It cannot be rewound.
    """

    past: str
    present: str
    kind: Literal["appended", "replaced"]
    dtype: str
    shape: Shape


class Decoder(Schema):
    """Present when the model maps ids to next-token logits."""

    ids: str
    logits: str
    cached: bool  # if not, there are no states: past lengths are 0 and a step reruns the sequence
    ragged: bool  # if not, the rows of one run must agree in past length and in new length
    # The last collective gathers finished logits on the last axis: on rank r, the first
    # len(vocab_layout.tokens(r)) columns of its input are that rank's.
    split_logits: bool
    # The model changes its rope when a row grows past one of these lengths, so the row starts over.
    refill_at: list[int] = []
    context: int | None = None  # the most tokens that the model was built for
    stop_tokens: list[int] = []
    token_count: int | None = None  # rows from here on have no token, and are never chosen
