"""How a parallel layer tells the compiler where it wants to be split."""

from typing import Literal

import torch

Hint = Literal["column", "row", "vocabulary"]

_library = torch.library.Library("lora_graph", "FRAGMENT")
_library.define("hint(Tensor x, str kind) -> Tensor")
_library.impl("hint", lambda x, kind: x.clone(), "CompositeExplicitAutograd")


def hint(output: torch.Tensor, kind: Hint) -> torch.Tensor:
    """Mark the direct output of `F.linear` or `F.embedding`. Does nothing outside a trace."""
    return torch.ops.lora_graph.hint(output, kind) if torch.compiler.is_exporting() else output
