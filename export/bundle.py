"""Writes a bundle, verifies it, and puts it in place. It needs no program, so refit uses it too."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import xxhash

from lora_graph.export.destination import staging
from lora_graph.export.graphs import RankGraphs, write_graphs
from lora_graph.export.heads import open_head
from lora_graph.export.kept import split_kept, write_kept
from lora_graph.export.listing import list_files
from lora_graph.export.text import write_text
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import (
    RECIPES_FILE,
    WEIGHTS_FILE,
    rank_folder,
    stamp,
)
from lora_graph.models.source import Source
from lora_graph.weights import serial, writer
from lora_graph.weights.storage import Plan


def publish(
    out: Path,
    manifest: Manifest,
    graphs: Sequence[RankGraphs],
    plans: Sequence[Plan],
    source: Source,
    *,
    kept: Mapping[str, Source],
    verify: bool,
    custom_passes: Sequence[str] = (),
    arguments: Sequence[str] = (),
    shortcuts: Sequence[Plan] | None = None,
) -> Manifest:
    """Fill in the draft `manifest` as its files are written.

    `shortcuts` give the same bytes as `plans` do, with less work.
    """
    for rank, plan in zip(graphs, plans, strict=True):
        open_head(source, rank.slotted, plan)
    split = split_kept(source, kept, graphs, plans)
    with staging(out, sum(plan.size for plan in plans)) as folder:
        write_ranks(folder, manifest, graphs, shortcuts or plans)
        write_kept(folder, manifest, kept, split, graphs)
        model = serial.Parameters(source.weights, source.updates, source.untouched)
        notes = manifest.notes[len(source.notes) :]
        serial.save(folder / RECIPES_FILE, plans, model, custom_passes, arguments, notes)
        write_text(source, folder, manifest)
        seal(folder, manifest, source, kept, plans, verify)
    return manifest


def seal(
    folder: Path,
    manifest: Manifest,
    source: Source,
    kept: Mapping[str, Source],
    plans: Sequence[Plan],
    verify: bool,
) -> None:
    """Write the manifest, and verify the bundle as it then stands."""
    list_files(folder, manifest)
    if verify:
        from lora_graph.verify.export import verify_export  # only now is ONNX Runtime needed

        manifest.verdict = verify_export(source, folder, kept, plans)
        list_files(folder, manifest)


def write_ranks(
    folder: Path, manifest: Manifest, graphs: Sequence[RankGraphs], plans: Sequence[Plan]
) -> None:
    folders = [folder / rank_folder(rank) for rank in range(manifest.ranks)]
    for path in folders:
        path.mkdir()
    written = writer.write(
        {path / WEIGHTS_FILE: plan for path, plan in zip(folders, plans, strict=True)}
    )
    # From the content alone, so that the same export has the same id however it was made.
    digest = xxhash.xxh3_64()
    for shard, rank, weights in zip(manifest.shards, graphs, written.values(), strict=True):
        shard.weights = weights
        digest.update(rank.plain.graph.SerializeToString(deterministic=True))
        digest.update("".join(weight.checksum for weight in weights).encode())
    manifest.export_id = digest.hexdigest()
    for index, path in enumerate(folders):
        writer.write_stamp(path / WEIGHTS_FILE, stamp(manifest.export_id, index))
    write_graphs(folder, manifest, graphs)
