"""Checks a bundle against its stored record. Nothing here needs torch or the sources."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
from pydantic import BaseModel

from lora_graph.errors import InputError, RankError, VerificationError
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import rank_folder
from lora_graph.manifest.verdict import Verdict
from lora_graph.runtime import Model, load
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.comm import open_transport
from lora_graph.verify.blame import distance, first_difference, wrong_ranks
from lora_graph.verify.files import check_checksums
from lora_graph.verify.limits import LIMITS
from lora_graph.verify.probe import Outputs, Probe
from lora_graph.verify.record import BUCKETS, Record, Records, record_file, sketches
from lora_graph.verify.sketch import run_length
from lora_graph.verify.stagewise import Result, run_stagewise


class Replay(BaseModel):
    """What was checked, and held."""

    ranks: list[int]  # whose files and weights match their checksums
    probes: int = 0  # replayed from the record
    error: float | None = None  # root mean square, on the probe that came nearest its limit
    limit: float | None = None
    verdict: Verdict | None = None  # of the full comparison with the model
    stored: bool = True  # if not, that comparison was made just now
    notes: list[str] = []


def verify_bundle(folder: str | PathLike[str], transport: str = "local") -> Replay:
    """Raise VerificationError unless the bundle is as exported, and still computes the model."""
    link = open_transport(transport)
    with link.together():
        bundle = Bundle(folder)
    manifest = bundle.manifest
    every_rank = list(range(manifest.ranks))
    if transport == "mpi":
        ranks = [link.process] if link.processes == manifest.ranks else []  # `load` refuses that.
    else:
        ranks = [r for r in every_rank if (bundle.path / rank_folder(r)).exists()] or every_rank
    with link.together():
        check_checksums(bundle, ranks)

    if transport == "mpi":
        with load(folder, transport) as model:
            if manifest.verdict is None:
                raise _needs_sources(folder, "MPI ranks do not load them")
            return _replay_loaded(model, _records(bundle), every_rank, probes=None)
    if ranks != every_rank:
        note = (
            f"No probe was run: this host has {len(ranks)} of the {manifest.ranks} ranks. To run "
            f"them, start `lora-graph verify --transport mpi` under `mpiexec -n {manifest.ranks}`."
        )
        return Replay(ranks=ranks, verdict=manifest.verdict, notes=[note])
    if manifest.verdict is None:
        try:
            from lora_graph.verify.export import verify_from_pins
        except ModuleNotFoundError as error:
            raise _needs_sources(folder, f"{error.name} is not installed") from error
        note = "The bundle stores no probes, so it was compared with its sources."
        return Replay(ranks=ranks, verdict=verify_from_pins(bundle), stored=False, notes=[note])

    records = _records(bundle)
    runs = [(probe, adapter) for adapter, record in records.items() for probe in record.probes]
    results = iter(run_stagewise(bundle, runs))
    by_adapter = {name: [next(results) for _ in record.probes] for name, record in records.items()}
    replay = _judge(manifest, records, by_adapter, ranks)
    check_joined(bundle, records)
    return replay


def check_joined(bundle: Bundle, records: Records) -> None:
    """Replay one probe through `load`, which joins the stages and so holds all the weights."""
    try:
        with load(bundle.path) as model:
            _replay_loaded(model, records, [], probes=1)
    except (InputError, RankError) as error:
        raise VerificationError(
            f"The bundle's stages run alone, but not joined: {error}"
        ) from error


def check_loaded(model: Model) -> bool:
    """Replay one probe, since this host may compute differently from the one that exported.

    Raises VerificationError if it does. Returns False if the bundle stores no probes.
    """
    if model.manifest.verdict is not None:
        _replay_loaded(model, _records(model.bundle), [], probes=1)
    return model.manifest.verdict is not None


def _records(bundle: Bundle) -> Records:
    adapters = [None, *bundle.manifest.kept_adapters]
    return {a: Record.read(bundle.path / record_file(bundle.manifest, a)) for a in adapters}


def _replay_loaded(model: Model, records: Records, ranks: list[int], probes: int | None) -> Replay:
    results = {
        adapter: [Result(_run_loaded(model, probe, adapter)) for probe in record.probes[:probes]]
        for adapter, record in records.items()
    }
    return _judge(model.manifest, records, results, ranks)


def _run_loaded(model: Model, probe: Probe, adapter: str | None) -> Outputs:
    decoder = model.manifest.decoder
    if decoder is None:
        outputs = model.run(probe.inputs, adapter)
    else:
        prefill = max(probe.new_lengths[0])
        rows = [model.logits(row, prefill, adapter) for row in probe.inputs[decoder.ids].tolist()]
        outputs = {decoder.logits: np.stack(rows)}
    return {name: probe.compared(value) for name, value in outputs.items()}


def _judge(
    manifest: Manifest,
    records: Records,
    results: dict[str | None, list[Result]],
    ranks: list[int],
) -> Replay:
    figures = []
    for adapter, record in records.items():
        actual = [sketches(manifest, result.outputs) for result in results[adapter]]
        limit = record.limit
        for index, error in enumerate(record.errors(actual)):
            if not error <= limit:
                kept = f" with the adapter {adapter!r}" if adapter else ""
                size = f"{error:.2g} (limit {limit:.2g})" if np.isfinite(error) else "NaN or inf"
                raise VerificationError(
                    f"The bundle no longer computes what its model did: on "
                    f"{record.probes[index].name}{kept}, the error is {size}. "
                    f"{_blame(manifest, record, results[adapter], actual, index)}"
                )
            figures.append((error, limit))
    error, limit = max(figures, key=lambda figure: figure[0] / figure[1])
    return Replay(
        ranks=ranks, probes=len(figures), error=error, limit=limit, verdict=manifest.verdict
    )


def _blame(
    manifest: Manifest,
    record: Record,
    results: Sequence[Result],
    actual: Sequence[Outputs],
    index: int,
) -> str:
    remedy = "Run `lora-graph verify` on this host, and on the one that exported."
    if trail := results[0].trail:
        shared = trail.keys() & record.trail.keys()
        limit = LIMITS[manifest.precision].floor
        differing = {name: distance(trail[name], record.trail[name]) > limit for name in shared}
        remedy = first_difference(manifest, differing) if index == 0 else ""
    run = run_length(manifest.vocab_layout.vocab_size, BUCKETS) if manifest.vocab_layout else 1
    return remedy + wrong_ranks(manifest, actual[index], record.expected[index], run)


def _needs_sources(folder: str | PathLike[str], obstacle: str) -> InputError:
    return InputError(
        f"{folder} was exported with --no-verify, so only its sources can show that it is right, "
        f"and {obstacle}. Its checksums agree. Run `lora-graph verify` in one process where "
        "lora-graph is fully installed, or export it again without --no-verify."
    )
