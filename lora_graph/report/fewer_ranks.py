"""Whether fewer ranks would be faster.

Ranks on one socket share its memory, whose speed bounds a step, so there they only add collectives.
With a socket or a host each, a decode step takes about

    (split bytes / ranks + replicated bytes) / memory's speed + collectives × log₂ ranks × a round
"""

import math

from lora_graph.manifest import Manifest

_BYTES_A_SECOND = 40e9  # what a few cores read; a whole socket is faster, and needs fewer ranks yet
_ROUND_SECONDS = 50e-6  # a short message on a fast link, and leaving and entering ONNX Runtime


def advice(manifest: Manifest) -> list[str]:
    if manifest.ranks == 1:
        return []
    alone = "--ranks 1 is faster on one socket or one GPU"
    if manifest.decoder is None or manifest.target != "cpu":
        return [alone]
    best = min(range(1, manifest.ranks + 1), key=lambda ranks: _step_seconds(manifest, ranks))
    if best == manifest.ranks:
        return [alone]
    if best == 1:
        return ["--ranks 1 would decode faster: the collectives cost more than splitting saves"]
    return [f"{alone}; with a socket for each rank, about {best} would decode fastest"]


def _step_seconds(manifest: Manifest, ranks: int) -> float:
    replicated = sum(matrix.size for matrix in manifest.replicated)
    split = sum(shard.weights_size - replicated for shard in manifest.shards)
    rounds = len(manifest.collectives) * math.ceil(math.log2(ranks))
    return (split / ranks + replicated) / _BYTES_A_SECOND + rounds * _ROUND_SECONDS
