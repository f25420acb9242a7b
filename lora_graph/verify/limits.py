"""How large an error each precision may have.

Models differ widely in how much they amplify rounding, so one fixed limit would either refuse
sound exports of some or pass broken exports of others. The limit follows the model instead: the
reference runs again with noise of the precision's size at each weight matrix, and a
bundle may be a small multiple as far from the reference as that run is.
"""

from dataclasses import dataclass

from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import Precision


@dataclass(frozen=True)
class Limits:
    """fp32 limits the largest error, and the others its root mean square."""

    rounding: float  # the noise, against the root mean square of what it is added to
    floor: float  # so small an error always passes
    ceiling: float  # a larger error never does

    def allowed(self, error: float) -> float:
        return min(max(error, self.floor), self.ceiling)


LIMITS: dict[Precision, Limits] = {
    "fp32": Limits(rounding=1e-6, floor=1e-4, ceiling=1e-3),
    "fp16": Limits(rounding=3e-4, floor=1e-3, ceiling=0.3),
    "int8": Limits(rounding=0.012, floor=0.01, ceiling=0.4),
    "int4": Limits(rounding=0.012, floor=0.01, ceiling=0.7),  # besides its 4-bit weights' own
}
COARSE = 0.5  # past this whole error, the report advises a higher precision
UNRELATED = 1.2  # and past this one no export passes; unrelated outputs are 1.4 off
INT4_ROUNDING = 0.09  # the noise for 4-bit weights whose errors the reference cannot be given
INT4_WEIGHT_ERROR = 0.2  # of a stored matrix, against its exact values; rounding gives under half

# Where two experts nearly tie for a token, any rounding may choose the other one.
ROUTER_NOISE = 0.05  # enough that some choices change in the noisy run too
ROUTED_DRAWS = 3  # fp32 allows no such change, so new probes get another try
ROUTED_REPLAY_FLOOR = 0.03  # another processor may change one

TOP1_SLACK = 0.2  # for the chance of near ties among a hundred tokens
SLOPE_TOLERANCE = 0.1  # the adapter's slope lies this close to 1; a lost adapter's is 0
KEPT_SLOPE_TOLERANCE = 0.5  # taken on outputs, where rounded weights blur an effect
SMALLEST_EFFECT = 1e-5  # of an adapter on the outputs; any less is lost in fp32's own rounding


@dataclass(frozen=True)
class Allowance:
    margin: float  # the multiple
    draws: int  # of noise; the next is tried only if the bundle is past the limit so far


def allowance(manifest: Manifest) -> Allowance:
    """A classifier's few outputs say less about an error's size than rows of logits do."""
    return Allowance(2.5, 2) if manifest.decoder else Allowance(4, 8)
