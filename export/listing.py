"""The checksums of a bundle's files."""

from pathlib import Path

import xxhash

from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import MANIFEST_FILE, WEIGHTS_FILE, File, rank_folder


def list_files(folder: Path, manifest: Manifest) -> None:
    """Record every small file's checksum, and write the manifest."""
    manifest.files = _checksums(folder, "*", MANIFEST_FILE)
    for rank, shard in enumerate(manifest.shards):
        shard.files = _checksums(folder / rank_folder(rank), "**/*", WEIGHTS_FILE)
    manifest.write(folder)


def _checksums(folder: Path, pattern: str, besides: str) -> dict[str, File]:
    files = {}
    for path in sorted(folder.glob(pattern)):
        if path.is_file() and path != folder / besides:
            content = path.read_bytes()
            file = File(size=len(content), checksum=xxhash.xxh3_64_hexdigest(content))
            files[path.relative_to(folder).as_posix()] = file
    return files
