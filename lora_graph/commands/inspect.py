"""lora-graph inspect: show what each rank of a bundle holds and exchanges."""

import argparse
from pathlib import Path

from lora_graph.manifest import Manifest
from lora_graph.report import print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", type=Path, help="a folder that `export` wrote")
    add("--html", metavar="FILE", type=Path, help="also write a page that draws the ranks")
    add("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> None:
    manifest = Manifest.read(args.bundle)
    if args.html:
        from lora_graph.report.page import write_page

        write_page(manifest, args.bundle, args.html)
    print_report(manifest, args.bundle, as_json=args.json, complete=True)
