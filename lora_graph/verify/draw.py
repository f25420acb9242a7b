"""Draws the probes: other sizes and other values than the traced ones, always the same.

The first probe is one short row with no padding. `serve` replays it as it starts.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lora_graph.manifest import Manifest
from lora_graph.manifest.graphs import Decoder, TensorSpec
from lora_graph.models.source import Source
from lora_graph.verify.probe import Probe

SHORT = 24  # tokens in a row
PAST_BOUNDARY = 32  # tokens that the long probe has after a window's end or a rope switch
LONGEST = 1100  # tokens; the reference's attention grows with the square of this
WINDOW = re.compile(r"(window|window_size|attention_chunk_size)$")
ROPE_SWITCH = re.compile(r"original_max_position_embeddings$")

# KL divergence means most on the kind of text that a model was made for.
PROSE = (
    "The ferry leaves the harbour at six in the morning, and by the time it reaches the island "
    "the fog has usually lifted. Most of the passengers work at the school or the hospital. "
    "To make the soup, chop two onions and cook them slowly in butter until they are soft. Add "
    "the potatoes, cover them with water, and let the pot simmer for about twenty minutes. "
    "A compiler reads a program written in one language and writes the same program in another. "
    "It must never change what the program does, however much faster the result would be."
)


def draw_probes(source: Source, manifest: Manifest, seed: int = 0) -> tuple[list[Probe], list[str]]:
    """The probes, and a note for each boundary of the model that lies beyond them."""
    rng = np.random.default_rng(seed)
    ids = next((spec for spec in manifest.inputs if spec.bound and len(spec.shape) == 2), None)
    if manifest.decoder:
        ids = next(spec for spec in manifest.inputs if spec.name == manifest.decoder.ids)
    axis = ids.shape[1] if ids else None
    limits = [source.context, manifest.decoder and manifest.decoder.context]
    limits.append(manifest.max_sizes.get(axis) if isinstance(axis, str) else axis)
    context = min((limit for limit in limits if limit), default=1 << 62)

    config: Any = getattr(source.module, "config", None)
    settings = config.to_dict() if ids and hasattr(config, "to_dict") else {}
    switches = {at: name for name, at in _settings(settings, ROPE_SWITCH) if at < context}
    if manifest.decoder:
        switches = dict.fromkeys(manifest.decoder.refill_at, "a rope switch") | switches
    boundaries = {at: name for name, at in _settings(settings, WINDOW) if at < context} | switches
    reached = [at for at in boundaries if at + PAST_BOUNDARY <= LONGEST]
    long = min(max(reached) + PAST_BOUNDARY, context) if reached else None

    if manifest.decoder:
        # Before a rope switch and after it a position is turned differently, so no row crosses one.
        short = min(SHORT, context, *switches)
        if not switches and long and max(reached) < short // 2:
            long = None
        probes = list(_decoder_probes(source, manifest, short, long, max(switches, default=0), rng))
    else:
        probes = list(_module_probes(source, manifest, {axis: long} if long else {}, rng))
    notes = [
        f"The probes stop short of position {at:,} ({name}). `lora-graph verify --prompts` checks "
        "longer prompts."
        for at, name in boundaries.items()
        if at not in reached
    ]
    return probes, notes


def example_probe(source: Source) -> Probe:
    inputs = {name: tensor.detach().numpy() for name, tensor in source.examples.items()}
    return Probe("the example inputs", inputs)


def _settings(config: Any, pattern: re.Pattern[str]) -> Iterator[tuple[str, int]]:
    """The lengths in a config, at any depth, whose names match."""
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _settings(value, pattern)
        elif type(value) is int and value > 1 and pattern.search(str(name)):
            yield name, value


def _decoder_probes(
    source: Source,
    manifest: Manifest,
    short: int,
    long: int | None,
    switch: int,
    rng: np.random.Generator,
) -> Iterator[Probe]:
    decoder = manifest.decoder
    assert decoder is not None
    spec = next(spec for spec in manifest.inputs if spec.name == decoder.ids)
    fewest_rows, fewest_tokens = (manifest.min_sizes.get(str(axis), 1) for axis in spec.shape)
    most_rows = manifest.max_sizes.get(str(spec.shape[0]))
    bound = spec.bound or int(source.examples[decoder.ids].max()) + 1
    short = max(short, fewest_tokens)

    def prose(rows: int, length: int) -> np.ndarray:
        if source.tokenizer is None:
            return rng.integers(0, bound, (rows, length))
        sentences = re.split(r"(?<=\.) ", PROSE)
        texts = [" ".join(rng.permutation(sentences)) for _ in range(rows)]
        return (
            np.stack([np.resize(source.tokenizer.encode(t) or [0], length) for t in texts]) % bound
        )

    def probe(name: str, ids: np.ndarray, steps: list[list[int]], first: int = 0) -> Probe:
        rows = np.clip(len(ids), fewest_rows, most_rows)
        ids = np.resize(ids, (rows, ids.shape[1])).astype(spec.dtype)
        return Probe(name, {decoder.ids: ids}, [np.resize(s, rows).tolist() for s in steps], first)

    def alone(lengths: list[int]) -> list[list[int]]:
        return [[length] for length in lengths]

    yield probe("one row", prose(1, short), alone(_lengths(decoder, short, [1, 1, 3, 1])))

    edges = _edge_ids(manifest, bound)
    drawn = rng.integers(0, bound, (-(-len(edges) // short), short))
    drawn.flat[: len(edges)] = edges
    ids = np.concatenate([drawn, prose(2, short)])
    steps = [[length] * len(ids) for length in _lengths(decoder, short, [1, 3, 1])]
    if decoder.ragged:
        for step, shorter in zip(steps, [(steps[0][0] // 2, 1), (1, 1), (1, 2)], strict=False):
            step[-2:] = [min(max(length, 1), step[0]) for length in shorter]
    yield probe("a padded batch" if decoder.ragged else "a batch", ids, steps)

    if decoder.cached and short > 2:
        ids = rng.integers(0, bound, (1, short))
        yield probe("a prompt of one token", ids, alone([1, 1, short - 2]))
    elif not decoder.cached:
        length = max(short // 3, fewest_tokens)
        yield probe("a short row", rng.integers(0, bound, (1, length)), [[length]])

    if not (source.causal_lm and decoder.cached):
        yield probe(
            "the smallest input", rng.integers(0, bound, (1, fewest_tokens)), [[fewest_tokens]]
        )

    if long:
        tail = [1, 2, 1] if long - 4 > switch else []
        lengths = _lengths(decoder, long, tail)
        ids = rng.integers(0, bound, (1, long))
        yield probe(f"a row of {long:,} tokens", ids, alone(lengths), max(long - SHORT, 0))


def _lengths(decoder: Decoder, total: int, tail: list[int]) -> list[int]:
    """A prefill, then as many of the cached steps in `tail` as fit in `total` tokens."""
    tail = tail if decoder.cached else []
    while sum(tail) >= total:
        tail = tail[:-1]
    return [total - sum(tail), *tail]


def _edge_ids(manifest: Manifest, bound: int) -> list[int]:
    """The first and last id of each rank's slice of the vocabulary."""
    layout = manifest.vocab_layout
    slices = [layout.tokens(rank) for rank in range(layout.ranks)] if layout else []
    ends = {end for ids in [*slices, range(bound)] if ids for end in (ids[0], ids[-1])}
    return sorted(end for end in ends if end < bound)


