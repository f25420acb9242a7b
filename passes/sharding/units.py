"""Units: the pieces of a tensor that stay whole on a rank.

Each output feature of a linear starts as a unit of its own. A tensor's *labels* say which unit
each of its values belongs to: an integer array with the tensor's axes, of size 1 on the axes along
which the unit does not change. A sharding rule maps its op's input labels to the output's, and
joins the units that must lie on one rank.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch import fx

from lora_graph.graph.program import shape_of
from lora_graph.private.torch import op_of

Labels = np.ndarray
Rule = Callable[[fx.Node, "Units"], Labels | None]

RULES: dict[Any, Rule] = {}


def sharding_rule(*targets: Any) -> Callable[[Rule], Rule]:
    """Register `rule(node, units)` for ops. It is asked only if some input is split.

    It returns the output's labels, or None if the op needs its inputs whole.
    """

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(map(op_of, targets), rule))
        return rule

    return register


class Units:
    """A union-find over features, and the labels found so far."""

    def __init__(self) -> None:
        self.labels: dict[fx.Node, Labels] = {}
        # (user, operand): the labels by which to cut an operand that every rank holds whole.
        self.cuts: dict[tuple[fx.Node, fx.Node], Labels] = {}
        # Of each grouped attention: the unit of each query head, and of the KV head that it reads.
        self.groups: list[tuple[Labels, Labels]] = []
        self.invented: list[Labels] = []  # the cuts whose labels no other tensor has
        self._parent = np.arange(1 << 12)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def of(self, node: Any) -> Labels | None:
        """None for a tensor that is not split, and for anything that is not a tensor."""
        return self.labels.get(node) if isinstance(node, fx.Node) else None

    def fresh(self, shape: Sequence[int]) -> Labels:
        start, self._count = self._count, self._count + int(np.prod(shape))
        if self._count > len(self._parent):
            self._parent = np.concatenate(
                [self._parent, np.arange(len(self._parent), 2 * self._count)]
            )
        return np.arange(start, self._count).reshape(shape)

    def find(self, labels: Labels) -> Labels:
        """The least label of each unit."""
        roots = self._parent[labels]
        while not np.array_equal(above := self._parent[roots], roots):
            self._parent[roots] = self._parent[above]  # halves the path for the next round
            roots = above
        return roots

    def join(self, first: Labels, second: Labels) -> Labels:
        """Join the units that meet when the two are broadcast together."""
        if first is second:
            return first
        first, second = np.broadcast_arrays(first, second)
        a, b = self.find(first.ravel()), self.find(second.ravel())
        while (differ := a != b).any():
            a, b = a[differ], b[differ]
            np.minimum.at(self._parent, np.maximum(a, b), np.minimum(a, b))
            a, b = self.find(a), self.find(b)
        return first

    def join_along(self, labels: Labels, dims: Iterable[int]) -> Labels:
        """Join all the units along `dims`, which have size 1 in the result."""
        dims = {dim % labels.ndim for dim in dims}
        first = labels[tuple(slice(1 if dim in dims else None) for dim in range(labels.ndim))]
        self.join(first, labels)
        return first

    def align(self, node: fx.Node, operand: Any, labels: Labels) -> None:
        """Each value of `operand` must lie with the unit that `labels` broadcasts to it."""
        if (own := self.of(operand)) is not None:
            self.join(own, labels)
        elif isinstance(operand, fx.Node) and hasattr(operand.meta["val"], "shape"):
            shape = shape_of(operand)
            leading = (0,) * (labels.ndim - len(shape))
            self.cuts[node, operand] = labels[
                (*leading, *(slice(1 if s == 1 else None) for s in shape))
            ]

    def along(self, node: fx.Node, operand: fx.Node, dim: int) -> Labels:
        """`operand`'s labels; if it is not split, new ones along `dim`, by which it is cut."""
        if (labels := self.of(operand)) is not None:
            return labels
        if (node, operand) not in self.cuts:
            shape = [1] * len(shape_of(operand))
            shape[dim] = shape_of(operand)[dim]
            self.cuts[node, operand] = self.fresh(shape)
            self.invented.append(self.cuts[node, operand])
        return self.cuts[node, operand]


def labelled_dims(labels: Labels) -> set[int]:
    return {dim for dim, size in enumerate(labels.shape) if size > 1}


def spread(labels: Labels, shape: Sequence[Any], dims: Iterable[int]) -> Labels:
    """`labels` written out in full along `dims`."""
    dims = {dim % labels.ndim for dim in dims}
    return np.broadcast_to(
        labels, [shape[d] if d in dims else n for d, n in enumerate(labels.shape)]
    )
