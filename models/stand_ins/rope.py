"""Dynamic rope, up to its original length.

Past that, every new token changes the angles of all the others, so no cache could be right.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import nn

from lora_graph.graph.scopes import intercepting
from lora_graph.private.torch import check, own_buffers


def unstretching_rope(module: nn.Module) -> AbstractContextManager[None]:
    ropes = {path: part for path, part in module.named_modules() if _is_dynamic(vars(part))}
    return intercepting(ropes, partial(_forward, ropes))


def forget_stretch(module: nn.Module) -> None:
    """A rope that has run on a longer text keeps the stretched frequencies for some later ones."""
    if not _is_dynamic(settings := vars(module)):
        return
    buffers = own_buffers(module)
    buffers |= {x.replace("original_", ""): buffers[x].clone() for x in buffers if "original_" in x}
    cached = [name for name in settings if name.endswith("max_seq_len_cached")]
    settings |= dict.fromkeys(cached, settings["original_max_seq_len"])


def _is_dynamic(settings: dict[str, Any]) -> bool:
    return "dynamic" in str(settings.get("rope_type")) and "original_max_seq_len" in settings


def _forward(
    ropes: dict[str, Any], path: str, forward: Callable[..., Any], /, *args: Any, **named: Any
) -> Any:
    rope = ropes[path]
    positions = args[1] if len(args) > 1 else named["position_ids"]
    check(positions.shape[-1] <= rope.original_max_seq_len)

    def fixed(kind: str) -> str:
        return "default" if "dynamic" in kind else kind

    kinds = rope.rope_type  # one, or one for each type of layer
    kinds = fixed(kinds) if isinstance(kinds, str) else {k: fixed(x) for k, x in kinds.items()}
    with patch.object(rope, "rope_type", kinds):
        return forward(*args, **named)
