"""What the ranks must agree on. Rounding has no part in that, so it is exact at any precision."""

from collections.abc import Sequence

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.manifest import Manifest
from lora_graph.manifest.graphs import Collective

Values = dict[str, np.ndarray]  # one rank's, by name


def pieces(ranks: Sequence[Values], name: str) -> list[np.ndarray]:
    """Every rank's value of that name."""
    if not all(name in values for values in ranks):
        raise VerificationError(f"No stage yields {name}, which the manifest expects.")
    found = [values[name] for values in ranks]
    if len({piece.shape for piece in found}) > 1:
        raise VerificationError(f"The ranks disagree on the shape of {name}.")
    return found


def alike(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    if np.array_equal(first, second):
        return True
    scale = np.abs(first).max(initial=0, where=np.isfinite(first))
    return np.allclose(first, second, rtol=0, atol=1e-5 * scale, equal_nan=True)


def carries_a_difference(collective: Collective, ranks: Sequence[Values], live: set[str]) -> bool:
    """Whether the ranks carry different hidden states, as wide as this all-reduce, past it."""
    first, *others = ranks
    width = first[collective.output].shape[-1:]
    carried = [
        name
        for name in live & first.keys()
        if first[name].ndim > 1 and first[name].shape[-1:] == width
    ]
    return not all(alike(first[n], other.get(n, first[n])) for n in carried for other in others)


def ends_in_split_logits(manifest: Manifest) -> bool:
    """If so, no hidden state that differs between ranks can outlive the last all-reduce.

    Nothing after it could join such a state, and each rank would compute its logits from its own.
    """
    if not (manifest.decoder and manifest.decoder.split_logits and manifest.collectives[1:]):
        return False
    *_, last_sum, gather = manifest.collectives
    return last_sum.kind == "all_reduce" and last_sum.shape[-1:] != gather.shape[-1:]
