"""The low-rank part that PiSSA, OLoRA and KaSA take out of a base weight as they load."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from lora_graph.weights.read import Block, read, read_block
from lora_graph.weights.recipes import Recipe, Shape, Update, permute

Method = Literal["pissa", "olora", "kasa"]


@dataclass(frozen=True)
class Decomposition:
    source: Recipe  # [out, in]
    method: Method
    lora_rank: int
    # The factors are small and take seconds to find, so they are kept, and shared with copies.
    found: list[torch.Tensor] = field(default_factory=list, compare=False, repr=False)

    def factor(self, side: int) -> torch.Tensor:
        if not self.found:
            self.found[:] = self._decompose()
        return self.found[side]

    def _decompose(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.method == "olora":
            q, r = torch.linalg.qr(read(self.source))
            return q[:, : self.lora_rank].clone(), r[: self.lora_rank].clone()
        u, s, vh = torch.linalg.svd(read(self.source), full_matrices=False)
        taken = slice(self.lora_rank) if self.method == "pissa" else slice(-self.lora_rank, None)
        return u[:, taken] * s[taken], vh[taken].clone()


@dataclass(frozen=True)
class Factor(Recipe):
    of: Decomposition
    side: int
    shape: Shape
    dtype: torch.dtype = torch.float32


@read_block.register
def _factor(recipe: Factor, block: Block) -> torch.Tensor:
    return recipe.of.factor(recipe.side)[block]


def removal(weight: Recipe, method: Method, lora_rank: int, scale: float, flip: bool) -> Update:
    """The update that leaves the residual of `weight`, which is [in, out] if `flip`.

    PiSSA removes the largest singular components and KaSA the smallest, whatever the adapter's
    scale. OLoRA removes `scale` times the first terms of a QR decomposition.
    """
    of = Decomposition(permute(weight, (1, 0)) if flip else weight, method, lora_rank)
    rows, columns = of.source.shape
    left: Recipe = Factor(of, 0, (rows, lora_rank))
    right: Recipe = Factor(of, 1, (lora_rank, columns))
    if flip:
        left, right = permute(right, (1, 0)), permute(left, (1, 0))
    return Update(left, right, -scale if method == "olora" else -1.0)
