"""What a bundle holds, told from its manifest alone: as text, as JSON or as a page."""

from pathlib import Path

from lora_graph.manifest import Manifest
from lora_graph.report.summary import summarise
from lora_graph.report.text import render


def print_report(
    manifest: Manifest, bundle: Path | None, *, as_json: bool = False, complete: bool = False
) -> None:
    """`bundle` is None for a plan that was not written. Long lists are cut unless `complete`."""
    summary = summarise(manifest, bundle)
    print(summary.model_dump_json(indent=1) if as_json else render(summary, complete))
