"""Runs probes through each form of a bundle: its stages, as MPI ranks do, and its joined graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lora_graph.errors import VerificationError
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import rank_name
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.execute.ranks import Ranks
from lora_graph.runtime.execute.sessions import shared_threads
from lora_graph.runtime.record.measure import alike
from lora_graph.runtime.record.probe import Outputs, Probe
from lora_graph.runtime.record.running import Steps, compared_places, run_steps
from lora_graph.runtime.record.sketch import sketch
from lora_graph.runtime.record.stored import TRAIL_BUCKETS

_SMALL = 32 << 20  # bytes of weights, below which waking threads costs more than they save

Names = Sequence[str | None]  # of the kept adapters that a probe's rows take in turn


class RanksDisagree(VerificationError):
    def __init__(self, probe: Probe, rank: int, output: str) -> None:
        self.problem = (
            f"ranks 0 and {rank} end with different {output}, so a collective is missing, or a "
            "weight that both hold differs"
        )
        super().__init__(f"On {probe.name}, {self.problem}.")


def forms(manifest: Manifest) -> list[bool]:
    """For each form that the bundle has, whether it is the staged one."""
    return [True, False] if manifest.joined else [True]


class Form:
    """It holds all ranks' weights, as a loaded bundle does, so only one is open at a time."""

    def __init__(self, bundle: Bundle, staged: bool, threads: int | None = None) -> None:
        self.bundle, self.manifest, self.staged = bundle, bundle.manifest, staged
        # Float weights stay mapped. Integer kernels crawl unless theirs are packed.
        packing = "serial" if self.manifest.precision in ("int8", "int4") else "none"
        is_small = sum(shard.weights_size for shard in self.manifest.shards) < _SMALL
        threads = shared_threads() or (1 if is_small else threads)
        options: dict[str, Any] = {"packing": packing, "threads": threads}
        with self._running():
            ranks = Ranks(bundle, self.manifest, Transport(), staged=staged, **options)
        self._runner = Runner(self.manifest, ranks)

    def outputs(
        self,
        probe: Probe,
        adapters: Names = (None,),
        optional: Outputs | None = None,
        totals: Outputs | None = None,
    ) -> Outputs:
        """Rank 0's. Under MPI each rank answers for itself, so the others' must be the same.

        To `totals` are added, from every step, the values that it names.
        """
        manifest, names = self.manifest, [output.name for output in self.manifest.outputs]
        others = range(1, manifest.ranks) if self.staged else ()
        copies = {(rank, name): rank_name(rank, name) for rank in others for name in names}
        pieces = self._local_logits()
        asked = [*names, *copies.values(), *pieces]
        found = self.values(probe, asked, adapters, optional, totals)
        for (rank, name), key in copies.items():
            if not alike(found[name], found[key]):
                raise RanksDisagree(probe, rank, name)
        for rank, key in enumerate(pieces):
            assert manifest.vocab_layout and manifest.decoder
            ids, logits = manifest.vocab_layout.tokens(rank), found[manifest.decoder.logits]
            if not alike(logits[:, ids.start : ids.stop], found[key][:, : len(ids)]):
                raise VerificationError(
                    f"Rank {rank}'s logits change after the last gather, though the manifest says "
                    "that they are finished before it."
                )
        return {name: found[name] for name in names}

    def trail(self, probe: Probe, adapters: Names = (None,)) -> Outputs:
        """A sketch of each all-reduce of the stages, by its output."""
        sums = [x.output for x in self.manifest.every_collective if x.kind == "all_reduce"]
        found = self.values(probe, sums, adapters) if sums else {}
        return {name: sketch(rows, TRAIL_BUCKETS) for name, rows in found.items()}

    def values(
        self,
        probe: Probe,
        names: Sequence[str],
        adapters: Names = (None,),
        optional: Outputs | None = None,
        totals: Outputs | None = None,
    ) -> Outputs:
        totals = totals or {}
        with self._running():
            asked = [*names, *totals]
            steps = run_steps(self._runner, probe, self._adapters(adapters), asked, optional)
            return compared_places(probe, names, _adding_up(steps, totals))

    def _adapters(self, names: Names) -> list[Adapter | None]:
        ranks = range(self.manifest.ranks)
        return [None if name is None else Adapter(self.bundle, name, ranks) for name in names]

    def _local_logits(self) -> list[str]:
        """MPI ranks choose tokens from what they hold before the last gather."""
        manifest = self.manifest
        if not (self.staged and manifest.decoder and manifest.decoder.split_logits):
            return []
        return [rank_name(rank, manifest.collectives[-1].input) for rank in range(manifest.ranks)]

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no other base.
            graphs = "stages do" if self.staged else "joined graph does"
            raise VerificationError(f"The bundle's {graphs} not run: {error}") from error


def _adding_up(steps: Steps, totals: Outputs) -> Steps:
    for feed, values in steps:
        totals |= {name: total + values[name] for name, total in totals.items() if name in values}
        yield feed, values
