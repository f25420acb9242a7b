"""Writes the graphs that ONNX Runtime opens: each rank's stages, and all ranks joined."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from lora_graph.export.device_graphs import device_graphs
from lora_graph.export.entries import keep_only
from lora_graph.export.join import join
from lora_graph.export.stages import cut
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import MODEL_FILE, SLOTTED_FILE, rank_folder, stamp
from lora_graph.manifest.graphs import Entry, GraphFile


@dataclass
class RankGraphs:
    plain: onnx.ModelProto
    slotted: onnx.ModelProto  # the same with slots for kept adapters


def write_graphs(folder: Path, manifest: Manifest, graphs: Sequence[RankGraphs]) -> None:
    for rank, each in enumerate(graphs):
        for name, model in ((MODEL_FILE, each.plain), (SLOTTED_FILE, each.slotted)):
            _write(folder / rank_folder(rank) / name, model, stamp(manifest.export_id, rank))
    for name, model in device_graphs(manifest).items() if manifest.target == "gpu" else ():
        _write(folder / name, model, stamp(manifest.export_id, 0))
    manifest.joined = GraphFile(file="joined.onnx") if manifest.ranks > 1 else None
    for entry in manifest.other_entries:
        entry.joined = manifest.joined and GraphFile(file=f"{entry.entry}-joined.onnx")
    write_runnable(folder, manifest, [each.plain for each in graphs])


def write_runnable(
    folder: Path, manifest: Manifest, protos: Sequence[onnx.ModelProto], slotted: bool = False
) -> None:
    """Each entry point's stages and joined graph; if `slotted`, as their `kept_file`s."""
    for entry in manifest.entries.values():
        _write_entry(folder, manifest, entry, protos, slotted)


def _write_entry(
    folder: Path, manifest: Manifest, entry: Entry, protos: Sequence[onnx.ModelProto], slotted: bool
) -> None:
    def write(parent: Path, file: GraphFile, graph: Any, rank: int) -> None:
        if slotted:
            file.kept_file = f"kept-{file.file}"
        model = onnx.helper.make_model(
            ir.serde.serialize_graph(graph),
            opset_imports=protos[0].opset_import,
            ir_version=protos[0].ir_version,
            producer_name=protos[0].producer_name,
        )
        name = file.kept_file if slotted else file.file
        _write(parent / str(name), model, stamp(manifest.export_id, rank))

    # Copies, since renaming a tensor writes through to its proto.
    models = [ir.serde.deserialize_model(deepcopy(proto)) for proto in protos]
    for rank, model in enumerate(models):
        keep_only(model, entry, manifest.shards[rank])
        for stage, graph in zip(entry.schedule, cut(model.graph), strict=True):
            write(folder / rank_folder(rank), stage, graph, rank)
    if entry.joined:
        joined = join(models, manifest.shards, manifest.shared_inputs(entry), len(entry.outputs))
        write(folder, entry.joined, joined.graph, 0)


def _write(path: Path, model: onnx.ModelProto, label: str) -> None:
    model.doc_string = label
    path.write_bytes(model.SerializeToString(deterministic=True))
