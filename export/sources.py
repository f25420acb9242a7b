"""Opens a model once for its folded adapter, and once for each kept one. Imports no torch."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lora_graph.errors import InputError
from lora_graph.models.opening import open_source
from lora_graph.models.saved import Name, find_adapter, find_model

if TYPE_CHECKING:
    from lora_graph.models.source import Source

_LONGEST_NAME = 200


def open_sources(
    model: Any,
    adapter: Name | None,
    keep_adapters: Mapping[str, Name] | None,
    example_inputs: Any = None,
    tokenizer: Any = None,
) -> tuple[Source, dict[str, Source]]:
    """With no model, open the base that the first adapter names."""
    keep_adapters = keep_adapters or {}
    for name, place in keep_adapters.items():
        _check_kept(name, place)
    if keep_adapters:
        bases = [
            find_adapter(place).base for place in filter(None, [adapter, *keep_adapters.values()])
        ]
        model = bases[0] if model is None else model
        if isinstance(model, str | os.PathLike):
            model = find_model(model)  # hashed once for all
    source = open_source(model, example_inputs, adapter, tokenizer)
    return source, {
        name: open_source(model, example_inputs, place, tokenizer)
        for name, place in keep_adapters.items()
    }


def _check_kept(name: object, place: object) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise InputError(
            f"{name!r:.50} cannot name a kept adapter. Use 1 to {_LONGEST_NAME} printable "
            "characters."
        )
    if not place or not isinstance(place, str | os.PathLike):
        raise InputError(f"The kept adapter {name!r} needs a folder or a hub id.")
