"""Adapter files: PEFT and JSON."""

from lora_graph.adapters.json_format import AdapterMetadata, LayerAdapter, read_metadata
from lora_graph.adapters.json_io import load_adapter, read_adapter_folder, save_adapter

__all__ = [
    "AdapterMetadata",
    "LayerAdapter",
    "load_adapter",
    "read_adapter_folder",
    "read_metadata",
    "save_adapter",
]
