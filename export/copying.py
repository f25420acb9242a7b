"""A bundle's copy, less some of its kept adapters. Imports no torch."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from lora_graph.export.destination import staging
from lora_graph.export.listing import list_files
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import WEIGHTS_FILE, rank_folder
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.record.stored import record_file
from lora_graph.verify.replay import verify_bundle


def drop_kept(old: Bundle, out: Path, dropped: Collection[str], verify: bool) -> Manifest:
    """The stored probes of what remains still hold, so this needs no source."""
    with copy_without(old, out, dropped) as (folder, manifest):
        list_files(folder, manifest)
        if verify and manifest.verdict:
            verify_bundle(folder)
    return manifest


@contextmanager
def copy_without(
    old: Bundle, out: Path, adapters: Collection[str]
) -> Iterator[tuple[Path, Manifest]]:
    """The copy and its manifest, which take the place of `out` if the block succeeds."""
    manifest, stale = old.manifest.model_copy(deep=True), set()
    for name in manifest.kept_adapters.keys() & adapters:
        stale |= {record_file(manifest, name), manifest.kept_adapters.pop(name).file}
    graphs = [*manifest.graph_files(staged=True), *manifest.graph_files(staged=False)]
    for graph in () if manifest.kept_adapters else graphs:
        if graph.kept_file:
            stale.add(graph.kept_file)
            graph.kept_file = None
    files = [Path(name) for name in manifest.files]
    for rank, shard in enumerate(manifest.shards):
        files += [Path(rank_folder(rank), name) for name in (WEIGHTS_FILE, *shard.files)]
    with staging(out, sum(shard.weights_size for shard in manifest.shards)) as folder:
        for file in files:
            if file.name not in stale:
                (folder / file).parent.mkdir(exist_ok=True)
                shutil.copy2(old.path / file, folder / file)
        old.check_unchanged()
        yield folder, manifest
