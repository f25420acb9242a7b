"""A bundle on disk: where its files are, and whether they belong together."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import xxhash

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import WEIGHTS_FILE, File, rank_folder, stamp
from lora_graph.manifest.graphs import GraphFile

_REMEDY = "Copy it again from the export that wrote manifest.json, or export the bundle again."


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


class Bundle:
    def __init__(self, path: str | os.PathLike[str], manifest: Manifest | None = None) -> None:
        # Resolved once, so that a link switched to a new bundle cannot mix the two.
        self.origin, self.path = Path(path).absolute(), Path(path).resolve()
        self.manifest = manifest or Manifest.read(self.path)

    def file_of(self, graph: GraphFile) -> str:
        """The form of a graph that runs: the one with slots, once the bundle keeps an adapter."""
        return graph.kept_file if self.manifest.kept_adapters and graph.kept_file else graph.file

    def read(self, name: str) -> bytes:
        """A file at the top level, as the export that wrote the manifest left it."""
        try:
            content = (self.path / name).read_bytes()
        except OSError as error:
            raise _unreadable(error) from error
        _check_sum(self.path / name, xxhash.xxh3_64_hexdigest(content), self.manifest.files[name])
        return content

    def check_unchanged(self) -> None:
        """Call after opening its files: an export may have taken the bundle's place meanwhile."""
        if Manifest.read(self.path) != self.manifest:
            raise InputError(f"{self.path} was replaced while it was being read. Try again.")

    def check_identity(self, first: str) -> None:
        """Refuse unless this is what rank 0 has, whose `Manifest.identity` is `first`."""
        if first != self.manifest.identity:
            raise InputError(
                f"{self.path} is export {self.manifest.identity}, but rank 0 has export {first}. "
                "Copy one bundle to all hosts."
            )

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
            raise _unreadable(error) from error


def _unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read {error.filename}: {error.strerror}. {_REMEDY}")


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
        _check_sum(folder / name, checksum(folder / name), file)


def _check_sum(path: Path, found: str, file: File) -> None:
    if found != file.checksum:
        raise InputError(
            f"{path} does not match its checksum: it is damaged, or from another rank or export. "
            f"{_REMEDY}"
        )
