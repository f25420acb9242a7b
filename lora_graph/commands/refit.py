"""lora-graph refit: make a bundle for new adapters from an old one, with no tracing."""

import argparse
from pathlib import Path

import lora_graph
from lora_graph.commands.export import parse_kept
from lora_graph.report import print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", type=Path, help="the bundle to start from")
    add("--adapter", metavar="ID_OR_DIR", help="the adapter to fold in, in place of the old one")
    add(
        "--keep-adapter",
        metavar="NAME=ID_OR_DIR",
        action="append",
        default=[],
        help="add or replace an adapter that is chosen per call; may be repeated",
    )
    add(
        "--drop-adapter",
        metavar="NAME",
        action="append",
        default=[],
        help="remove a kept adapter; may be repeated",
    )
    add("--out", metavar="DIR", type=Path, required=True, help="the new bundle; may be BUNDLE")
    add("--model", metavar="ID_OR_DIR", help="where the bundle's base is, if it has moved")
    add("--no-verify", action="store_true", help="do not compare the bundle with the model")
    add("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> None:
    manifest = lora_graph.refit(
        args.bundle,
        out=args.out,
        adapter=args.adapter,
        model=args.model,
        keep_adapters=parse_kept(args.keep_adapter),
        drop_adapters=args.drop_adapter,
        verify=not args.no_verify,
    )
    print_report(manifest, args.out, as_json=args.json)
