"""Compile a PyTorch model and its LoRA adapter into verified, sharded ONNX."""

import os
from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# export/, models/ and passes/ lie beside this folder in a checkout.
__path__ = extend_path(__path__, __name__)
# Both libraries read these as they start, and report home without them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from lora_graph.errors import InputError, LoraGraphError, RankError, VerificationError
from lora_graph.layout import VocabLayout

if TYPE_CHECKING:
    from lora_graph.export.lowering.emitter import lowering
    from lora_graph.export.pipeline import compile, trace
    from lora_graph.export.refit import refit
    from lora_graph.graph.execute import describe, execute

__all__ = [
    "InputError",
    "LoraGraphError",
    "RankError",
    "VerificationError",
    "VocabLayout",
    "compile",
    "describe",
    "execute",
    "lowering",
    "refit",
    "trace",
]

# A serving host has no torch, so these are imported on first use.
_LAZY = {
    "compile": "lora_graph.export.pipeline",
    "describe": "lora_graph.graph.execute",
    "execute": "lora_graph.graph.execute",
    "lowering": "lora_graph.export.lowering.emitter",
    "refit": "lora_graph.export.refit",
    "trace": "lora_graph.export.pipeline",
}
_SUBPACKAGES = {"adapters", "nn", "passes", "runtime"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
