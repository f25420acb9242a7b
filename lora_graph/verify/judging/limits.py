"""How large an error a bundle may have.

Its graph is judged apart from its rounding, so one limit serves every precision. Models differ
widely in how much they amplify the little rounding that is left. Past the floor, the reference
therefore runs again with noise of that size, and a bundle may be a few times as far off as that.
"""

from dataclasses import dataclass
from typing import Literal

from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import Precision


@dataclass(frozen=True)
class Tolerance:
    arithmetic: str
    measure: Literal["largest", "rms"]
    rounding: float  # the noise, against the root mean square of what it is added to
    floor: float  # so small an error always passes
    ceiling: float  # a larger error never does

    def allowed(self, error: float) -> float:
        return min(max(error, self.floor), self.ceiling)


EXACT = Tolerance("fp32", "largest", rounding=1e-6, floor=1e-4, ceiling=1e-3)
HALVES = Tolerance("fp16", "rms", rounding=6e-4, floor=3e-3, ceiling=0.3)  # no twin undoes that

KERNEL_ERROR = 0.2  # of one product, against the same with unrounded inputs; 8 bits give 0.01
# What the rounding of inputs may do to the outputs, at worst. Sharper limits have come before.
ROUNDED_INPUTS: dict[Precision, float] = {"fp16": 0.3, "int8": 0.4, "int4": 0.7}
COARSE = 0.5  # past this whole error, the report advises a higher precision
UNRELATED = 1.2  # and past this one no export passes; unrelated outputs are 1.4 off

# Where two experts tie this nearly for a token, fp32's rounding may choose the other one.
NEAR_TIE = 2e-5
DRAWS = 4  # of a probe that fails and has such a tie
REROUTED_REPLAY = 0.03  # the least limit on a replay in which another processor may choose so

SLOPE_TOLERANCE = 0.1  # the adapter's slope lies this close to 1; a lost adapter's is 0
SMALLEST_EFFECT = 1e-5  # of an adapter on the outputs; any less is lost in fp32's own rounding


@dataclass(frozen=True)
class Allowance:
    margin: float  # the multiple
    draws: int  # of noise; the next is tried only if the bundle is past the limit so far


def allowance(manifest: Manifest) -> Allowance:
    """A classifier's few outputs say less about an error's size than rows of logits do."""
    return Allowance(2.5, 2) if manifest.decoder else Allowance(4, 8)
