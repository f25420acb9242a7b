"""Names the place where a bundle that has failed leaves the reference. It fails nothing itself.

Up to its fault, a twin computes the very values that the reference does. So a module agrees if
its output is found anywhere among the twin's, whatever the passes have fused, split or renamed.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from lora_graph.manifest import Manifest
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.record.measure import distance
from lora_graph.runtime.record.probe import Probe
from lora_graph.runtime.record.sketch import sketch
from lora_graph.runtime.record.stored import TRAIL_BUCKETS
from lora_graph.verify.probes.forms import Form
from lora_graph.verify.reference.eager import Eager
from lora_graph.verify.reference.modules import ModuleOutput, module_outputs
from lora_graph.verify.twin.build import Tap, Twin, twin_of
from lora_graph.verify.twin.floats import Floats

Sketches = dict[tuple[str, int], list[np.ndarray]]  # by module and width


def first_difference(
    bundle: Bundle,
    floats: Sequence[Floats],
    eager: Eager,
    probe: Probe,
    adapter: str | None,
    limit: float,
) -> str:
    """A sentence."""
    probe = replace(probe, first=0)
    modules = module_outputs(eager, probe)
    widths = {x.width for x in modules if x.is_block} or {x.width for x in modules}
    with twin_of(bundle, True, floats, widths) as twin:
        ours = _tapped_values(twin, Form(twin.bundle, staged=True), probe, adapter)
    return _name_difference(bundle.manifest, [x for x in modules if x.width in widths], ours, limit)


def _name_difference(
    manifest: Manifest, modules: Sequence[ModuleOutput], ours: Sketches, limit: float
) -> str:
    def agrees(module: ModuleOutput) -> bool:
        # A module's own values are the likeliest, so they are tried first.
        own = ours.get((module.path, module.width), [])
        rest = (x for (_, width), xs in ours.items() if width == module.width for x in xs)
        return any(distance(x, y) <= limit for x in (*own, *rest) for y in module.sketches)

    # A matrix that is fused or split by its rows has no value of its own, even in a sound bundle.
    whole = {collective.module for collective in manifest.every_collective}
    if manifest.ranks == 1:
        whole = {x.path for x in modules if (x.path, x.width) in ours}
    judged = [x for x in modules if x.is_block or x.path in whole]
    agreed = ""
    # A decoder's first layers agree whatever its encoder does, so that is searched first.
    for _, group in groupby(judged, lambda module: module.in_encoder):
        # A fault travels on, so whatever differs before a block that agrees is not one.
        part = list(group)
        blocks = (at for at in reversed(range(len(part))) if part[at].is_block)
        for module in part[next((at for at in blocks if agrees(part[at])), 0) :]:
            if not agrees(module):
                since = agreed and f", after {agreed} agreed"
                return f"The first module that differs is {module.path}{since}."
            agreed = module.path
    return agreed and f"Every module agrees up to {agreed}, so the fault comes after it."


def _tapped_values(twin: Twin, form: Form, probe: Probe, adapter: str | None) -> Sketches:
    """Rank 0's values, and their sums over the ranks, which an all-reduce may never make."""
    values = form.values(probe, list(twin.taps), [adapter]) if twin.taps else {}
    by_tap: dict[tuple[Tap, tuple[int, ...]], list[np.ndarray]] = defaultdict(list)
    for name, rows in values.items():
        by_tap[twin.taps[name], rows.shape].append(sketch(rows, TRAIL_BUCKETS))
    found: Sketches = defaultdict(list)
    for (tap, shape), (first, *others) in by_tap.items():
        found[tap.module, shape[1]] += [first, sum(others, first)] if others else [first]
    return dict(found)
