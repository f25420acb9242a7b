"""Drafts from a smaller model with the same tokens."""

from collections.abc import Callable

import numpy as np

from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.engine.drafters import Draft
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.engine.scheduler import PREFILL_CHUNK
from lora_graph.runtime.engine.step import Row, Step

_PRIOR, _PRIOR_WEIGHT, _MEMORY = 0.9, 4.0, 0.95
_RECOVERY = 0.03  # of trust in each step that runs no guess, so that a bad stretch is not final


class ModelDrafter:
    """Follows one sequence on a row of its own. Under MPI, the first rank guesses for all."""

    def __init__(
        self, runner: Runner | None, transport: Transport, count: int, price: Callable[[], float]
    ) -> None:
        """It guesses only ids under `count`. `price` is the least chance that pays for a guess."""
        self._runner, self._transport, self._count, self._price = runner, transport, count, price
        self._pool = runner.new_pool(1, 0) if runner else None
        self._known, self._held = 0, list[int]()  # the sequence's length, and the row's tokens
        self._guessed: list[tuple[int, float]] = []
        self._hits, self._expected = _PRIOR * _PRIOR_WEIGHT, _PRIOR_WEIGHT

    def draft(self, tokens: list[int], limit: int) -> Draft:
        # A failure on the first rank alone must not leave the others waiting.
        with self._transport.in_step():
            pairs = np.array(self._guess(tokens, limit), np.float64).tobytes()
        ids, chances = np.frombuffer(self._transport.announce(pairs)).reshape(-1, 2).T
        return Draft(ids.astype(int).tolist(), chances.tolist())

    def _guess(self, tokens: list[int], limit: int) -> list[tuple[int, float]]:
        if self._runner is None:
            return []
        for token, (guess, chance) in zip(tokens[self._known :], self._guessed, strict=False):
            self._hits = self._hits * _MEMORY + (token == guess)
            self._expected = self._expected * _MEMORY + chance
            if token != guess:
                break
        self._hits += _RECOVERY * (not self._guessed)
        self._known, self._guessed = len(tokens), []
        pairs: list[tuple[int, float]] = []
        limit = min(limit, self._runner.decoder.reach(0) - len(tokens))
        bound = self._runner.manifest.inputs[0].bound
        if bound and max(tokens) >= bound:  # such as a token that the adapter added
            return []
        trust, price, all_right = self._hits / self._expected, self._price(), 1.0
        while len(pairs) < limit and all_right * min(trust, 1) * _PRIOR > price:
            logits = self._logits([*tokens, *(guess for guess, _ in pairs)])[: self._count]
            guess = int(logits.argmax())
            chance = float(1 / np.exp(logits - logits[guess]).sum())
            if not np.isfinite(chance):
                break
            self._guessed.append((guess, chance))
            all_right *= min(chance * trust, 0.98)
            pairs.append((guess, all_right))
        return pairs

    def _logits(self, tokens: list[int]) -> np.ndarray:
        runner, pool = self._runner, self._pool
        assert runner and pool
        past = min(len(self._held), len(tokens) - 1)
        while self._held[:past] != tokens[:past]:  # It ends in guesses that were wrong.
            past -= 1
        if pool.capacity < len(tokens):
            pool = self._pool = runner.resize(pool, 1, len(tokens) + PREFILL_CHUNK, [past])
        for start in range(past, len(tokens), PREFILL_CHUNK):
            chunk = tokens[start : start + PREFILL_CHUNK]
            step = Step([Row(start, chunk, [len(chunk) - 1])])
            outputs = runner.run(pool, step, (runner.decoder.logits,))
        self._held = tokens
        return outputs[runner.decoder.logits][0, 0].astype(np.float32, copy=False)
