"""Checks on a bundle's files that run none of them."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path
from typing import Any

import xxhash

from lora_graph.errors import InputError, VerificationError
from lora_graph.manifest.bundle import MODEL_FILE, WEIGHTS_FILE, WeightRange, rank_folder
from lora_graph.phrases import some
from lora_graph.progress import progress
from lora_graph.runtime.bundle import Bundle

BLOCK = 1 << 20
COLLECTIVE_OPS = {"AllReduce": "all_reduce", "AllGather": "all_gather"}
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


def check_collectives(bundle: Bundle, ranks: Iterable[int]) -> None:
    """The stock wheel cannot run model.onnx, so it is held to the schedule that it was cut into."""
    planned = [(c.kind, c.input, c.output) for c in bundle.manifest.collectives]
    modules = {c.output: c.module for c in bundle.manifest.collectives}
    for rank in ranks:
        path = bundle.path / rank_folder(rank) / MODEL_FILE
        found = [
            (COLLECTIVE_OPS[node.op_type], *node.input, *node.output)
            for node in read_graph(path).node
            if node.op_type in COLLECTIVE_OPS
        ]
        for ours, theirs in zip_longest(planned, found):
            if ours != theirs:
                kind, *_, output = ours if ours and ours not in found else theirs or ours
                raise VerificationError(
                    f"The manifest's schedule and rank {rank}'s {MODEL_FILE} disagree on the "
                    f"{kind} of {modules.get(output, output)}. {REMEDY}"
                )


def has_router(bundle: Bundle, rank: int = 0) -> bool:
    """Whether the model chooses its top few of something, as a mixture does of its experts."""
    graph = read_graph(bundle.path / rank_folder(rank) / MODEL_FILE)
    return any(node.op_type == "TopK" for node in graph.node)


def read_graph(path: Path) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.load(path, load_external_data=False).graph
    except (OSError, DecodeError) as error:
        raise VerificationError(f"Cannot read {path}: {error}. {REMEDY}") from error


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