def _module_probes(
    source: Source, manifest: Manifest, long: dict[Any, int], rng: np.random.Generator
) -> Iterator[Probe]:
    examples = example_probe(source).inputs
    specs = [spec for spec in manifest.inputs if spec.name in examples]
    traced = {
        axis: size
        for spec in specs
        for axis, size in zip(spec.shape, examples[spec.name].shape, strict=True)
        if isinstance(axis, str)
    }
    batch = next((spec.shape[0] for spec in specs if spec.shape), None)

    def probe(name: str, rows: int, more: int, chosen: dict[Any, int]) -> Probe:
        sizes: dict[Any, int] = {}
        for axis, size in traced.items():
            most = manifest.max_sizes.get(axis, size + more)
            wanted = rows if axis == batch else size + more if size < most else size - more
            sizes[axis] = min(max(wanted, manifest.min_sizes.get(axis, 1)), most)
        sizes |= chosen
        inputs, real = {}, None
        for spec in specs:
            shape = tuple(int(sizes.get(axis, axis)) for axis in spec.shape)
            example = examples[spec.name]
            if _is_padding_mask(spec, example, batch):
                real = _padding(shape)
                marks_real = spec.default if spec.default is not None else example.mean() >= 0.5
                values = real == bool(marks_real)
            else:
                values = _values(manifest, spec, example, shape, rng)
            inputs[spec.name] = np.array(values, example.dtype)
        return Probe(name, inputs, real=real)

    yield probe("one row", 1, 3, {})
    yield probe("a batch", 3, 8, {})
    # Tracing takes every size to be 2 or more, so it never sees a branch for size 1.
    for axis in traced:
        if axis != batch:
            size = manifest.min_sizes.get(axis, 1)
            yield probe(f"an input whose {axis} is {size}", 2, 3, {axis: size})
    if long:
        yield probe(f"a row of {max(long.values()):,} tokens", 1, 3, long)


def _is_padding_mask(spec: TensorSpec, example: np.ndarray, batch: object) -> bool:
    is_rows = len(spec.shape) == 2 and spec.shape[0] == batch != spec.shape[1]
    return "mask" in spec.name and is_rows and bool(np.isin(example, (0, 1)).all())


def _padding(shape: tuple[int, ...]) -> np.ndarray:
    """One row is whole, the next padded on the right and the next on the left."""
    real = np.ones(shape, bool)
    real[1::3, (shape[1] + 1) // 2 :] = False
    real[2::3, : shape[1] // 3] = False
    return real


def _values(
    manifest: Manifest,
    spec: TensorSpec,
    example: np.ndarray,
    shape: tuple[int, ...],
    rng: np.random.Generator,
) -> np.ndarray:
    if spec.bound:
        ids = rng.integers(0, spec.bound, shape)
        edges = _edge_ids(manifest, spec.bound)[: ids.size]
        ids.flat[: len(edges)] = edges
        return ids
    if example.dtype.kind == "f" and "mask" not in spec.name:
        # The example's own values keep a probe inside the model's domain.
        varied = example.min() < example.max()
        return (
            rng.choice(example.ravel(), shape) if varied else rng.normal(example.max(), 0.3, shape)
        )
    # What other integers and masks mean is unknown, so the example is stretched.
    nearest = (np.arange(new) * old // new for old, new in zip(example.shape, shape, strict=True))
    return example[np.ix_(*nearest)]
