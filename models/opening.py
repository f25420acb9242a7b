"""From whatever names a model and its adapter, to a Source."""

import os
from typing import TYPE_CHECKING, Any

from lora_graph.errors import InputError
from lora_graph.manifest.bundle import Pin
from lora_graph.models.saved import ADAPTER_CONFIG, Name, Saved, find_adapter, find_model

if TYPE_CHECKING:
    from lora_graph.models.source import Source


def open_source(
    model: Any = None,
    example_inputs: Any = None,
    adapter: Name | None = None,
    tokenizer: Any = None,
) -> "Source":
    """Open a hub id (or `id@revision`), a folder or a live module, and its adapter's folder.

    With no model, open the base that the adapter names, or else the built-in model. `tokenizer`
    takes the place of the one in the folders.
    """
    if adapter is not None and not isinstance(adapter, str | os.PathLike):
        raise InputError(
            f"The adapter is a {type(adapter).__name__}. Name its folder or hub id, or pass a live "
            "PeftModel as the model."
        )
    saved_adapter = None if adapter is None else find_adapter(adapter)
    if isinstance(model, str | os.PathLike):
        model = find_model(model)
        if ADAPTER_CONFIG in model.folder.files and adapter is None:
            raise InputError(
                f"{model.folder} holds both a model and an adapter. To apply the adapter, name the "
                "folder with --adapter too. If it is merged already, remove the adapter's files."
            )
    elif model is None and saved_adapter and saved_adapter.settings:
        model = _named_base(saved_adapter)

    # Only now: a wrong name is refused at once, and folders are hashed while torch loads.
    from lora_graph.models.assembly import assemble

    return assemble(model, example_inputs, saved_adapter, tokenizer)


def reopen(model: Pin, adapter: Pin | None = None) -> "Source":
    """The sources of an export, if they still are what was pinned."""
    source = open_source(locator(model), adapter=locator(adapter) if adapter else None)
    for pinned, found in ((model, source.model), (adapter, source.adapter)):
        if pinned and found and not same_content(pinned, found):
            raise InputError(
                f"{pinned.name} has changed since the bundle was made from it. Restore it, or "
                "export again."
            )
    return source


def locator(pin: Pin) -> str | None:
    """What `open_source` takes to open the source of `pin`."""
    if pin.kind == "object":
        raise InputError(
            f"The bundle was made from a {pin.name} in memory, which cannot be opened again. "
            "Save the model and export its folder, or call lora_graph.compile again."
        )
    return {"hub": f"{pin.name}@{pin.commit}", "folder": pin.name}.get(pin.kind)


def same_content(first: Pin, second: Pin) -> bool:
    """A folder may have moved. Nothing is known of an object."""
    identities = [(pin.kind, pin.commit, pin.digest) for pin in (first, second)]
    return first.kind != "object" and identities[0] == identities[1]


def _named_base(adapter: Saved) -> Saved:
    if adapter.base is None:
        raise InputError(f"{adapter.folder} does not name its base model. Name it with --model.")
    try:
        return find_model(adapter.base)
    except InputError as error:
        raise InputError(
            f"{error} ({adapter.folder} names this model as its base; name another with --model.)"
        ) from error
