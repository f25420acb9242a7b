"""Whether a provider gives a sequence the same logits in any steps.

Some lose a state between steps in silence, and some have a wrong kernel for long steps only.
"""

import numpy as np

from lora_graph.manifest import Manifest
from lora_graph.runtime.cache.memory import Memory
from lora_graph.runtime.engine.runner import Runner

_WIDTHS = (3, 1, 1, 1, 17, 17)
# Of the logits' spread, at the median place: elsewhere a router may break a near tie otherwise.
_EXACT, _HALVES, _ROUNDED_INPUTS = 0.003, 0.05, 0.25


def steps_agree(runner: Runner) -> bool:
    """Needs no stored probe."""
    manifest, decoder = runner.manifest, runner.decoder
    if not decoder.cached:
        return True
    ends = sorted({min(end, decoder.reach(0)) for end in np.cumsum(_WIDTHS).tolist()})
    tokens = np.random.default_rng(0).integers(manifest.inputs[0].bound or 2, size=ends[-1])
    memory = _any_memory(manifest)
    whole, stepped = (
        runner.logits_in_steps(tokens.tolist(), x, memory=memory).astype(np.float32)
        for x in (ends[-1:], ends)
    )
    banned = (whole < -1e30).all(0)
    whole, stepped = whole[:, ~banned], stepped[:, ~banned]
    with np.errstate(all="ignore"):
        errors = np.sqrt(np.square(stepped - whole).mean(1)) / whole.std()
    limit = _HALVES if manifest.target == "gpu" or manifest.precision == "fp16" else _ROUNDED_INPUTS
    limit = _EXACT if manifest.precision == "fp32" else limit
    return bool(whole.size and np.median(errors) <= limit)


def _any_memory(manifest: Manifest) -> Memory | None:
    if manifest.encoder_decoder is None:
        return None
    entry = manifest.entries["encode"]
    spec = entry.inputs[0]
    shape = [entry.min_sizes.get(x, 2) if isinstance(x, str) else x for x in spec.shape[1:]]
    return Memory(np.ones(shape, spec.dtype))
