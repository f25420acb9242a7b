"""`refit`: a bundle for new adapters, from an old one's graphs and recipes, with no tracing.

The torch side is imported late, so that a wrong option or name is refused at once.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from lora_graph.errors import InputError
from lora_graph.export.collector import collector_paused
from lora_graph.export.copying import drop_kept
from lora_graph.export.destination import check_destination, claimed
from lora_graph.export.sources import open_sources
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import Pin
from lora_graph.models.opening import locator, same_content
from lora_graph.models.saved import Name, Saved, find_model
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.record.stored import record_file


def refit(
    bundle: Name,
    *,
    out: Name,
    adapter: Name | None = None,
    model: Name | None = None,
    keep_adapters: Mapping[str, Name] | None = None,
    drop_adapters: Collection[str] = (),
    verify: bool = True,
) -> Manifest:
    """Write at `out` what an export of `bundle`'s model with these adapters would.

    `adapter` takes the place of the folded one. `keep_adapters` join the kept ones, or replace
    those of the same name, and `drop_adapters` leave. `model` says where the base is, if it has
    moved. `out` may be `bundle`; refits of one folder then take turns.
    """
    dropped = {drop_adapters} if isinstance(drop_adapters, str) else set(drop_adapters)
    if adapter is None and not keep_adapters and not dropped:
        raise InputError(
            "There is nothing to refit. Name an --adapter, a --keep-adapter or a --drop-adapter."
        )
    with claimed(Path(out)):
        old = Bundle(bundle)
        old.check()
        check_destination(Path(out))
        if unknown := sorted(dropped - old.manifest.kept_adapters.keys()):
            raise InputError(
                f"The bundle keeps no adapter {unknown[0]!r} to drop; it has "
                f"{', '.join(old.manifest.kept_adapters) or 'none'}."
            )
        if adapter is None and not keep_adapters:
            return drop_kept(old, Path(out), dropped, verify)
        return _refit(old, Path(out), adapter, model, dict(keep_adapters or {}), dropped, verify)


def _refit(
    old: Bundle,
    out: Path,
    adapter: Name | None,
    model: Name | None,
    named: dict[str, Name],
    dropped: set[str],
    verify: bool,
) -> Manifest:
    manifest = old.manifest
    base = _find_base(manifest.model, model)
    # A new folded adapter changes every kept one's factors. Else only unverified ones are read.
    carried = {
        name: entry.source
        for name, entry in manifest.kept_adapters.items()
        if name not in {*named, *dropped}
        and (adapter or (verify and record_file(manifest, name) not in manifest.files))
    }
    places: dict[str, Name] = {
        name: _locate(pin, f"--keep-adapter {name}=...") for name, pin in carried.items()
    }
    places |= named
    folded = adapter or (_locate(manifest.adapter, "--adapter") if manifest.adapter else None)

    with collector_paused():
        source, kept = open_sources(base, folded, places)
    _require_pinned(manifest.model, source.model, "--model")
    if adapter is None and manifest.adapter:
        _require_pinned(manifest.adapter, source.adapter, "--adapter")
    for name, pin in carried.items():
        _require_pinned(pin, kept[name].adapter, f"--keep-adapter {name}=...")

    from lora_graph.export import reuse

    if adapter is None:
        return reuse.add_kept(old, out, source, kept, dropped, verify)
    if new := reuse.replace_folded(old, out, source, kept, verify):
        return new

    from lora_graph.export.pipeline import compile

    return compile(
        base,
        ranks=manifest.ranks,
        out=out,
        adapter=adapter,
        precision=manifest.precision,
        target=manifest.target,
        vocab_layout=reuse.chosen_layout(old, source),
        verify=verify,
        keep_adapters=places,
    )


def _find_base(pin: Pin, model: Name | None) -> Saved | None:
    """None for the built-in model."""
    pinned = locator(pin)
    if model is None:
        return find_model(_locate(pin, "--model")) if pinned else None
    # A hub id with no revision means the pinned one, wherever the hub has moved since.
    return find_model(pinned if pinned and pin.kind == "hub" and model == pin.name else model)


def _locate(pin: Pin, option: str) -> str:
    if pin.kind == "folder" and not Path(pin.name).is_dir():
        raise InputError(
            f"The bundle was made from {pin.name}, which is not there now. Name it with {option}."
        )
    return locator(pin) or ""


def _require_pinned(pin: Pin, found: Pin | None, option: str) -> None:
    if found and not same_content(pin, found):
        raise InputError(
            f"{found.name} is not what the bundle was made from, which was {pin.name} at "
            f"{pin.commit or pin.digest or 'this version'}. Name that with {option}, or export "
            "afresh."
        )
