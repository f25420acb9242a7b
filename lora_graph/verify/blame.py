"""Names the place where a bundle that has failed leaves the reference. It fails nothing itself."""

from collections.abc import Mapping

import numpy as np

from lora_graph.manifest import Manifest
from lora_graph.verify.measure import errors
from lora_graph.verify.probe import Outputs


@np.errstate(all="ignore")
def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """The rms of each row's relative error, since one token's values may dwarf all the others'."""
    if actual.shape != expected.shape:
        return np.inf
    sizes = np.linalg.norm(expected, axis=1, keepdims=True)
    sizes += 0.1 * np.median(sizes) + 1e-30
    return errors([actual / sizes], [expected / sizes]).rms[0]


def first_difference(manifest: Manifest, differing: Mapping[str, bool]) -> str:
    """A sentence. `differing` holds, by their outputs, the all-reduces that can be judged."""
    judged = [c for c in manifest.collectives if c.output in differing]
    # A real fault travels on through the model, so a mismatch that later heals is not one.
    agreeing = [index for index, c in enumerate(judged) if not differing[c.output]]
    first = max(agreeing, default=-1) + 1
    # But of two parallel branches, the one that is summed second does not see the other's fault.
    if [index for index in range(first) if index not in agreeing] == [first - 2]:
        first -= 2
    if not judged:
        return "The bundle has no all-reduce at which to compare a module."
    if first == len(judged):
        return f"Every module agrees up to {judged[-1].module}, so the fault comes after it."
    since = f", after {judged[first - 1].module} agreed" if first else ""
    return f"The first module that differs is {judged[first].module}{since}."


def wrong_ranks(manifest: Manifest, actual: Outputs, expected: Outputs, run: int = 1) -> str:
    """A sentence, if the error lies in some ranks' logits. Each column stands for `run` ids."""
    layout, decoder = manifest.vocab_layout, manifest.decoder
    if not layout or not decoder or actual[decoder.logits].shape != expected[decoder.logits].shape:
        return ""
    with np.errstate(all="ignore"):
        by_column = np.square(actual[decoder.logits] - expected[decoder.logits]).mean(axis=0)
    by_column = np.nan_to_num(by_column, nan=np.inf, posinf=np.inf)
    worst = int(by_column.argmax())
    if not by_column[worst] > 100 * np.quantile(by_column, 0.1, method="lower"):
        return ""
    ranks = [rank for rank in range(layout.ranks) if worst * run in layout.tokens(rank)]
    token = f"{'near' if run > 1 else 'at'} id {worst * run}"
    return f" The logits are furthest off {token}, on rank {ranks[0]}." if ranks else ""
