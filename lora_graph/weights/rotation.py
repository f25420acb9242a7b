"""The rotation that an integer product's weights and its inputs both undergo."""

import math
from functools import cache

import torch
from torch import Tensor

_MULTIPLIED = 16  # a longer piece costs more in arithmetic than its halves' sums do


@cache
def hadamard(size: int) -> Tensor:
    """An orthogonal matrix of equal magnitudes, which is its own inverse."""
    signs = torch.ones(1, 1)
    while len(signs) < size:
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return signs / math.sqrt(size)


def rotate(values: Tensor, size: int) -> Tensor:
    """Each run of `size` values times `hadamard(size)`.

    It rotates short pieces, and then takes sums and differences of ever longer ones.
    """
    if size == 1:
        return values
    length = min(size, _MULTIPLIED)
    rotated = values.reshape(-1, length) @ (hadamard(length) * math.sqrt(length / size))
    while length < size:
        first, second = rotated.view(-1, 2, length).unbind(1)
        torch.add(first.add_(second), second, alpha=-2, out=second)
        length *= 2
    return rotated.view(values.shape)
