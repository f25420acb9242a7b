"""ONNX Runtime's sessions, and the threads and memory that they run on."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from lora_graph.errors import InputError
from lora_graph.runtime.execute.providers import CPU, Provider

Packing = Literal["none", "serial", "parallel"]

_shared_threads: int | None = None

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # It may have started before that was set.
    ort.disable_telemetry_events()


def usable_cores() -> int:
    """The physical cores that this process may run on. A core's second thread adds no speed."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    try:
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(siblings.format(cpu)).read_text() for cpu in cpus})
    except OSError:
        return len(cpus)


def check_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise InputError(f"The thread count is {threads!r}; give a whole number from 1 to 1024.")
    if threads is not None and _shared_threads not in (None, threads):
        raise InputError(
            f"Cannot run on {threads} threads: share_threads fixed this process's pool at "
            f"{_shared_threads}. Leave the count out, or load in another process."
        )


def share_threads(threads: int) -> None:
    """Run every later session on one pool, which suits the many stages of an MPI rank.

    ONNX Runtime cannot undo this, and from then on refuses any session with a pool of its own,
    whoever opens it. So `load` never calls it: only the owner of a process should.
    """
    global _shared_threads
    check_threads(threads)
    if _shared_threads is None:
        ort.set_global_thread_pool_sizes(threads, 1)
        _shared_threads = threads


def shared_threads() -> int | None:
    return _shared_threads


def open_session(
    model: Path,
    threads: int | None = None,
    provider: Provider | None = None,
    *,
    alone: bool = False,
    packing: Packing = "serial",
) -> ort.InferenceSession:
    """Open a graph as its file has it.

    Unless it runs `alone`, a session takes turns with others, and leaves them its cores and memory.
    To pack float weights pays only in a session that runs many times. Parallel `packing` keeps
    every matrix as it was read until the last is packed.
    """
    check_threads(threads)
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Failures reach us as exceptions.
    options.enable_mem_pattern = False  # It keeps a plan for every shape that it has ever seen.
    options.execution_order = (
        ort.ExecutionOrder.PRIORITY_BASED
    )  # The file's, which keeps caches warm.
    # Weights are cast or transposed once, at load; by default, only those under 1 GB.
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", "0")
    if _shared_threads:
        options.use_per_session_threads = False
    else:
        # Given a count, ONNX Runtime also leaves the threads on the cores that we inherited.
        options.intra_op_num_threads = threads or usable_cores()
    if packing == "none":
        options.add_session_config_entry("session.disable_prepacking", "1")
    if packing == "parallel":
        options.add_session_config_entry("session.prepack.enable_parallel", "1")
    provider = provider or Provider()
    if not alone:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if not alone and provider.name == CPU:  # With a shared allocator, WebGPU loses uploads.
        _register_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
    if provider.name == CPU:  # There these fused kernels take two to five times as long.
        options.add_session_config_entry(
            "optimization.disable_specified_optimizers", "SkipLayerNormFusion;BiasGeluFusion"
        )
    try:
        try:
            return provider.open(model, options)
        except RuntimeError as error:
            if "use_per_session_threads must be false" not in str(error):
                raise
        options.use_per_session_threads = False  # The application has made a global pool.
        return provider.open(model, options)
    except InputError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise InputError(
            f"ONNX Runtime {ort.__version__} cannot open {model}: {error}. If the bundle's files "
            "are links, copy them with `cp -rL`; otherwise upgrade ONNX Runtime, or export again."
        ) from error


def input_names(session: ort.InferenceSession) -> list[str]:
    """What a session can be fed: its inputs, and the slots of kept adapters."""
    return [value.name for value in session.get_inputs() + session.get_overridable_initializers()]


@cache
def _register_arena() -> None:
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    with suppress(Fail, RuntimeError):  # The application has registered one, which serves as well.
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
