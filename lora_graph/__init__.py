"""Compile a PyTorch model and its LoRA adapter into verified, sharded ONNX."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# export/, models/ and passes/ lie beside this folder in a checkout.
__path__ = extend_path(__path__, __name__)

from lora_graph.errors import InputError, LoraGraphError, RankError, VerificationError
from lora_graph.layout import VocabLayout

if TYPE_CHECKING:
    from lora_graph.export.pipeline import compile
    from lora_graph.export.refit import refit

__all__ = [
    "InputError",
    "LoraGraphError",
    "RankError",
    "VerificationError",
    "VocabLayout",
    "compile",
    "refit",
]

# A serving host has no torch, so these are imported on first use.
_LAZY = {"compile": "lora_graph.export.pipeline", "refit": "lora_graph.export.refit"}
_SUBPACKAGES = {"adapters", "nn", "passes", "runtime"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
