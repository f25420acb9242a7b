"""Choose tokens from logits whose columns may lie on several processes."""

import math
from dataclasses import dataclass

import numpy as np

from lora_graph.errors import RankError
from lora_graph.manifest import Manifest
from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.engine.options import Options

_BLOCK = 512


@dataclass(frozen=True)
class Logprob:
    """Log-probabilities under the model itself, before any penalty, mask or temperature."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass
class Candidates:
    """The tokens in the running at one position, in the order of their ids."""

    ids: np.ndarray
    logits: np.ndarray

    def sample(self, options: Options, draw: float) -> int:
        """The place that a uniform `draw` from [0, 1) falls on."""
        logits, top_k, top_p = self.logits, options.top_k, options.top_p
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) / max(options.temperature, 1e-30))
        if 0 < top_k < len(logits):
            weights *= logits >= np.partition(logits, -top_k)[-top_k]
        if top_p < 1:
            # Tokens under the floor add up to less than what is cut, so they need no sorting.
            total = weights.sum(dtype=np.float64)
            floor = min((1 - top_p) * total / len(weights), 1)
            ordered = np.sort(weights[weights >= np.float32(floor)])[::-1]
            last = ordered[:-1].cumsum(dtype=np.float64).searchsorted(top_p * total)
            weights *= weights >= ordered[last]
        if options.min_p:
            weights *= weights >= options.min_p
        # First a block, then a place in it: one running sum over a vocabulary is slow.
        block, draw = _land(np.add.reduceat(weights, range(0, len(weights), _BLOCK)), draw)
        return block * _BLOCK + _land(weights[block * _BLOCK :][:_BLOCK], draw)[0]


class Vocabulary:
    """Chooses from this process's columns of the logits, so that all processes agree."""

    def __init__(self, transport: Transport, parts: list[range], output: str, width: int) -> None:
        """Process p holds the logits of the tokens `parts[p]`, in the first columns of `output`."""
        self.output, self.width, self.own = output, width, parts[transport.process]
        self.transport, self._widest = transport, max(map(len, parts))
        self._own_ids = np.arange(self.own.start, self.own.stop)
        self._starts = np.array([part.start for part in parts])

    @classmethod
    def of(cls, manifest: Manifest, transport: Transport) -> "Vocabulary":
        decoder, layout, processes = manifest.decoder, manifest.vocab_layout, transport.processes
        assert decoder is not None
        width = next(int(x.shape[-1]) for x in manifest.outputs if x.name == decoder.logits)
        count = min(decoder.token_count or width, width)
        if processes > 1 and decoder.split_logits and layout:
            owned = [layout.tokens(rank) for rank in range(processes)]
            parts = [range(part.start, min(part.stop, count)) for part in owned]
            return cls(transport, parts, manifest.collectives[-1].input, width)
        # Hosts may round differently, so only the first one's logits count.
        return cls(transport, [range(count)] + [range(0)] * (processes - 1), decoder.logits, width)

    def columns(self, logits: np.ndarray) -> np.ndarray:
        return logits[: len(self.own)].astype(np.float32, copy=False)

    def choose(self, scores: np.ndarray, options: Options, draw: float) -> int:
        """The next token, from this process's `columns`. A tie goes to the lowest id."""
        candidates, _ = self._exchange(scores, 1 if options.greedy else options.top_k or None)
        place = int(candidates.logits.argmax())  # or that of a NaN
        if not math.isfinite(candidates.logits[place]):
            raise RankError("The model's logits are not finite. Check it with `lora-graph verify`.")
        if not options.greedy:
            place = self.transport.share(candidates.sample(options, draw))
        return int(candidates.ids[place])

    def logprob(self, logits: np.ndarray, token: int, count: int) -> Logprob:
        """With the `count` likeliest tokens, from this process's `columns`."""
        held = logits[token - self.own.start] if token in self.own else -np.inf
        candidates, (totals, chosen) = self._exchange(logits, count, _log_sum_exp(logits), held)
        total, top = _log_sum_exp(totals), _largest(candidates.logits, count)
        top = top[np.argsort(-candidates.logits[top], kind="stable")]
        listed = zip(candidates.ids[top].tolist(), candidates.logits[top] - total, strict=True)
        likeliest = {token: float(logprob) for token, logprob in listed if logprob > -np.inf}
        return Logprob(token, float(chosen.max() - total), likeliest)

    def _exchange(
        self, logits: np.ndarray, count: int | None, *more: float
    ) -> tuple[Candidates, np.ndarray]:
        """At least the `count` best tokens, or all; and each of `more`, from every process."""
        if self.transport.processes == 1:
            return Candidates(self._own_ids, logits), np.array(more, np.float32)[:, None]
        # A float32 holds any column exactly, and -inf fills the place of tokens that one lacks.
        count = self._widest if count is None else min(count, self._widest)
        columns = _largest(logits, count)
        message = np.zeros(2 * count + len(more), np.float32)
        message[:count], message[2 * count :] = -np.inf, more
        message[: len(columns)], message[count:][: len(columns)] = logits[columns], columns
        gathered = self.transport.gather(message)
        ids = gathered[:, count : 2 * count].astype(np.int64) + self._starts[:, None]
        return Candidates(ids.ravel(), gathered[:, :count].ravel()), gathered[:, 2 * count :].T


def _land(weights: np.ndarray, draw: float) -> tuple[int, float]:
    """The weight that `draw` falls on, and how far into it."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(draw, 1 - 1e-12) * totals[-1]
    place = int(totals.searchsorted(target, side="right"))
    return place, max(0, 1 - (totals[place] - target) / weights[place])


def _largest(logits: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest, in rising order. Ties go to the lowest place."""
    if count == 0 or count >= len(logits):
        return np.arange(min(count, len(logits)))
    if count == 1:
        return logits.argmax(0, keepdims=True)
    # Written so that NaN passes, to be reported rather than skipped.
    places = np.flatnonzero(~(logits < np.partition(logits, -count)[-count]))
    scores = np.nan_to_num(logits[places], nan=np.inf)
    return np.sort(places[np.argsort(-scores, kind="stable")[:count]])


def _log_sum_exp(logits: np.ndarray) -> float:
    peak = logits.max(initial=np.finfo(np.float32).min)
    with np.errstate(all="ignore"):
        return peak + np.log(np.exp(logits - peak).sum())
