"""The manifest as a whole: a bundle's files, and where they came from."""

from pathlib import Path
from typing import Literal, get_args

from pydantic import ValidationError

from lora_graph.errors import InputError
from lora_graph.layout import VocabLayout
from lora_graph.manifest.graphs import Collective, Decoder, Stage, State, TensorSpec
from lora_graph.manifest.schema import RelativePath, Schema, first_problem
from lora_graph.manifest.sizes import Sizes
from lora_graph.manifest.task import Task
from lora_graph.manifest.text import GenerationSettings, Text
from lora_graph.manifest.verdict import Verdict

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "weights"
RECIPES_FILE = "recipes.json"
TOKENIZER_FILE = "tokenizer.json"

Precision = Literal["fp32", "fp16", "int8", "int4"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


def rank_folder(rank: int) -> str:
    return f"rank{rank}"


def stamp(export_id: str, rank: int) -> str:
    """Names a file's export and rank, as an ONNX doc_string or a weights file's first line."""
    return f"lora-graph export {export_id} rank {rank}"


class File(Schema):
    size: int
    checksum: str  # XXH3-64, in hex


class WeightRange(Schema):
    """A range of a rank's weights file."""

    name: str
    offset: int
    size: int
    checksum: str  # XXH3-64, in hex


class Rank(Schema):
    weights: list[WeightRange]
    weights_size: int  # of the file, with its first line and alignment
    states: list[State] = []
    files: dict[RelativePath, File] = {}  # every other file in the rank's folder


class Pin(Schema):
    """Where a model or adapter came from."""

    kind: Literal["hub", "folder", "built-in", "object"]
    name: str  # a hub id, an absolute path, or a class name
    commit: str | None = None
    digest: str | None = None  # of a folder's content


class KeptAdapter(Schema):
    """Factors chosen per call. In each rank's `file`, tensors are named as the inputs they feed."""

    source: Pin
    file: RelativePath
    modules: int


class Replicated(Schema):
    """A matrix that every rank holds whole."""

    name: str
    size: int
    reason: str


class Manifest(Sizes):
    format_version: int = FORMAT_VERSION
    export_id: str
    ranks: int
    precision: Precision
    vocab_layout: VocabLayout | None
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    decoder: Decoder | None = None
    text: Text | None = None
    generation: GenerationSettings | None = None
    task: Task | None = None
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


class _Versioned(Schema):
    format_version: int
