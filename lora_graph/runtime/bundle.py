"""A bundle on disk: where its files are, and whether they belong together."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import load_file

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import WEIGHTS_FILE, File, rank_folder, stamp

_REMEDY = "Copy it again from the export that wrote manifest.json, or export the bundle again."


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


class Bundle:
    def __init__(self, path: str | os.PathLike[str], manifest: Manifest | None = None) -> None:
        # Resolved once, so that a link switched to a new bundle cannot mix the two.
        self.path = Path(path).resolve()
        self.manifest = manifest or Manifest.read(self.path)

    def stage_path(self, rank: int, index: int) -> Path:
        stage = self.manifest.schedule[index]
        kept_file = stage.kept_file if self.manifest.kept_adapters else None
        return self.path / rank_folder(rank) / (kept_file or stage.file)

    def factors(self, adapter: str, rank: int) -> dict[str, np.ndarray]:
        """A kept adapter's tensors on one rank, by the slot that each feeds."""
        return load_file(self.path / rank_folder(rank) / self.manifest.kept_adapters[adapter].file)

    def check(self, ranks: Iterable[int] | None = None) -> None:
        """Refuse files that are missing, cut short or from elsewhere. No weight is read."""
        try:
            _check_files(self.path, self.manifest.files)
            for rank in range(self.manifest.ranks) if ranks is None else ranks:
                folder, shard = self.path / rank_folder(rank), self.manifest.shards[rank]
                _check_stamp(folder / WEIGHTS_FILE, stamp(self.manifest.export_id, rank))
                _check_size(folder / WEIGHTS_FILE, shard.weights_size)
                _check_files(folder, shard.files)
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename}: {error.strerror}. {_REMEDY}"
            ) from error


def _check_stamp(path: Path, expected: str) -> None:
    with path.open("rb") as file:
        found = file.readline(256).decode("ascii", "replace").strip()
    if found != expected:
        origin = f"is from {found!r}" if found.startswith("lora-graph") else "has lost its stamp"
        raise InputError(f"{path} {origin}, but {expected!r} belongs there. {_REMEDY}")


def _check_size(path: Path, expected: int) -> None:
    if (size := path.stat().st_size) != expected:
        raise InputError(
            f"{path} has {size:,} bytes, not {expected:,}: it is cut short, or from another rank "
            f"or export. {_REMEDY}"
        )


def _check_files(folder: Path, files: dict[str, File]) -> None:
    for name, file in files.items():
        _check_size(folder / name, file.size)
        if checksum(folder / name) != file.checksum:
            raise InputError(
                f"{folder / name} does not match its checksum: it is damaged, or from another "
                f"rank or export. {_REMEDY}"
            )
