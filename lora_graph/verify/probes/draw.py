"""Draws the probes: other sizes and other values than the traced ones, always the same.

The first probe is one short row with no padding, and the second a batch. `serve` replays both.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import accumulate, chain
from typing import Any

import numpy as np

from lora_graph.manifest import Manifest
from lora_graph.manifest.graphs import Decoder, TensorSpec
from lora_graph.models.source import Source
from lora_graph.runtime.record.probe import Probe

SHORT = 24  # tokens in a row
LONG = 264  # and at least in the long one, which passes any tile or chunk of 256 that a kernel has
PAST_BOUNDARY = 32  # tokens that a long probe has after a window's end or a rope switch
MOST_SCORES = 600_000_000  # of one attention, which the reference holds whole: 2.4 GB
WINDOW = re.compile(r"(window|window_size|attention_chunk_size)$")
HEADS = re.compile(r"(attention_heads|n_heads?|num_heads)$")
SWITCHING_ROPES = ("longrope", "dynamic")  # The others turn a position alike at any length.

# KL divergence means most on the kind of text that a model was made for.
PROSE = (
    "The ferry leaves the harbour at six in the morning, and by the time it reaches the island "
    "the fog has usually lifted. Most of the passengers work at the school or the hospital. "
    "To make the soup, chop two onions and cook them slowly in butter until they are soft. Add "
    "the potatoes, cover them with water, and let the pot simmer for about twenty minutes. "
    "A compiler reads a program written in one language and writes the same program in another. "
    "It must never change what the program does, however much faster the result would be."
)


def draw_probes(
    source: Source, manifest: Manifest, windows: Collection[int] = (), seed: int = 0
) -> tuple[list[Probe], list[str]]:
    """The probes, and a note for each boundary that lies beyond them. `windows` are the graph's."""
    rng, axis = np.random.default_rng(seed), _sequence_axis(manifest)
    limits = [source.context, manifest.decoder and manifest.decoder.context]
    limits.append(manifest.max_sizes.get(axis) if axis else 1)
    context = min((limit for limit in limits if limit), default=1 << 62)

    config: Any = getattr(source.module, "config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else {}
    refills = manifest.decoder.refill_at if manifest.decoder else []
    switches = sorted(at for at in {*refills, *_rope_switches(settings)} if at < context)
    boundaries = dict.fromkeys(windows, "a window") | dict.fromkeys(switches, "a rope switch")
    boundaries |= {at: name for name, at in _settings(settings, WINDOW)}
    heads = max((count for _, count in _settings(settings, HEADS)), default=8)
    longest = max(int((MOST_SCORES / heads) ** 0.5), LONG)
    unreached = [at for at in boundaries if longest < at + PAST_BOUNDARY and at < context]
    ends = [
        LONG,
        *(at + PAST_BOUNDARY for at in boundaries if at < context and at not in unreached),
    ]
    # Before a rope switch and after it a position is turned differently, so each side has a row.
    long: dict[int, int] = {}
    for end in sorted(min(end, context) for end in ends):
        long[max((at for at in switches if at < end), default=0)] = end

    if manifest.decoder:
        short = min(SHORT, context, *switches)
        long = {switch: end for switch, end in long.items() if end > short}
        probes = list(_decoder_probes(source, manifest, short, long, rng))
    else:
        probes = list(_module_probes(source, manifest, long.values() if axis else (), rng))
    notes = [
        f"The probes stop short of position {at:,} ({boundaries[at]}), where the model's own "
        "attention would take too much memory. `lora-graph verify --prompts` checks longer prompts."
        for at in unreached
    ]
    return probes, notes


def milder(source: Source, manifest: Manifest, probe: Probe) -> Iterator[Probe]:
    """Others to try if the model refuses `probe`: with the example's own values, then shorter."""
    rng, axis = np.random.default_rng(0), _sequence_axis(manifest)
    if manifest.decoder:
        length = probe.inputs[manifest.decoder.ids].shape[1]
        while (length := length // 2) > SHORT:
            *_, shorter = _decoder_probes(source, manifest, SHORT, {0: length}, rng)
            yield shorter
        return
    examples = example_probe(source).inputs
    stretched = {name: _stretched(examples[name], x.shape) for name, x in probe.inputs.items()}
    yield Probe(probe.name, stretched)
    spec = next((spec for spec in manifest.inputs if axis in spec.shape), None)
    length = probe.inputs[spec.name].shape[spec.shape.index(axis)] if spec and axis else 0
    while (length := length // 2) > SHORT:
        *_, shorter = _module_probes(source, manifest, [length], rng)
        yield shorter


def _sequence_axis(manifest: Manifest) -> str | None:
    """The axis of a model's tokens, or else the one dynamic axis that it has beside the batch."""
    specs = [spec for spec in manifest.inputs if spec.bound and len(spec.shape) == 2]
    axes = {
        x for spec in specs[:1] or manifest.inputs for x in spec.shape[1:] if isinstance(x, str)
    }
    axes -= {spec.shape[0] for spec in manifest.inputs if spec.shape}
    return axes.pop() if len(axes) == 1 else None


def _allowed(manifest: Manifest, sizes: dict[Any, int]) -> dict[Any, int]:
    """The nearest sizes that the bundle takes, one axis after another."""
    chosen: dict[Any, int] = {}
    for axis, wanted in sizes.items():
        least, most = manifest.min_sizes.get(axis, 1), manifest.max_sizes.get(axis, 1 << 62)
        wanted = min(max(wanted, least), most)
        near = chain.from_iterable((wanted + by, wanted - by) for by in range(LONG))
        chosen[axis] = next((x for x in near if not manifest.refusal(chosen | {axis: x})), wanted)
    return chosen


def _rope_switches(config: Mapping[str, Any], outer: Mapping[str, Any] = {}) -> Iterator[int]:
    known = {**outer, **config}
    if config.get("rope_type") in SWITCHING_ROPES:
        lengths = (known.get(f"{x}max_position_embeddings") for x in ("original_", ""))
        yield from [length for length in lengths if length][:1]
    for value in config.values():
        if isinstance(value, Mapping):
            yield from _rope_switches(value, known)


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
    long: Mapping[int, int],
    rng: np.random.Generator,
) -> Iterator[Probe]:
    """`long` holds a row's length, by the rope switch that it comes after."""
    decoder = manifest.decoder
    assert decoder is not None
    spec = next(spec for spec in manifest.inputs if spec.name == decoder.ids)
    batch, seq = map(str, spec.shape)

    def taken(length: int) -> int:
        return _allowed(manifest, {batch: 1, seq: length})[seq]

    bound = spec.bound or int(source.examples[decoder.ids].max()) + 1
    short, fewest_tokens = taken(short), taken(1)

    def prose(rows: int, length: int) -> np.ndarray:
        if source.tokenizer is None:
            return rng.integers(0, bound, (rows, length))
        sentences = re.split(r"(?<=\.) ", PROSE)
        texts = [" ".join(rng.permutation(sentences)) for _ in range(rows)]
        return (
            np.stack([np.resize(source.tokenizer.encode(t) or [0], length) for t in texts]) % bound
        )

    def probe(name: str, ids: np.ndarray, steps: list[list[int]], first: int = 0) -> Probe:
        rows = _allowed(manifest, {seq: ids.shape[1], batch: len(ids)})[batch]
        ids = np.resize(ids, (rows, ids.shape[1])).astype(spec.dtype)
        # A step that would end a row at a length that the bundle refuses is joined to the next.
        ends = accumulate(np.resize(step, rows) for step in steps)
        kept = [end for end in ends if not any(manifest.refusal({seq: int(n)}) for n in end)]
        lengths = np.diff(kept or [np.full(rows, ids.shape[1])], axis=0, prepend=0)
        inputs = {decoder.ids: ids} | _sources(source, manifest, ids.shape, prose, rng)
        return Probe(name, inputs, lengths.tolist(), first)

    def alone(lengths: list[int]) -> list[list[int]]:
        return [[length] for length in lengths]

    # The batch's last two rows, of which it takes only the start, come again as whole probes.
    # The reference computes each once.
    text, noise = prose(1, short), rng.integers(0, bound, (1, short))
    yield probe("one row", text, alone(_lengths(decoder, short, [1, 1, 3, 1])))

    edges = _edge_ids(manifest, bound)
    drawn = rng.integers(0, bound, (-(-len(edges) // short), short))
    drawn.flat[: len(edges)] = edges
    ids = np.concatenate([drawn, text, noise])
    steps = [[length] * len(ids) for length in _lengths(decoder, short, [1, 3, 1])]
    if decoder.ragged:
        for step, shorter in zip(steps, [(steps[0][0] // 2, 1), (1, 1), (1, 2)], strict=False):
            step[-2:] = [min(max(length, 1), step[0]) for length in shorter]
    yield probe("a padded batch" if decoder.ragged else "a batch", ids, steps)

    if decoder.cached and short > 2:
        yield probe("a prompt of one token", noise, alone([1, 1, short - 2]))
    elif not decoder.cached:
        length = taken(short // 3)
        yield probe("a short row", rng.integers(0, bound, (1, length)), [[length]])

    if not (source.causal_lm and decoder.cached):
        yield probe(
            "the smallest input", rng.integers(0, bound, (1, fewest_tokens)), [[fewest_tokens]]
        )

    for switch, wanted in long.items():
        length = taken(wanted)
        lengths = _lengths(decoder, length, [1, 2, 1] if length - 4 > switch else [])
        ids = rng.integers(0, bound, (1, length))
        yield probe(f"a row of {length:,} tokens", ids, alone(lengths), max(length - SHORT, 1))


def _sources(
    source: Source,
    manifest: Manifest,
    tokens: tuple[int, ...],
    prose: Callable[[int, int], np.ndarray],
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """What an encoder reads for a decoder's `tokens`: longer rows, and then ever shorter ones."""
    if (entry := manifest.entries.get("encode")) is None:
        return {}
    (rows, length), spec = tokens, entry.inputs[0]
    if manifest.speech:
        example = source.examples[spec.name].numpy()
        return {spec.name: rng.choice(example.ravel(), (rows, *example.shape[1:]))}
    axis = str(spec.shape[1])
    longest = min(length + 5, entry.max_sizes[axis])
    longest -= longest == length  # so that its shape tells a value's side
    lengths = np.linspace(longest, entry.min_sizes.get(axis, 1), rows).astype(int)
    ids = prose(rows, longest) % (spec.bound or 1 << 62)
    real = np.arange(longest) < lengths[:, None]
    return {spec.name: ids.astype(spec.dtype), "attention_mask": real.astype(np.int64)}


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
    source: Source, manifest: Manifest, long: Collection[int], rng: np.random.Generator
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
            sizes[axis] = rows if axis == batch else size + more if size < most else size - more
        sizes = _allowed(manifest, sizes | chosen)
        name = name.format(*(sizes[axis] for axis in chosen))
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
            yield probe(f"an input whose {axis} is {{}}", 2, 3, {axis: 1})
    for length in long if (axis := _sequence_axis(manifest) or "") in traced else ():
        if length > traced[axis] + 8:
            yield probe("a row of {:,} tokens", 1, 3, {axis: length})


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
    return _stretched(example, shape)


def _stretched(example: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    nearest = (np.arange(new) * old // new for old, new in zip(example.shape, shape, strict=True))
    return example[np.ix_(*nearest)]
