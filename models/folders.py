"""The folder of a model or adapter, on this machine or on the hub. Imports no torch."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

import xxhash

from lora_graph.errors import InputError
from lora_graph.manifest.bundle import Pin
from lora_graph.phrases import summary

_CHUNK_BYTES = 16 << 20  # each chunk waits twice for the interpreter's lock, so not smaller


@dataclass
class Folder:
    name: str  # an absolute path, or a hub id
    path: Path
    files: frozenset[str]
    commit: str | None = None
    revision: str | None = None  # as it was asked for

    def __str__(self) -> str:
        return self.name

    def fetch(self, file: str) -> Path:
        if file not in self.files:
            raise InputError(f"{self} lacks {file}. Download or copy the whole folder again.")
        if self.commit and not (self.path / file).exists():
            from huggingface_hub import hf_hub_download

            with _hub_errors(f"Cannot download {file} of {self}"):
                hf_hub_download(self.name, file, revision=self.commit)
        return self.path / file

    def json(self, file: str) -> dict[str, Any]:
        """The object in `file`, or an empty one if there is no such file."""
        if file not in self.files:
            return {}
        path = self.fetch(file)
        try:
            content = json.loads(path.read_bytes())
            if not isinstance(content, dict):
                raise ValueError("it holds no JSON object")
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path} ({error}). Mend it, or copy it again.") from error
        return content

    def has_any(self, *names: str) -> bool:
        return any(name in self.files or f"{name}.index.json" in self.files for name in names)

    def weight_files(self, *names: str) -> list[str]:
        """The first of `names` that is here, whole or as the shards that its index lists."""
        for name in names:
            if name in self.files:
                return [name]
            if isinstance(shards := self.json(f"{name}.index.json").get("weight_map"), dict):
                return sorted(set(map(str, shards.values())))
        raise InputError(
            f"{self} has no weights: it lacks {' and '.join(names)}. Name a folder that "
            "save_pretrained wrote, or copy this one again."
        )

    def pin(self, files: list[str]) -> Future[Pin]:
        """Pin what `files` hold. They are hashed on another core, behind the caller's imports."""
        pin: Future[Pin] = Future()

        def work() -> None:
            try:
                pin.set_result(self._pin(sorted(self.files.intersection(files))))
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
    """A local folder, or the hub's `id` or `id@revision`, of which only `marker` is fetched."""
    path, name = Path(name).expanduser(), os.fspath(name)
    if name and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name too long
        path = path.resolve()
        return Folder(str(path), path, _listing(path))
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"The {what} {name!r} is not a folder. Name the folder that holds it.")
    repo, _, revision = name.partition("@")
    if repo.startswith((".", "/", "~")) or repo.count("/") > 1:
        raise InputError(f"The {what} folder {name} does not exist. Check the path.")

    import huggingface_hub as hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    with _hub_errors(f"The {what} {name} is not a folder here, and the hub does not give it"):
        with disable_progress_bars():
            path = Path(
                hub.snapshot_download(repo, revision=revision or None, allow_patterns=marker)
            )
        try:
            files = frozenset(f.path for f in hub.get_cached_repo_tree(repo, revision=path.name))
        except CachedRepoTreeNotFoundError:  # offline, in a cache that others filled
            files = _listing(path)
    return Folder(repo, path, files, path.name, revision or "main")


def cached_folder(name: str, commit: str | None) -> Folder | None:
    """A local folder, or what the hub's cache holds of `name`. Asks no server."""
    if os.path.isdir(name):  # noqa: PTH112
        return Folder(name, Path(name), _listing(Path(name)))
    from huggingface_hub import try_to_load_from_cache

    with _hub_errors(f"{name} is no model of the hub"):
        config = try_to_load_from_cache(name, "config.json", revision=commit)
    return cached_folder(str(Path(config).parent), None) if isinstance(config, str) else None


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
        raise InputError(
            f"{problem} ({summary(error)}). Check the name and the connection; a private or gated "
            "repository needs `hf auth login`."
        ) from error
