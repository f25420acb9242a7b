"""Choose tokens from logits whose columns may lie on several processes."""

from dataclasses import dataclass

import numpy as np

from lora_graph.runtime.comm.local import Transport

_BLOCK = 512


@dataclass(frozen=True)
class Logprob:
    """Log-probabilities under the model itself, before temperature, top-k and top-p."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass
class Candidates:
    """The tokens in the running at one position, in the order of their ids."""

    ids: np.ndarray
    logits: np.ndarray
    log_total: float | np.floating  # of the softmax over the whole vocabulary, where asked for

    def best(self) -> int:
        """The place of the largest logit, or of a NaN. A tie goes to the lowest id."""
        return int(self.logits.argmax())

    def sample(self, temperature: float, top_k: int, top_p: float, draw: float) -> int:
        """The place that a uniform `draw` from [0, 1) falls on."""
        logits = self.logits
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) / max(temperature, 1e-30))
        if 0 < top_k < len(logits):
            weights *= logits >= np.partition(logits, -top_k)[-top_k]
        if top_p < 1:
            # Tokens under the floor add up to less than what is cut, so they need no sorting.
            total = weights.sum(dtype=np.float64)
            floor = min((1 - top_p) * total / len(weights), 1)
            ordered = np.sort(weights[weights >= np.float32(floor)])[::-1]
            last = ordered[:-1].cumsum(dtype=np.float64).searchsorted(top_p * total)
            weights *= weights >= ordered[last]
        # First a block, then a place in it: one running sum over a vocabulary is slow.
        block, draw = _land(np.add.reduceat(weights, range(0, len(weights), _BLOCK)), draw)
        return block * _BLOCK + _land(weights[block * _BLOCK :][:_BLOCK], draw)[0]

    def logprob(self, place: int, count: int) -> Logprob:
        top = _largest(self.logits, count)
        top = top[np.argsort(-self.logits[top], kind="stable")]
        return Logprob(
            int(self.ids[place]),
            float(self.logits[place] - self.log_total),
            {
                int(self.ids[index]): float(self.logits[index] - self.log_total)
                for index in top
                if self.logits[index] > -np.inf
            },
        )


class Vocabulary:
    """Turns this process's columns of the logits into candidates that all processes share."""

    def __init__(self, transport: Transport, parts: list[range]) -> None:
        """Process p holds the logits of the tokens `parts[p]`, in its first columns."""
        self._transport = transport
        self._own = parts[transport.process]
        self._widest = max(map(len, parts))
        self._own_ids = np.arange(self._own.start, self._own.stop)
        self._starts = np.array([part.start for part in parts])

    def candidates(self, logits: np.ndarray, count: int | None, totals: bool) -> list[Candidates]:
        """For each row of `logits`, at least its `count` best tokens; with None, all."""
        logits = logits[:, : len(self._own)].astype(np.float32, copy=False)
        log_totals = _log_sum_exp(logits) if totals else np.zeros(len(logits), np.float32)
        if self._transport.processes == 1:
            return [Candidates(self._own_ids, *row) for row in zip(logits, log_totals, strict=True)]

        # A process sends, for each row, its logits, their columns and its part of the total.
        # A float32 holds any column exactly, and -inf fills the place of tokens that it lacks.
        count = min(count or self._widest, self._widest)
        held = min(count, len(self._own))
        message = np.full((len(logits), 2 * count + 1), -np.inf, np.float32)
        message[:, count:-1], message[:, -1] = 0, log_totals
        for row, own in zip(message, logits, strict=True):
            columns = _largest(own, held)
            row[:held], row[count : count + held] = own[columns], columns
        gathered = self._transport.gather(message).swapaxes(0, 1)  # [row, process, message]
        ids = gathered[..., count:-1].astype(np.int64) + self._starts[:, None]
        log_totals = _log_sum_exp(gathered[..., -1]) if totals else log_totals
        return [
            Candidates(row_ids.ravel(), row[:, :count].ravel(), total)
            for row_ids, row, total in zip(ids, gathered, log_totals, strict=True)
        ]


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


def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    peak = logits.max(-1, initial=np.finfo(np.float32).min)
    with np.errstate(all="ignore"):
        return peak + np.log(np.exp(logits - peak[:, None]).sum(-1))
