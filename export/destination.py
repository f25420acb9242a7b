"""A bundle appears whole or not at all, and replaces nothing but a bundle. Imports no torch."""

import ctypes
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from glob import escape
from pathlib import Path

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import MANIFEST_FILE, WEIGHTS_FILE, rank_folder
from lora_graph.phrases import some

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_claim: ContextVar[Path | None] = ContextVar("claim", default=None)


def check_destination(out: Path) -> None:
    """Refuse `out` unless it is new, empty, or a bundle with nothing else in it."""
    real = out.resolve()
    if os.path.ismount(real) or Path.cwd().is_relative_to(real):
        raise InputError(
            f"{out} is the working directory, holds it, or is a mount point, so it cannot be "
            f"replaced in one step. Name a folder inside it, such as {out / 'bundle'}."
        )
    nearest = next(folder for folder in (real, *real.parents) if folder.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, so {out} cannot be a folder. Name another output.")
    if not os.access(parent := real.parent if nearest == real else nearest, os.W_OK | os.X_OK):
        raise InputError(
            f"There is no permission to write in {parent}. Name another output folder."
        )
    if nearest == real and (strangers := _strangers(real)):
        raise InputError(
            f"{out} holds {some(strangers)}, which no export wrote. Name a new or empty folder, "
            "or move that out of it."
        )


def _strangers(folder: Path) -> list[str]:
    try:
        manifest = Manifest.read(folder)
    except InputError:
        return sorted(path.name for path in folder.iterdir())
    files = [Path(name) for name in (MANIFEST_FILE, *manifest.files)]
    for rank, shard in enumerate(manifest.shards):
        files += [Path(rank_folder(rank), name) for name in (WEIGHTS_FILE, *shard.files)]
    ours = {*files, *(parent for file in files for parent in file.parents)}
    found = (path.relative_to(folder) for path in folder.rglob("*"))
    return sorted(str(path) for path in found if path not in ours and path.parent in ours)


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Wait for whoever else is replacing the folder `out`, and keep the next one waiting."""
    out = out.resolve()
    with ExitStack() as stack:
        while out.is_dir() and _claim.get() != out:
            descriptor = stack.enter_context(_locked(out, wait=True))
            # It may have been replaced meanwhile, and then the lock is on the old folder.
            if os.path.samestat(os.fstat(descriptor), out.stat()):
                stack.callback(_claim.reset, _claim.set(out))
        yield


@contextmanager
def staging(out: Path, size: int) -> Iterator[Path]:
    """A folder beside `out`, for about `size` bytes. It becomes `out` if the block succeeds."""
    check_destination(out)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{out.name}.lora-graph-"
    for abandoned in out.parent.glob(f"{escape(prefix)}*"):
        with suppress(OSError), _locked(abandoned):
            shutil.rmtree(abandoned)
    if size > (free := shutil.disk_usage(out.parent).free):
        raise InputError(
            f"The bundle needs {size:,} bytes, and {out.parent} has {free:,} free. Free some "
            "space, or name an output folder on another disk."
        )
    folder = out.with_name(prefix + secrets.token_hex(4))
    try:
        folder.mkdir(0o700 if out.exists() else 0o777)
        if out.exists():
            _copy_access(out, folder)
        with _locked(folder):
            yield folder
            with claimed(out):
                check_destination(out)  # it may have gained a file since
                _swap(folder, out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _copy_access(old: Path, new: Path) -> None:
    """Before any file is written, so that a private bundle is never open to others."""
    for owner in ((-1, old.stat().st_gid), (old.stat().st_uid, -1)):
        with suppress(PermissionError):
            os.chown(new, *owner)
    shutil.copystat(old, new)  # with its access control lists


@contextmanager
def _locked(folder: Path, wait: bool = False) -> Iterator[int]:
    """The lock dies with its process, which tells a killed export's folder from a running one's."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield descriptor
    finally:
        os.close(descriptor)


def _swap(new: Path, out: Path) -> None:
    """Put `new` at `out`, and what was at `out`, if anything, at `new`."""
    if not out.exists():
        new.rename(out)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(out), _RENAME_EXCHANGE) == 0:
        return
    # NFS and macOS cannot exchange two folders in one step.
    aside = new.with_name(f".{out.name}.previous-{secrets.token_hex(4)}")
    try:
        out.rename(aside)
        new.rename(out)
    finally:
        if aside.exists():
            aside.rename(new if out.exists() else out)
