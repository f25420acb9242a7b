"""Takes a probe through the runner, in the steps that generation would make."""

from collections.abc import Iterator, Sequence

import numpy as np

from lora_graph.runtime.cache.memory import Memory
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.engine.step import Row, Step
from lora_graph.runtime.execute.buffers import Arrays
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.inputs import check_inputs
from lora_graph.runtime.record.probe import Feed, Outputs, Probe, as_matrix
from lora_graph.runtime.tasks.sources import take_sources

Adapters = Sequence[Adapter | None]  # which the rows take in turn
Steps = Iterator[tuple[Feed | None, Arrays]]


def run_probe(runner: Runner, probe: Probe, adapters: Adapters) -> Outputs:
    names = [output.name for output in runner.manifest.outputs]
    return compared_places(probe, names, run_steps(runner, probe, adapters, names))


def compared_places(probe: Probe, names: Sequence[str], steps: Steps) -> Outputs:
    """Of the outputs, or of other values that a step computes."""
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in names}
    whole = as_matrix if probe.new_lengths else probe.compared
    for feed, values in steps:
        for name in pieces.keys() & values.keys():
            pieces[name].append(_places(feed, values[name]) if feed else whole(values[name]))
    return {
        name: np.concatenate(rows)
        for name, rows in pieces.items()
        if len({each.shape[1] for each in rows}) == 1
    }


def run_steps(
    runner: Runner,
    probe: Probe,
    adapters: Adapters,
    names: Sequence[str],
    optional: Arrays | None = None,
) -> Steps:
    """Each step's values, which the next may overwrite. Only a decoder's steps have feeds.

    A decoder's `optional` inputs, such as its head's preference, are fed at every place.
    """
    decoder = runner.manifest.decoder
    if decoder is None:
        yield None, runner.forward(check_inputs(runner.manifest, probe.inputs), names, adapters[0])
        return
    ids = probe.inputs[decoder.ids]
    pool = runner.new_pool(len(ids), ids.shape[1] + 1)
    by_row = [adapters[row % len(adapters)] for row in range(len(ids))]
    memories: Sequence[Memory | None] = take_sources(runner.manifest, probe.inputs)[0]
    encoder = runner.ranks.encoder
    if early := [name for name in names if encoder and encoder.makes(name)]:
        names = [name for name in names if name not in early]
        for memory, adapter in zip(filter(None, memories), by_row, strict=True):
            yield None, runner.encode(memory.source, early, adapter)
    for feed in probe.feeds() if names else ():
        parts = feed.past, feed.tokens(ids), feed.wanted, by_row, memories or [None] * len(ids)
        rows, places = list(map(Row, *parts)), max(1, *map(len, feed.wanted))
        extra = {name: np.tile(x, (len(rows), places, 1)) for name, x in (optional or {}).items()}
        yield feed, runner.run(pool, Step(rows), tuple(names), extra)


def _places(feed: Feed, value: np.ndarray) -> np.ndarray:
    """A value has a place for each wanted token or, before the head, for each new one."""
    rows, wanted, new = len(feed.new), max(1, *map(len, feed.wanted)), max(feed.new)
    if value.shape[:2] == (rows, wanted):
        chosen = [list(range(len(places))) for places in feed.wanted]
    elif value.size % (rows * new) == 0:
        value, chosen = value.reshape(rows, new, -1), feed.wanted
    else:
        return np.zeros((0, 0), np.float32)
    return as_matrix(np.concatenate([row[at] for row, at in zip(value, chosen, strict=True)]))
