"""The states of finished requests, so that a prompt that starts alike pays only for the rest."""

import math
from dataclasses import dataclass

import numpy as np

from lora_graph.manifest import Manifest
from lora_graph.manifest.graphs import Decoder
from lora_graph.runtime.cache.pool import Cache, rewinds, state_shape
from lora_graph.runtime.engine.request import Request
from lora_graph.runtime.steps import refill_point

_MOST_PREFIXES = 32

# What states depend on besides their tokens: the adapter, and the last refill point passed.
_Kind = tuple[str | None, int]


@dataclass(eq=False)
class _Prefix:
    kind: _Kind
    tokens: np.ndarray
    cache: Cache  # of one row

    def shared(self, kind: _Kind, tokens: np.ndarray) -> int:
        length = min(len(self.tokens), len(tokens)) if kind == self.kind else 0
        differing = np.flatnonzero(self.tokens[:length] != tokens[:length])
        return int(differing[0]) if differing.size else length


class Prefixes:
    def __init__(self, manifest: Manifest, decoder: Decoder, size: int) -> None:
        """`size` is in bytes over all ranks, so that every rank keeps the same prefixes."""
        states = [state for shard in manifest.shards for state in shard.states]
        token_size = sum(
            math.prod(state_shape(state, 1, 1)) * np.dtype(state.dtype).itemsize
            for state in states
            if state.kind == "appended"
        )
        self._decoder = decoder
        self._most_tokens = size // max(token_size, 8) if decoder.cached else 0
        self._rewinds = rewinds(manifest)
        self._kept: list[_Prefix] = []  # the most recently used goes last

    def restore(self, request: Request, cache: Cache, row: int) -> int:
        """Fill a row with the longest known start of the prompt, and return its length."""
        tokens = np.array(request.tokens[:-1])  # The last token must run, for its logits.
        kind, best, length = self._kind(request, len(request.tokens)), None, 0
        for prefix in self._kept:
            shared = prefix.shared(kind, tokens)
            if shared > length and (self._rewinds or shared == len(prefix.tokens)):
                best, length = prefix, shared
        if best:
            cache.fill(row, length, best.cache.row(0, length))
            if 2 * length > len(best.tokens):
                self._kept.remove(best)
                self._kept.append(best)
        return length

    def keep(self, request: Request, cache: Cache, row: int) -> None:
        length = min(request.seen, self._most_tokens)
        if length == 0 or (length < request.seen and not self._rewinds):
            return
        kind, tokens = self._kind(request, request.seen), np.array(request.tokens[:length])
        if self._rewinds and any(old.shared(kind, tokens) == length for old in self._kept):
            return
        # A chat's turn replaces the turn before.
        self._kept = [old for old in self._kept if old.shared(kind, tokens) < len(old.tokens)]
        while (
            len(self._kept) >= _MOST_PREFIXES
            or sum(len(old.tokens) for old in self._kept) + length > self._most_tokens
        ):
            del self._kept[0]
        copy = Cache(cache.states, 1, length)
        copy.fill(0, length, cache.row(row, length))
        self._kept.append(_Prefix(kind, tokens, copy))

    def _kind(self, request: Request, length: int) -> _Kind:
        return request.options.adapter, refill_point(self._decoder, length)
