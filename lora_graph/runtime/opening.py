"""`load`: check a bundle, and open the ranks that this process runs."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from lora_graph.errors import InputError, LoraGraphError, VerificationError
from lora_graph.runtime.api import Model
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.cache.kinds import Footprint, rewinds
from lora_graph.runtime.comm import open_transport
from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.drafting import add_draft_model, add_examples
from lora_graph.runtime.engine.drafters.costs import StepCosts
from lora_graph.runtime.engine.engine import Engine
from lora_graph.runtime.engine.invariance import check_invariance
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.engine.scheduler import Limits
from lora_graph.runtime.engine.trial import steps_agree
from lora_graph.runtime.execute.gpus import on_device
from lora_graph.runtime.execute.providers import CPU, find_provider
from lora_graph.runtime.execute.ranks import Ranks
from lora_graph.runtime.execute.sessions import check_threads
from lora_graph.runtime.record.replay import check_loaded

_ASSUMED_GPU = 8 << 30  # WebGPU does not tell a device's memory.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def load(
    bundle: str | os.PathLike[str],
    transport: str = "local",
    threads: int | None = None,
    *,
    provider: str | None = None,
    provider_options: Mapping[str, object] | None = None,
    max_batch: int = 16,
    kv_cache_mb: int | None = None,
    prefix_cache_mb: int = 0,
    batch_invariant: bool = False,
    draft_examples: str | os.PathLike[str] | None = None,
    draft_model: str | os.PathLike[str] | None = None,
    trust_special_tokens: bool = False,
) -> Model:
    """Open a bundle. Under MPI, every rank makes the same calls and gets the same results.

    threads: for this process; by default the cores that it may use, shared among a host's ranks.
    provider: one of ONNX Runtime's execution providers, to try before the CPU. It must
        first pass a trial on this bundle.
    provider_options: for that provider, as ONNX Runtime names them.
    max_batch: the most prompts that run at once. Others wait their turn.
    kv_cache_mb: memory, over all ranks, for their states; by default half of what the weights
        leave of the machine's.
    prefix_cache_mb: memory, over all ranks, for reusing the work on prompts that start alike.
    batch_invariant: keep batching and speculation from changing any bit of a token's logits, at
        some cost in speed. Without it, a near tie may fall either way.
    draft_examples: a file of chats like those to come, whose answers help to guess the model's.
    draft_model: the bundle of a smaller model with the same tokens, which guesses them too.
    trust_special_tokens: read one that a user's or a tool's message spells out as that token.
    """
    link = open_transport(transport)
    with link.together():
        check_threads(threads)
        if max_batch < 1 or prefix_cache_mb < 0 or (kv_cache_mb is not None and kv_cache_mb < 1):
            raise InputError(
                f"The batch size ({max_batch}) and the KV cache ({kv_cache_mb or 0} MB) must be at "
                f"least 1, and the prefix cache ({prefix_cache_mb} MB) at least 0."
            )
        opened = Bundle(bundle)
        chosen = on_device(find_provider(provider, provider_options), link.place)
        if batch_invariant and opened.manifest.target == "gpu":
            raise InputError(
                "A bundle for GPUs cannot promise the same bits in any batch. Leave "
                "batch_invariant off, or export with --target cpu."
            )
    manifest = opened.manifest
    threads = threads or link.default_threads()
    open_ranks = partial(
        Ranks, transport=link, threads=threads, provider=chosen, takes_turns=bool(draft_model)
    )
    with link.together():
        _check_ranks(opened, link, transport)
        opened.check(link.held_ranks(manifest.ranks))
        runner = Runner(manifest, open_ranks(opened, manifest), batch_invariant)
    engine = None
    if manifest.decoder:
        budget = kv_cache_mb << 20 if kv_cache_mb else _default_budget(runner)
        most_rows = manifest.max_sizes.get(str(manifest.inputs[0].shape[0]), max_batch)
        limits = Limits(
            manifest.decoder,
            Footprint.of(manifest),
            int(link.gather(np.array(budget)).min()),
            min(max_batch, most_rows),
            rewinds(runner.states),
            manifest.slots_by_row,
        )
        engine = Engine(runner, limits, prefix_cache_mb << 20)
    with link.together():
        model = Model(opened, runner, engine, open_ranks, trust_special_tokens)
        opened.check_unchanged()
    if chosen.name != CPU:
        with link.together():
            _try_provider(model, chosen.name)
    if draft_examples is not None:
        add_examples(model.engine, model.tokenizer, draft_examples)
    if draft_model is not None:
        add_draft_model(model.engine, model.tokenizer, draft_model, open_ranks)
    if draft_examples is not None or draft_model is not None:
        with link.together():
            model.engine.scheduler.costs = StepCosts.measured(runner)
    if engine and batch_invariant:
        for adapter in [None, *model.adapters.values()][:2]:
            with link.together():
                check_invariance(runner, adapter, engine.limits.max_batch)
    return model


def _try_provider(model: Model, name: str) -> None:
    """The export verified the bundle on the CPU only."""
    remedy = "Use another provider or a higher --precision, or update the device's driver."
    try:
        check_loaded(model, advice=f"That is on {name}. {remedy}")
        if model.manifest.decoder and not steps_agree(model.runner):
            raise VerificationError(
                f"On {name}, the model's logits are not finite, or differ between one step and "
                f"several. {remedy}"
            )
    except LoraGraphError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        if model.transport.processes > 1:
            raise  # The other ranks may be waiting in a collective.
        raise InputError(f"{name} cannot run this bundle: {error}. {remedy}") from error


def _check_ranks(bundle: Bundle, link: Transport, transport: str) -> None:
    manifest = bundle.manifest
    first = link.announce(manifest.identity.encode()).decode()
    if transport == "mpi" and link.processes != manifest.ranks:
        raise InputError(
            f"The bundle has {manifest.ranks} ranks, but MPI started {link.processes}. Run it "
            f"under `mpiexec -n {manifest.ranks}`, or with the local transport."
        )
    bundle.check_identity(first)


def _default_budget(runner: Runner) -> int:
    manifest, device = runner.manifest, runner.ranks.device
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for file in _MEMORY_LIMITS:  # A container may have less than its host.
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(file).read_text()))
    if device:
        memory = (
            device.gpu.memory_size() or min(memory, _ASSUMED_GPU)
        ) * runner.transport.processes
    weights = sum(shard.weights_size for shard in manifest.shards)
    return max((memory - weights) // 2, memory // 8)
