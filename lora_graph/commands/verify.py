"""lora-graph verify: check a bundle's files and numbers."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from lora_graph.report.text import count, figures, table

if TYPE_CHECKING:
    from lora_graph.verify.replay import Replay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", type=Path, help="a folder that `export` wrote")
    add(
        "--transport",
        choices=("local", "mpi"),
        default="local",
        help="with mpi, each process checks its own rank's folder (default: local)",
    )
    add("--json", action="store_true", help="print the result as one JSON object")


def run(args: argparse.Namespace) -> None:
    from lora_graph.runtime.transport import open_transport
    from lora_graph.verify.replay import verify_bundle

    replay = verify_bundle(args.bundle, args.transport)
    if open_transport(args.transport).process > 0:
        return
    print(_describe(replay, args.bundle))


def _describe(replay: "Replay", bundle: Path) -> str:
    ranks = f"rank{'s' * (len(replay.ranks) > 1)} {', '.join(map(str, replay.ranks))}"
    rows = [("checksums", [f"every file and weight agrees, on {ranks}"])]
    if replay.probes:
        error = f"rms error {replay.error:.1e} (limit {replay.limit:.1e})"
        rows.append(("replayed", [f"{count(replay.probes, 'stored probe')}, {error}"]))
    if replay.verdict:
        rows.append(("at export" if replay.stored else "compared", figures(replay.verdict)))
    rows.append(("notes", [*replay.notes, *(replay.verdict.notes if replay.verdict else [])]))
    outcome = "verified" if replay.probes or not replay.stored else "files verified, but not run"
    return f"{bundle}: {outcome}\n{table(rows)}"
