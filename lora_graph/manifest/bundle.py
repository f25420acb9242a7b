"""The manifest as a whole: a bundle's files, and where they came from."""

import heapq
import json
from pathlib import Path
from typing import Literal, get_args

import xxhash
from pydantic import ValidationError

from lora_graph.errors import InputError
from lora_graph.layout import VocabLayout
from lora_graph.manifest.encoder_decoder import EncoderDecoder, Speech
from lora_graph.manifest.format1 import migrate
from lora_graph.manifest.graphs import STEP_INPUTS, Collective, Decoder, Entry, GraphFile, State
from lora_graph.manifest.schema import RelativePath, Schema, first_problem
from lora_graph.manifest.task import Task
from lora_graph.manifest.text import GenerationSettings, Text
from lora_graph.manifest.verdict import Verdict

FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
MODEL_FILE = "model.onnx"
SLOTTED_FILE = "slotted.onnx"
WEIGHTS_FILE = "weights"
RECIPES_FILE = "recipes.json"
TOKENIZER_FILE = "tokenizer.json"

Precision = Literal["fp32", "fp16", "int8", "int4"]
Target = Literal["cpu", "gpu"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
TARGETS: tuple[Target, ...] = get_args(Target)


def rank_folder(rank: int) -> str:
    return f"rank{rank}"


def rank_name(rank: int, name: str) -> str:
    """What the joined graph calls a value that ranks do not share, such as a state or a slot."""
    return f"{rank_folder(rank)}/{name}"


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
    states: list[State] = []  # that steps write
    written_once: list[State] = []  # by `encode`
    files: dict[RelativePath, File] = {}  # every other file in the rank's folder

    @property
    def every_state(self) -> list[State]:
        return self.states + self.written_once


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
    task: Task | None = None  # with its own labels and prompts


class Replicated(Schema):
    """A matrix that every rank holds whole."""

    name: str
    size: int
    reason: str


class Manifest(Entry):
    """It is itself the main entry point: a decoder's `step`, or any other model's `forward`."""

    format_version: int = FORMAT_VERSION
    export_id: str
    ranks: int
    precision: Precision
    vocab_layout: VocabLayout | None
    target: Target = "cpu"
    other_entries: list[Entry] = []
    decoder: Decoder | None = None
    encoder_decoder: EncoderDecoder | None = None
    text: Text | None = None
    generation: GenerationSettings | None = None
    task: Task | None = None
    shards: list[Rank]
    files: dict[RelativePath, File] = {}  # every other file at the top level
    model: Pin
    adapter: Pin | None = None
    folded: list[str] = []  # the weights that an update was folded into
    kept_adapters: dict[str, KeptAdapter] = {}
    slots_by_row: bool = False  # Slots take factors for each row of a batch, or one row for all.
    packs_in_parallel: bool = False  # That loads sooner, and leaves no more memory in use.
    replicated: list[Replicated] = []
    notes: list[str] = []
    verdict: Verdict | None = None

    @property
    def entries(self) -> dict[str, Entry]:
        return {entry.entry: entry for entry in (self, *self.other_entries)}

    def graph_files(self, staged: bool) -> list[GraphFile]:
        """Every entry point's stages, or else their joined graphs."""
        lists = (entry.schedule if staged else [entry.joined] for entry in self.entries.values())
        return [graph for graphs in lists for graph in graphs if graph]

    @property
    def every_collective(self) -> list[Collective]:
        """Of all entry points, as they are numbered in a rank's whole model."""
        lists = (entry.collectives for entry in self.entries.values())
        return list(heapq.merge(*lists, key=lambda x: (len(x.output), x.output)))

    @property
    def state_dtypes(self) -> set[str]:
        return {state.dtype for shard in self.shards for state in shard.every_state}

    @property
    def speech(self) -> Speech | None:
        return self.encoder_decoder.speech if self.encoder_decoder else None

    @property
    def identity(self) -> str:
        """The export's id, with its kept adapters' if it has any."""
        kept = json.dumps({name: self.adapter_version(name) for name in sorted(self.kept_adapters)})
        suffix = f"+{xxhash.xxh3_64_hexdigest(kept.encode())}" if self.kept_adapters else ""
        return self.export_id + suffix

    def adapter_version(self, name: str) -> str:
        """A hash of a kept adapter's factors."""
        checksums = [shard.files[self.kept_adapters[name].file].checksum for shard in self.shards]
        return xxhash.xxh3_64_hexdigest("".join(checksums).encode())

    def shared_inputs(self, entry: Entry) -> set[str]:
        """The inputs that are the same on every rank."""
        names = {spec.name for spec in entry.inputs}
        if entry.entry == "step" and self.decoder:
            names.update(STEP_INPUTS, filter(None, [self.decoder.preference]))
        return names

    def states_of(self, rank: int) -> list[State]:
        """A rank's states, under their `rank_name`s."""
        return [
            state.model_copy(
                update={
                    "past": rank_name(rank, state.past),
                    "present": state.present and rank_name(rank, state.present),
                }
            )
            for state in self.shards[rank].states
        ]

    def write(self, bundle: Path) -> None:
        (bundle / MANIFEST_FILE).write_text(self.model_dump_json(indent=1) + "\n", "utf-8")

    @classmethod
    def read(cls, bundle: Path) -> "Manifest":
        path = bundle / MANIFEST_FILE
        try:
            text = path.read_text("utf-8-sig")
            version = _Versioned.model_validate_json(text).format_version
            if version == 1:
                return cls.model_validate(migrate(json.loads(text)))
            if version != FORMAT_VERSION:
                raise InputError(
                    f"{bundle} has format version {version}, and this lora-graph reads versions "
                    f"1 to {FORMAT_VERSION}. Upgrade lora-graph, or export the bundle again."
                )
            return cls.model_validate_json(text)
        except OSError as error:
            raise InputError(
                f"{bundle} is not a bundle: cannot read {path} ({error.strerror}). "
                "Name a folder that `lora-graph export` wrote."
            ) from error
        except (ValidationError, UnicodeDecodeError, LookupError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({first_problem(error)}). Copy or export the bundle again."
            ) from error


class _Versioned(Schema):
    format_version: int
