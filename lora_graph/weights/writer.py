"""The one writer: evaluates every rank's recipes, a block at a time, into their weights files.

A job is one weight on all ranks. The ranks advance through it in step, so they share each read of
its source, and a worker holds only a few blocks, whatever the model's size or the rank count.
"""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path

import torch
import xxhash

from lora_graph.manifest.bundle import WeightRange
from lora_graph.progress import progress
from lora_graph.weights.read import blocks, extent, sharing
from lora_graph.weights.recipes import Recipe
from lora_graph.weights.storage import STAMP_BYTES, Plan, encode, parts

# A weight's distinct recipes, each with the files that hold it and its parts' offsets there.
Job = dict[Recipe, list[tuple[int, tuple[int, ...]]]]

_MAX_WORKERS = 8  # each holds some tens of MB


def write(files: Mapping[Path, Plan]) -> dict[Path, list[WeightRange]]:
    """Write each plan to its file, less the stamp. Returns the ranges written, with checksums."""
    jobs: dict[str, Job] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        for path, plan in files.items():
            file = stack.enter_context(path.open("wb", buffering=0))
            file.truncate(plan.size)
            for name in plan.stored:
                jobs[name][plan.recipes[name]].append((file.fileno(), plan.offsets[name]))
        checksums = _run(jobs)
    return {
        path: [
            WeightRange(name=name + part.suffix, offset=offset, size=part.nbytes, checksum=checksum)
            for name in plan.stored
            for part, offset, checksum in zip(
                parts(plan.recipes[name]),
                plan.offsets[name],
                checksums[name][plan.recipes[name]],
                strict=True,
            )
        ]
        for path, plan in files.items()
    }


def write_stamp(path: Path, text: str) -> None:
    """Make `text` the first line of a weights file."""
    line = f"{text}\n".encode()
    if len(line) > STAMP_BYTES:
        raise ValueError(f"A stamp holds {STAMP_BYTES} bytes, and {text!r} is longer.")
    with path.open("r+b") as file:
        file.write(line.ljust(STAMP_BYTES, b"\0"))


def _run(jobs: Mapping[str, Job]) -> dict[str, dict[Recipe, list[str]]]:
    sizes = {name: sum(math.prod(recipe.shape) for recipe in job) for name, job in jobs.items()}
    threads = torch.get_num_threads()
    failed = threading.Event()
    bar = progress("Writing weights", total=sum(sizes.values()), unit="", unit_scale=True)

    def advance(values: int) -> None:
        if failed.is_set():
            raise InterruptedError
        bar.update(values)

    # A worker computes on one thread, so the bytes do not depend on the number of cores.
    workers = min(threads, _MAX_WORKERS)
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
    try:
        largest_first = sorted(jobs, key=lambda name: -sizes[name])
        names = {pool.submit(_write_job, jobs[name], advance): name for name in largest_first}
        return {names[future]: future.result() for future in as_completed(names)}
    finally:
        failed.set()
        pool.shutdown(cancel_futures=True)
        bar.close()
        torch.set_num_threads(threads)


def _write_job(job: Job, advance: Callable[[int], None]) -> dict[Recipe, list[str]]:
    width = max(math.prod(recipe.shape[-1:]) for recipe in job)
    digests = {recipe: [xxhash.xxh3_64() for _ in parts(recipe)] for recipe in job}
    steps = [_write_blocks(recipe, width, job[recipe], digests[recipe]) for recipe in job]
    with sharing(), torch.no_grad():
        for counts in zip_longest(*steps, fillvalue=0):
            advance(sum(counts))
    return {recipe: [digest.hexdigest() for digest in digests[recipe]] for recipe in job}


def _write_blocks(
    recipe: Recipe,
    width: int,
    places: Sequence[tuple[int, tuple[int, ...]]],
    digests: Sequence[xxhash.xxh3_64],
) -> Iterator[int]:
    """Write one block at each step, and yield the number of its values."""
    written = [0] * len(digests)
    for block in blocks(recipe.shape, width):
        for index, tensor in enumerate(encode(recipe, block)):
            data = tensor.contiguous().numpy().ravel().view("u1").data
            digests[index].update(data)
            for descriptor, offsets in places:
                _write_at(descriptor, data, offsets[index] + written[index])
            written[index] += len(data)
        del tensor, data  # a paused rank holds no block
        yield math.prod(extent(block))


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count
