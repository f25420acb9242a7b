"""A bundle's manifest.json: all that the compiler tells the runtime."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from lora_graph.errors import InputError
from lora_graph.layout import VocabLayout

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "weights"
RECIPES_FILE = "recipes.json"
TOKENIZER_FILE = "tokenizer.json"

# A decoder's graph takes these beside its ids [batch, seq], which are padded on the right.
PAST_LENGTHS = "past_lengths"  # int64 [batch]: tokens that each row's states already hold
NEW_LENGTHS = "new_lengths"  # int64 [batch]: real tokens in each row of ids, at least 1
WANTED = "wanted"  # int64 [batch, wanted]: places along seq; logits are [batch, wanted, vocab]

Precision = Literal["fp32", "fp16", "int8", "int4"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

# A size, or the name of a dynamic axis.
Shape = list[int | str]
# No part starts with a dot, so a manifest cannot point outside its bundle.
RelativePath = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


def rank_folder(rank: int) -> str:
    return f"rank{rank}"


def stamp(export_id: str, rank: int) -> str:
    """Names a file's export and rank, as an ONNX doc_string or a weights file's first line."""
    return f"lora-graph export {export_id} rank {rank}"


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class TensorSpec(Record):
    """An input or output of `run`."""

    name: str
    dtype: str  # numpy's name
    shape: Shape
    default: int | None = None  # an optional input is filled with this
    bound: int | None = None  # the values index a table, and must lie in [0, bound)


class Collective(Record):
    kind: Literal["all_reduce", "all_gather"]
    input: str  # the value that the stage before leaves, of one shape on every rank
    output: str  # the value that later stages read
    axis: int | None = None  # of an all_gather
    dtype: str
    shape: Shape  # of the input
    module: str  # an all_reduce yields this module's output, less its bias


class Stage(Record):
    """Every rank runs its own `file`, then all join in `collective`.

    A stage reads graph inputs and earlier values by name.
    """

    file: RelativePath
    kept_file: RelativePath | None = None  # the same stage with inputs for a kept adapter's factors
    collective: Collective | None = None


class State(Record):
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


class Decoder(Record):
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


class Text(Record):
    """Present when the bundle has a tokenizer."""

    chat_template: str | None = None
    special_tokens: dict[str, str | list[str]] = {}  # the template's variables, such as eos_token


class File(Record):
    size: int
    checksum: str  # XXH3-64, in hex


class Weight(Record):
    """A range of a rank's weights file."""

    name: str
    offset: int
    size: int
    checksum: str  # XXH3-64, in hex


class Rank(Record):
    weights: list[Weight]
    weights_size: int  # of the file, with its first line and alignment
    states: list[State] = []
    files: dict[RelativePath, File] = {}  # every other file in the rank's folder


class Pin(Record):
    """Where a model or adapter came from."""

    kind: Literal["hub", "folder", "built-in", "object"]
    name: str  # a hub id, an absolute path, or a class name
    commit: str | None = None
    digest: str | None = None  # of a folder's content


class KeptAdapter(Record):
    """Factors chosen per call. In each rank's `file`, tensors are named as the inputs they feed."""

    source: Pin
    file: RelativePath
    modules: int


class Replicated(Record):
    """A matrix that every rank holds whole."""

    name: str
    size: int
    reason: str


class Verdict(Record):
    """The figures of a verification that passed."""

    probes: int
    max_error: float  # against the largest reference value
    limit: float | None = None  # on max_error, in fp32; lower precisions have the three below
    rms_error: float | None = None  # against the root mean square of the reference's values
    rms_limit: float | None = None
    # In int4, rms_error is taken from a reference with the same 4-bit weights, and this is not.
    rms_with_int4: float | None = None
    kl: float | None = None
    kl_limit: float | None = None
    top1: float | None = None
    top1_limit: float | None = None
    adapter_slope: float | None = None  # None if there is no adapter, or it has no effect
    notes: list[str] = []


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    export_id: str
    ranks: int
    precision: Precision
    vocab_layout: VocabLayout | None
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    max_sizes: dict[str, int] = {}  # the graph is wrong or fails on a longer axis
    min_sizes: dict[str, int] = {}  # likewise on a shorter one; 1 if absent
    decoder: Decoder | None = None
    text: Text | None = None
    schedule: list[Stage]
    shards: list[Rank]
    files: dict[RelativePath, File] = {}  # every other file at the top level
    model: Pin
    adapter: Pin | None = None
    folded: list[str] = []  # the weights that an update was folded into
    kept_adapters: dict[str, KeptAdapter] = {}
    replicated: list[Replicated] = []
    notes: list[str] = []
    verdict: Verdict | None = None

    @property
    def collectives(self) -> list[Collective]:
        return [stage.collective for stage in self.schedule if stage.collective]

    def write(self, bundle: Path) -> None:
        (bundle / MANIFEST_FILE).write_text(self.model_dump_json(indent=1) + "\n", "utf-8")

    @classmethod
    def read(cls, bundle: Path) -> "Manifest":
        path = bundle / MANIFEST_FILE
        try:
            text = path.read_text("utf-8-sig")
            version = _Versioned.model_validate_json(text).format_version
            if version != FORMAT_VERSION:
                raise InputError(
                    f"{bundle} has format version {version}, and this lora-graph reads version "
                    f"{FORMAT_VERSION}. Upgrade lora-graph, or export the bundle again."
                )
            return cls.model_validate_json(text)
        except OSError as error:
            raise InputError(
                f"{bundle} is not a bundle: cannot read {path} ({error.strerror}). "
                "Name a folder that `lora-graph export` wrote."
            ) from error
        except (ValidationError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path} is damaged ({first_problem(error)}). Copy or export the bundle again."
            ) from error


class _Versioned(Record):
    format_version: int


def first_problem(error: ValueError) -> str:
    """One line about a file that failed to parse or validate."""
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {problem['msg']}" if place else problem["msg"]
