"""Whether a provider keeps a row's states from one step to the next. Some lose them in silence."""

import numpy as np

from lora_graph.errors import InputError
from lora_graph.runtime.engine.runner import Runner

_LENGTH, _PREFILL = 8, 3
# Of the logits' spread. Rounding stays far below this, and a lost state far above.
_LIMITS = {"fp32": 0.01, "fp16": 0.1, "int8": 0.25, "int4": 0.25}


def check_steps(runner: Runner, provider: str) -> None:
    """Token by token must give what all at once does. That needs no stored probe."""
    manifest = runner.manifest
    length = min(_LENGTH, runner.decoder.reach(0))
    tokens = np.random.default_rng(0).integers(manifest.inputs[0].bound or 2, size=length).tolist()
    whole, stepped = (runner.logits(tokens, first, None) for first in (length, _PREFILL))
    plain = np.abs(whole) < 1e30  # A banned token has -inf.
    error = np.sqrt(np.square(stepped[plain] - whole[plain]).mean()) if plain.any() else np.inf
    if not (plain.any() and error <= _LIMITS[manifest.precision] * whole[plain].std()):
        raise InputError(
            f"On {provider}, the model's logits are not finite, or differ between one step and "
            "several. Use another provider, or export with a higher --precision."
        )
