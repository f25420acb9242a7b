"""`compile`: from a model and its adapter to a verified bundle.

The torch side is imported late, so that a wrong option or name is refused at once.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_graph.export.collector import collector_paused
from lora_graph.export.destination import check_destination
from lora_graph.export.options import Layout, check_options
from lora_graph.export.sources import open_sources
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import Precision, Target
from lora_graph.models.opening import open_source

if TYPE_CHECKING:
    from torch import fx

    from lora_graph.models.source import Source
    from lora_graph.passes import Pass

Location = str | os.PathLike[str]
Axes = Mapping[str, Sequence[int]] | None


def compile(
    model: Any = None,
    example_inputs: Any = None,
    *,
    ranks: int = 2,
    out: Location = "bundle",
    adapter: Location | None = None,
    precision: Precision = "fp32",
    target: Target = "cpu",
    vocab_layout: Layout = None,
    verify: bool = True,
    keep_adapters: Mapping[str, Location] | None = None,
    tokenizer: Any = None,
    dynamic_axes: Axes = None,
    dry_run: bool = False,
    passes: Sequence[Pass] | None = None,
    check_passes: bool = False,
) -> Manifest:
    """Export `model` as a bundle at `out`, and return its manifest.

    `model` is a hub id, a folder, a transformers model, a PeftModel, any other module with its
    `example_inputs`, or None for the built-in model. It is never changed.

    With `target="gpu"` the bundle runs on the CUDA and WebGPU providers, and slowly on the CPU.

    The first two axes of each input are dynamic where the model allows; `dynamic_axes` names
    others for an input, as in `{"audio": [0, 2]}`.

    `dry_run` returns the plan, and reads no weight and writes no file. `passes` replaces
    `lora_graph.passes.PASSES`. `check_passes` runs the program in torch after every pass, and
    names the first one that changes its numbers.
    """
    widths = check_options(ranks, precision, target, vocab_layout)
    if not dry_run:
        check_destination(Path(out))
    with collector_paused():
        source, kept = open_sources(model, adapter, keep_adapters, example_inputs, tokenizer)

        from lora_graph.export.bundle import publish
        from lora_graph.export.draft import draft_manifest
        from lora_graph.export.lowering.model import lower
        from lora_graph.export.running import pass_name, run_passes
        from lora_graph.passes import PASSES, rank_programs
        from lora_graph.passes.add_slots import slots_by_row

        passes = PASSES if passes is None else passes
        program = _trace(source, ranks, widths, precision, target, dynamic_axes)
        program = run_passes(program, passes, source.examples if check_passes else None)
        by_row = all(map(slots_by_row, rank_programs(program)))
        lowered = lower(program, by_row)
        manifest = draft_manifest(program, lowered, source, by_row)
    if dry_run:
        return manifest
    given = {"example_inputs": example_inputs, "tokenizer": tokenizer, "dynamic_axes": dynamic_axes}
    return publish(
        Path(out),
        manifest,
        [rank.graphs for rank in lowered],
        [rank.plan for rank in lowered],
        source,
        kept=kept,
        verify=verify,
        custom_passes=[
            pass_name(one) for one in (*passes, *PASSES) if (one in passes) != (one in PASSES)
        ],
        arguments=[name for name, value in given.items() if value is not None],
    )


def trace(
    model: Any = None,
    example_inputs: Any = None,
    *,
    ranks: int = 2,
    adapter: Location | None = None,
    precision: Precision = "fp32",
    target: Target = "cpu",
    vocab_layout: Layout = None,
    dynamic_axes: Axes = None,
) -> fx.GraphModule:
    """The program that `compile` gives its first pass. Later passes read the options from it."""
    widths = check_options(ranks, precision, target, vocab_layout)
    return _trace(
        open_source(model, example_inputs, adapter), ranks, widths, precision, target, dynamic_axes
    )


def _trace(
    source: Source,
    ranks: int,
    widths: Sequence[int] | None,
    precision: Precision,
    target: Target,
    axes: Axes,
) -> fx.GraphModule:
    from lora_graph.graph.program import facts
    from lora_graph.models.traceable import trace_source

    program = trace_source(source, axes)
    known = facts(program)
    known.ranks, known.vocab_widths, known.precision = int(ranks), widths, precision
    known.target = target
    return program
