"""The rotation that an integer product's weights and its inputs both undergo."""

import math
from functools import cache

import torch
from torch import Tensor


@cache
def hadamard(size: int) -> Tensor:
    """An orthogonal matrix of equal magnitudes, which is its own inverse."""
    signs = torch.ones(1, 1)
    while len(signs) < size:
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return signs / math.sqrt(size)


def rotate(values: Tensor, size: int) -> Tensor:
    """Each run of `size` values times `hadamard(size)`.

    Rotating its halves, and then taking their sum and difference, is half the arithmetic.
    """
    if size == 1:
        return values
    halves = (values.reshape(-1, size // 2) @ _half_hadamard(size)).view(-1, 2, size // 2)
    first, second = halves.unbind(1)
    torch.add(first.add_(second), second, alpha=-2, out=second)
    return halves.view(values.shape)


@cache
def _half_hadamard(size: int) -> Tensor:
    return hadamard(size)[: size // 2, : size // 2].contiguous()
