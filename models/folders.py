"""The folder of a model or adapter, on this machine or on the hub. Imports no torch."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from threading import Thread
from typing import Any

import xxhash

from lora_graph.errors import InputError
from lora_graph.manifest.bundle import Pin
from lora_graph.phrases import summary

_CHUNK_BYTES = 16 << 20  # each chunk waits twice for the interpreter's lock, so not smaller


@dataclass
class Folder:
    name: str  # an absolute path, or a hub id with any subfolder after it
    path: Path
    files: frozenset[str]  # at its top; on the hub, those in its subfolders too
    commit: str | None = None
    revision: str | None = None  # as it was asked for
    above: "Folder | None" = None  # of a subfolder on the hub

    def __str__(self) -> str:
        return self.name

    @property
    def parent(self) -> "Folder | None":
        """None at the top of a hub repository."""
        return self.above if self.commit else _local(self.path.parent)

    def sub(self, name: str) -> "Folder":
        """A folder inside this one. One that does not exist has no files."""
        folder = self
        for part in self._parts(name):
            path, start = folder.path / part, f"{part}/"
            files = _listing(path) if os.path.isdir(path) else frozenset()  # noqa: PTH112
            files |= {file.removeprefix(start) for file in folder.files if file.startswith(start)}
            folder = Folder(f"{folder}/{part}", path, files, self.commit, self.revision, folder)
        return folder

    def holds(self, file: str) -> bool:
        *inside, name = self._parts(file) or [""]
        return name in self.sub("/".join(inside)).files

    def _parts(self, name: str) -> tuple[str, ...]:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise InputError(
                f"{self} names {name}, which lies outside it. Move that inside, and mend the name."
            )
        return path.parts

    def fetch(self, file: str) -> Path:
        if not self.holds(file):
            raise InputError(f"{self} lacks {file}. Download or copy the whole folder again.")
        if self.commit and not (self.path / file).exists():
            if self.above:
                return self.above.fetch(f"{self.path.name}/{file}")
            from huggingface_hub import hf_hub_download

            with _hub_errors(f"Cannot download {file} of {self}"):
                hf_hub_download(self.name, str(PurePosixPath(file)), revision=self.commit)
        return self.path / file

    def json(self, file: str, kind: Any = dict) -> Any:
        """The object in `file`, or an empty one if there is no such file."""
        if not self.holds(file):
            return kind()
        path = self.fetch(file)
        try:
            content = json.loads(path.read_bytes())
            if not isinstance(content, kind):
                raise ValueError(f"it holds no JSON {'object' if kind is dict else 'array'}")
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path} ({error}). Mend it, or copy it again.") from error
        return content

    def has_any(self, *names: str) -> bool:
        return any(self.holds(name) or self.holds(f"{name}.index.json") for name in names)

    def weight_files(self, *names: str) -> list[str]:
        """The first of `names` that is here, whole or as the shards that its index lists."""
        for name in names:
            is_index = name.endswith(".index.json")
            if self.holds(name) and not is_index:
                return [name]
            index = self.json(name if is_index else f"{name}.index.json")
            if isinstance(shards := index.get("weight_map"), dict):
                return sorted(set(map(str, shards.values())))
        raise InputError(
            f"{self} has no weights: it lacks {' and '.join(names)}. Name a folder that "
            "save_pretrained wrote, or copy this one again."
        )

    def pin(self, files: list[str]) -> Future[Pin]:
        """Pin what `files` hold. They are hashed on another core, behind the caller's imports."""
        pin: Future[Pin] = Future()
        held = sorted(set(filter(self.holds, files)))

        def work() -> None:
            try:
                pin.set_result(self._pin(held))
            except OSError as error:
                pin.set_exception(_unreadable(error))

        # A daemon, so that a refusal does not wait for the rest of a large model.
        Thread(target=work, daemon=True).start()
        return pin

    def _pin(self, files: list[str]) -> Pin:
        if self.commit:
            return Pin(kind="hub", name=self.name, commit=self.commit)
        digest, chunk = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
        for file in files:
            digest.update(file.encode())
            with (self.path / file).open("rb", buffering=0) as stream:
                while size := stream.readinto(chunk):
                    digest.update(chunk[:size])
        return Pin(kind="folder", name=self.name, digest=digest.hexdigest())


