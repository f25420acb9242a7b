"""Checks a bundle against its stored record. Nothing here needs torch or the sources."""

from os import PathLike

from pydantic import BaseModel

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import rank_folder
from lora_graph.manifest.verdict import Verdict
from lora_graph.runtime import load
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.comm import open_transport
from lora_graph.runtime.record.measure import distance
from lora_graph.runtime.record.probe import Outputs
from lora_graph.runtime.record.replay import (
    REMEDY,
    check_loaded,
    judge_replay,
    read_record,
    replay_loaded,
)
from lora_graph.verify.files import check_checksums
from lora_graph.verify.probes.forms import Form, forms

__all__ = ["Replay", "check_loaded", "verify_bundle"]

# An all-reduce that is further than this from the stored one has changed.
_TRAIL_LIMITS = {"fp32": 1e-4, "fp16": 1e-3, "int8": 0.01, "int4": 0.01}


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
            return _passed(manifest, every_rank, replay_loaded(model, [None, *model.adapters]))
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

    figures = [_replay_form(Form(bundle, staged)) for staged in forms(manifest)]
    return _passed(manifest, ranks, *figures)


def _replay_form(form: Form) -> list[tuple[float, float]]:
    figures = []
    for adapter in [None, *form.manifest.kept_adapters]:
        record, advice = read_record(form.bundle, adapter), REMEDY
        if form.staged and record.trail:
            trail = form.trail(record.probes[0], [adapter])
            advice = _first_change(form.manifest, trail, record.trail)
        actual = [form.outputs(probe, [adapter]) for probe in record.probes]
        figures += judge_replay(form.manifest, record, actual, adapter, advice)
    return figures


def _first_change(manifest: Manifest, trail: Outputs, stored: Outputs) -> str:
    agreed = ""
    for collective in manifest.every_collective:
        if (name := collective.output) in trail and name in stored:
            if distance(trail[name], stored[name]) > _TRAIL_LIMITS[manifest.precision]:
                since = agreed and f", after {agreed} agreed"
                return f"The first module that differs is {collective.module}{since}."
            agreed = collective.module
    return REMEDY


def _passed(manifest: Manifest, ranks: list[int], *by_form: list[tuple[float, float]]) -> Replay:
    figures = [figure for form in by_form for figure in form]
    error, limit = max(figures, key=lambda figure: figure[0] / figure[1])
    return Replay(
        ranks=ranks, probes=len(by_form[0]), error=error, limit=limit, verdict=manifest.verdict
    )


def _needs_sources(folder: str | PathLike[str], obstacle: str) -> InputError:
    return InputError(
        f"{folder} was exported with --no-verify, so only its sources can show that it is right, "
        f"and {obstacle}. Its checksums agree. Run `lora-graph verify` in one process where "
        "lora-graph is fully installed, or export it again without --no-verify."
    )
