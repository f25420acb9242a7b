"""Deals units to ranks."""

from collections.abc import Iterable

import numpy as np

from lora_graph.graph.placements import Placement, Replicate, Split
from lora_graph.layout import even_widths
from lora_graph.passes.sharding.units import Labels, Units
from lora_graph.weights.recipes import ZEROS, runs_of


class Deal:
    """Which ranks hold each unit.

    Units that appear in the same tensors are of one *kind*, and each kind is dealt evenly, so every
    rank has a piece of every tensor. A rank that would get none of a kind gets a copy of one unit.
    """

    def __init__(self, units: Units, made: Iterable[Labels], ranks: int) -> None:
        self.units, self.ranks = units, ranks
        self._arrays = list({id(x): x for x in (*made, *units.invented)}.values())
        self._turn = 0
        while self._join_grids() or self._join_tangled_groups():
            pass
        self._holds = np.zeros((ranks, len(units)), bool)
        for queries, keys in units.groups:
            queries, keys = units.find(queries), units.find(keys)
            if (queries != keys).all():
                self._deal_heads(queries, keys)
        rest = np.flatnonzero((self._kinds != 0) & ~self._holds.any(0))
        rest = rest[np.argsort(self._kinds[rest], kind="stable")]
        edges = np.flatnonzero(np.diff(self._kinds[rest])) + 1
        for kind in sorted(np.split(rest, edges), key=lambda kind: kind[:1].tolist()):
            for rank, share in enumerate(self._shares(kind, ranks)):
                self._holds[rank, share] = True
        self._placements: dict[tuple[int, bool], Placement] = {}

    def count(self, labels: Labels) -> int:
        return len(np.unique(self.units.find(labels)))

    def placement(self, labels: Labels, once: bool = False) -> Placement:
        """With `once`, a unit's later copies are zeros, so that a sum counts it once."""
        if (id(labels), once) not in self._placements:
            self._placements[id(labels), once] = self._placement(labels, once)
        return self._placements[id(labels), once]

    def _placement(self, labels: Labels, once: bool) -> Placement:
        roots = self.units.find(labels)
        if not (varying := _varying_dims(roots)):
            return Replicate()
        dim = varying[0]
        holds = self._holds[:, np.moveaxis(roots, dim, -1)[(0,) * (roots.ndim - 1)]]
        if holds.all() and not once:
            return Replicate()
        first = holds.argmax(0)
        shares = []
        for rank in range(self.ranks):
            indices = np.flatnonzero(holds[rank])
            shares.append(
                runs_of(np.where(first[indices] == rank, indices, ZEROS) if once else indices)
            )
        return Split(dim, tuple(shares))

    def _join_grids(self) -> bool:
        """A tensor is split on one axis: the outermost along which its units change."""
        joined = False
        for labels in self._arrays:
            if labels.size > max(labels.shape, default=1):
                inner = _varying_dims(self.units.find(labels))[1:]
                self.units.join_along(labels, inner)
                joined |= bool(inner)
        return joined

    def _join_tangled_groups(self) -> bool:
        """A KV group can be divided only if its heads are alike, and belong to no other group."""
        self._kinds = _kinds(self.units, self._arrays)
        groups = [tuple(map(self.units.find, group)) for group in self.units.groups]
        members = [np.unique(np.concatenate(group)) for group in groups]
        uses = np.bincount(
            np.concatenate([[0], *members]).astype(int)[1:], minlength=len(self.units)
        )
        joined = False
        for (queries, keys), (_, labels), units in zip(
            groups, self.units.groups, members, strict=True
        ):
            distinct = len(units) == len(queries) + len(np.unique(labels))
            alike = len(set(self._kinds[queries])) == len(set(self._kinds[keys])) == 1
            if (queries != keys).any() and not (distinct and alike and (uses[units] == 1).all()):
                self.units.join(queries, keys)
                joined = True
        return joined

    def _deal_heads(self, queries: Labels, keys: Labels) -> None:
        """Whole groups while they last; else each group's heads over ranks of its own."""
        groups = keys[np.sort(np.unique(keys, return_index=True)[1])]
        if len(groups) >= self.ranks:
            for rank, share in enumerate(self._shares(groups, self.ranks)):
                self._holds[rank, share] = True
                self._holds[rank, queries[np.isin(keys, share)]] = True
            return
        for group, team in zip(
            groups, self._shares(np.arange(self.ranks), len(groups)), strict=True
        ):
            self._holds[team, group] = True
            for rank, share in zip(
                team, self._shares(queries[keys == group], len(team)), strict=True
            ):
                self._holds[rank, share] = True

    def _shares(self, items: np.ndarray, takers: int) -> list[np.ndarray]:
        """Runs of near equal length. Takers get the remainder in turn, so totals stay even."""
        widths = np.roll(even_widths(len(items), takers), self._turn)
        self._turn += len(items) % takers
        return [
            share if len(share) else items[:1] for share in np.split(items, widths.cumsum()[:-1])
        ]


def _varying_dims(roots: Labels) -> list[int]:
    dims = (dim for dim, size in enumerate(roots.shape) if size > 1)
    return [dim for dim in dims if (roots != roots.take([0], axis=dim)).any()]


def _kinds(units: Units, arrays: Iterable[Labels]) -> np.ndarray:
    """A hash of the tensors that each unit appears in; 0 for a label that is not a unit's."""
    kinds = np.zeros(len(units), np.int64)
    marks = np.random.default_rng(0)
    for labels in arrays:
        kinds[units.find(labels)] += marks.integers(1, 1 << 46)
    return kinds