def find_folder(name: str | os.PathLike[str], what: str, marker: str) -> Folder:
    """A local folder, or the hub's `id[/subfolder][@revision]`, of which `marker` is fetched."""
    path, name = Path(name).expanduser(), os.fspath(name)
    if name and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name too long
        return _local(path.resolve())
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"The {what} {name!r} is not a folder. Name the folder that holds it.")
    place, _, revision = name.partition("@")
    parts = place.split("/")
    repo, subfolder = "/".join(parts[:2]), "/".join(parts[2:])
    if place.startswith((".", "/", "~")) or (subfolder and os.path.isdir(parts[0])):  # noqa: PTH112
        raise InputError(f"The {what} folder {name} does not exist. Check the path.")

    import huggingface_hub as hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    with _hub_errors(f"The {what} {name} is not a folder here, and the hub does not give it"):
        with disable_progress_bars():
            wanted = str(PurePosixPath(subfolder, marker))
            path = Path(
                hub.snapshot_download(repo, revision=revision or None, allow_patterns=wanted)
            )
        try:
            files = frozenset(f.path for f in hub.get_cached_repo_tree(repo, revision=path.name))
        except CachedRepoTreeNotFoundError:  # offline, in a cache that others filled
            files = _listing(path)
    folder = Folder(repo, path, files, path.name, revision or "main").sub(subfolder)
    if subfolder and not folder.files:
        raise InputError(f"{repo} on the hub has no folder {subfolder}. Check the name.")
    return folder


def cached_folder(name: str, commit: str | None) -> Folder | None:
    """A local folder, or what the hub's cache holds of `name`. Asks no server."""
    if os.path.isdir(name):  # noqa: PTH112
        return Folder(name, Path(name), _listing(Path(name)))
    from huggingface_hub import try_to_load_from_cache

    with _hub_errors(f"{name} is no model of the hub"):
        config = try_to_load_from_cache(name, "config.json", revision=commit)
    return cached_folder(str(Path(config).parent), None) if isinstance(config, str) else None


def _local(path: Path) -> Folder:
    return Folder(str(path), path, _listing(path))


def _listing(path: Path) -> frozenset[str]:
    try:
        return frozenset(entry.name for entry in path.iterdir() if entry.is_file())
    except OSError as error:
        raise _unreadable(error) from error


def _unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read {error.filename} ({error.strerror}). Check its permissions.")


@contextmanager
def _hub_errors(problem: str) -> Iterator[None]:
    from httpx2 import HTTPError

    try:
        yield
    except (OSError, ValueError, HTTPError) as error:
        raise InputError(f"{problem}: {_hub_cause(error)}") from error


def _hub_cause(error: Exception) -> str:
    from huggingface_hub import errors, is_offline_mode

    match error:
        case errors.RevisionNotFoundError():
            return (
                "it has no such revision. After the @, name one of its branches, tags or commits."
            )
        case errors.GatedRepoError():
            return (
                "it is gated. Ask for access on its page on the hub, then log in with "
                "`hf auth login`."
            )
        case errors.RepositoryNotFoundError():
            return "it has no such repository. Check the name; a private one needs `hf auth login`."
        case errors.HFValidationError():
            return f"that is no valid id ({summary(error)}). Check the name."
        case _ if is_offline_mode() or isinstance(error.__cause__, errors.OfflineModeIsEnabled):
            return "offline mode is on, and it is not cached. Unset HF_HUB_OFFLINE to download it."
        case errors.LocalEntryNotFoundError():
            return (
                f"it is not cached, and the hub is offline or out of reach "
                f"({summary(error.__cause__ or error)}). Check the connection."
            )
    return f"the download failed ({summary(error)}). Check the connection and the disk."
