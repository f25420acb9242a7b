"""A bundle's manifest.json: all that the compiler tells the runtime."""

from lora_graph.manifest.bundle import Manifest

__all__ = ["Manifest"]
