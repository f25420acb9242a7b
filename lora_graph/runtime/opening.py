"""`load`: check a bundle, and open the ranks that this process runs."""

import os

from lora_graph.errors import InputError
from lora_graph.runtime.api import Model
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.cache.pool import rewinds
from lora_graph.runtime.comm import open_transport
from lora_graph.runtime.engine.engine import MAX_BATCH, Engine
from lora_graph.runtime.execute.sessions import check_threads
from lora_graph.runtime.schedule import Schedule
from lora_graph.runtime.steps import Stepper


def load(
    bundle: str | os.PathLike[str],
    transport: str = "local",
    threads: int | None = None,
    *,
    provider: str | None = None,
    max_batch: int = MAX_BATCH,
    prefix_cache_mb: int = 0,
    batch_invariant: bool = True,
) -> Model:
    """Open a bundle. Under MPI, every rank makes the same calls and gets the same results.

    threads: for this process; by default the cores that it may use, shared among a host's ranks.
    provider: one of ONNX Runtime's execution providers, to try before the CPU.
    max_batch: the most prompts that run at once. Others wait their turn.
    prefix_cache_mb: memory, over all ranks, for reusing the work on prompts that start alike.
    batch_invariant: in int8 and int4, keep batching and speculation from changing any token.
        Without it, decoding is faster and as accurate, but a near tie may fall either way.
    """
    link = open_transport(transport)
    with link.together():
        check_threads(threads)
        if max_batch < 1 or prefix_cache_mb < 0:
            raise InputError(
                f"The batch size ({max_batch}) must be at least 1, and the prefix cache "
                f"({prefix_cache_mb} MB) at least 0."
            )
        opened = Bundle(bundle)
    manifest = opened.manifest
    with link.together():
        first = link.announce(manifest.export_id.encode()).decode()
        if transport == "mpi" and link.processes != manifest.ranks:
            raise InputError(
                f"The bundle has {manifest.ranks} ranks, but MPI started {link.processes}. Run it "
                f"under `mpiexec -n {manifest.ranks}`, or with the local transport."
            )
        if first != manifest.export_id:
            raise InputError(
                f"{opened.path} is export {manifest.export_id}, but rank 0 has export {first}. "
                "Copy one bundle to all hosts."
            )
        # Where products round their inputs, a last bit grows until it changes tokens.
        fillers = batch_invariant and manifest.precision in ("int8", "int4") and rewinds(manifest)
        schedule = Schedule(opened, link, threads or link.default_threads(), provider, fillers)
    if manifest.decoder is None:
        return Model(opened, schedule, None)
    stepper = Stepper(schedule, manifest.decoder)
    return Model(opened, schedule, Engine(stepper, max_batch, prefix_cache_mb << 20))
