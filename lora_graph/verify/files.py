"""Holds a bundle's files and weights to their checksums."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from lora_graph.errors import InputError, VerificationError
from lora_graph.manifest.bundle import WEIGHTS_FILE, WeightRange, rank_folder
from lora_graph.phrases import some
from lora_graph.progress import progress
from lora_graph.runtime.bundle import Bundle

BLOCK = 1 << 20
REMEDY = "Copy the bundle again, or export it again."


def check_checksums(bundle: Bundle, ranks: Iterable[int]) -> None:
    """The top-level files, and every file and weight of `ranks`."""
    ranks = list(ranks)
    try:
        bundle.check(ranks)
    except InputError as error:
        raise VerificationError(str(error)) from error
    if changed := list(_changed_weights(bundle, ranks)):
        raise VerificationError(f"Weights differ from their checksums: {some(changed)}. {REMEDY}")


def is_intact(path: Path, weight: WeightRange) -> bool:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        file.seek(weight.offset)
        for start in range(0, weight.size, BLOCK):
            digest.update(file.read(min(BLOCK, weight.size - start)))
    return digest.hexdigest() == weight.checksum


def _changed_weights(bundle: Bundle, ranks: list[int]) -> Iterator[str]:
    def is_changed(job: tuple[int, WeightRange]) -> bool:
        rank, weight = job
        return not is_intact(bundle.path / rank_folder(rank) / WEIGHTS_FILE, weight)

    jobs = [(rank, weight) for rank in ranks for weight in bundle.manifest.shards[rank].weights]
    with ThreadPoolExecutor(4) as pool:
        verdicts = progress("Checking weights", pool.map(is_changed, jobs), total=len(jobs))
        for (rank, weight), changed in zip(jobs, verdicts, strict=True):
            if changed:
                yield f"{weight.name} on rank {rank}"
